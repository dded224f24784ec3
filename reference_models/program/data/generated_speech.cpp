#include "data/generated_speech.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "random.h"

namespace lockstep::vocoder {
namespace {

using Formants = std::array<double, 3>;
constexpr std::array<Formants, 6> kVowels{{{270, 2290, 3010},
                                           {530, 1840, 2480},
                                           {660, 1720, 2410},
                                           {730, 1090, 2440},
                                           {570, 840, 2410},
                                           {300, 870, 2240}}};

/// A two-pole filter with unit gain at 0 Hz.
class Resonator {
 public:
  double operator()(double x, double hertz, double bandwidth, double rate) {
    const double radius = std::exp(-std::numbers::pi * bandwidth / rate);
    const double b = 2 * radius * std::cos(2 * std::numbers::pi * hertz / rate);
    const double c = -radius * radius;
    const double y = (1 - b - c) * x + b * last_ + c * before_last_;
    before_last_ = std::exchange(last_, y);
    return y;
  }

 private:
  double last_ = 0, before_last_ = 0;
};

/// What the voice moves towards.
struct Articulation {
  Formants formants;
  double pitch, voicing = 0, friction = 0, friction_hertz = 4000;
};

class Voice {
 public:
  Voice(const Articulation& start, Random& random, double rate)
      : now_(start), random_(&random), rate_(rate) {}

  void utter(const Articulation& target, double seconds, std::vector<float>& samples) {
    const auto approach = [this](double& value, double goal, double time_constant) {
      value += (goal - value) / (time_constant * rate_);
    };
    for (int64_t left = std::llround(seconds * rate_); left > 0; --left) {
      approach(now_.pitch, target.pitch, 0.08);
      approach(now_.voicing, target.voicing, 0.015);
      approach(now_.friction, target.friction, 0.01);
      phase_ = std::fmod(phase_ + now_.pitch / rate_, 1);
      // The slope of a glottal pulse t^2 - t^3, which is open for 60% of the period.
      const double open = phase_ / 0.6;
      const double pulse = open < 1 ? open * (2 - 3 * open) : 0;
      double voiced = now_.voicing * (pulse + 0.02 * random_->normal());
      for (size_t n = 0; n < tract_.size(); ++n) {
        approach(now_.formants[n], target.formants[n], 0.025);
        voiced = tract_[n](voiced, now_.formants[n], 60 + 0.03 * now_.formants[n], rate_);
      }
      const double hiss =
          lips_(now_.friction * random_->normal(), target.friction_hertz, 1200, rate_);
      samples.push_back(static_cast<float>(voiced + hiss + 0.004 * random_->normal()));
    }
  }

 private:
  Articulation now_;
  Random* random_;
  double rate_;
  std::array<Resonator, 3> tract_;
  Resonator lips_;
  double phase_ = 0;
};

}  // namespace

std::vector<float> generate_speech(int64_t index, int64_t sample_rate) {
  const auto rate = static_cast<double>(sample_rate);
  Random random(0, index);
  const double pitch = random.between(90, 240);
  const double tract_scale = random.between(0.9, 1.05) + pitch / 2000;
  Articulation target{.formants = kVowels[0], .pitch = pitch};
  Voice voice(target, random, rate);

  std::vector<float> samples;
  const double length = random.between(1.6, 2.4) * rate;
  while (static_cast<double>(samples.size()) < length) {
    // A syllable is a fricative or a closure, and then a vowel.
    target.voicing = 0;
    target.friction = random.below(3) == 0 ? 0 : random.between(0.02, 0.08);
    target.friction_hertz = random.between(2500, 6500);
    voice.utter(target, random.between(0.04, 0.12), samples);

    target = {.formants = kVowels[random.below(kVowels.size())],
              .pitch = pitch * random.between(0.8, 1.25),
              .voicing = random.between(0.4, 1)};
    for (double& formant : target.formants) formant *= tract_scale;
    voice.utter(target, random.between(0.1, 0.28), samples);
  }
  target.voicing = 0;
  voice.utter(target, 0.06, samples);

  const auto [lowest, highest] = std::ranges::minmax(samples);
  const float gain = 0.7F / std::max(-lowest, highest);
  for (float& sample : samples) sample *= gain;
  return samples;
}

}  // namespace lockstep::vocoder
