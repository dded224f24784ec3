#include "mel_statistics.h"

#include <algorithm>
#include <cmath>

namespace lockstep::vocoder {
namespace {

// Of the first 32 clips of the LJ Speech Dataset.
constexpr MelStatistics kFloWaveNetSpeech{0.41, 0.33};
constexpr MelStatistics kWaveGlowSpeech{-5.2, 2.1};

/// log10 in place of ln narrows a mel 2.3 times, and power in place of magnitude widens it 1.8
/// times.
constexpr double kWidestRatio = 1.5;

}  // namespace

std::optional<MelStatistics> MelStatistics::from(const OptionValues& stored) {
  if (!stored.contains("mel-mean") || !stored.contains("mel-deviation")) return std::nullopt;
  return MelStatistics{parse_real("mel-mean", stored.at("mel-mean"), -1e3, 1e3),
                       parse_real("mel-deviation", stored.at("mel-deviation"), 0, 1e3)};
}

OptionValues MelStatistics::stored() const {
  return {{"mel-mean", fixed(mean, 3)}, {"mel-deviation", fixed(deviation, 3)}};
}

void MelTally::add(const at::Tensor& mel) {
  const auto values = mel.masked_select(mel.amax(0) > mel.amin(0)).to(at::kDouble);
  count_ += static_cast<double>(values.numel());
  sum_ += values.sum().item<double>();
  squares_ += values.square().sum().item<double>();
}

std::optional<MelStatistics> MelTally::statistics() const {
  if (count_ == 0) return std::nullopt;
  const double mean = sum_ / count_;
  return MelStatistics{mean, std::sqrt(std::max(squares_ / count_ - mean * mean, 0.0))};
}

std::optional<std::string> scale_doubt(const std::optional<MelStatistics>& given,
                                       const std::optional<MelStatistics>& trained,
                                       reference_models::Architecture architecture) {
  if (!given) return std::nullopt;
  const bool waveglow = architecture == reference_models::Architecture::WaveGlow;
  const MelStatistics usual = trained.value_or(waveglow ? kWaveGlowSpeech : kFloWaveNetSpeech);
  const auto [narrower, wider] = std::minmax(given->deviation, usual.deviation);
  if (std::abs(given->mean - usual.mean) <= usual.deviation && wider <= narrower * kWidestRatio) {
    return std::nullopt;
  }
  return c10::str(
      "its values have a mean of ", fixed(given->mean, 2), " and a deviation of ",
      fixed(given->deviation, 2), ", far from the ", fixed(usual.mean, 2), " and ",
      fixed(usual.deviation, 2), trained ? " of the training mels" : " of usual speech",
      ". A mel on another scale gives noise, so undo any normalisation: the model takes ",
      waveglow ? "natural logarithms of magnitudes" : "decibels scaled to between 0 and 1",
      ", as docs/vocoder-files.md defines");
}

}  // namespace lockstep::vocoder
