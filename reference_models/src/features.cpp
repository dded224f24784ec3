#include <lockstep/core/error.h>
#include <lockstep/reference_models/features.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep::reference_models {
namespace {

// Slaney's scale: linear below 1 kHz, logarithmic above.
constexpr double kHertzPerMel = 200.0 / 3;
constexpr double kBreakHertz = 1000;
constexpr double kBreakMel = kBreakHertz / kHertzPerMel;
double log_step() {
  return std::log(6.4) / 27;
}

double to_mel(double hertz) {
  return hertz < kBreakHertz ? hertz / kHertzPerMel
                             : kBreakMel + std::log(hertz / kBreakHertz) / log_step();
}

double to_hertz(double mel) {
  return mel < kBreakMel ? mel * kHertzPerMel
                         : kBreakHertz * std::exp((mel - kBreakMel) * log_step());
}

/// Triangles of unit area, as [mels, bins].
at::Tensor mel_filters(int64_t mels, double low, double high) {
  const auto edge = [&](int64_t n) {
    const double fraction = static_cast<double>(n) / static_cast<double>(mels + 1);
    return to_hertz(std::lerp(to_mel(low), to_mel(high), fraction));
  };
  const auto hertz = at::linspace(0, kSampleRate / 2.0, kWindow / 2 + 1, at::kDouble);
  std::vector<at::Tensor> rows;
  for (int64_t n = 0; n < mels; ++n) {
    const auto rise = (hertz - edge(n)) / (edge(n + 1) - edge(n));
    const auto fall = (edge(n + 2) - hertz) / (edge(n + 2) - edge(n + 1));
    rows.push_back(at::minimum(rise, fall).clamp_min(0) * (2 / (edge(n + 2) - edge(n))));
  }
  return at::stack(rows).to(at::kFloat);
}

}  // namespace

MelFeatures::MelFeatures(const ModelConfig& config)
    : architecture_(config.architecture),
      window_(at::hann_window(kWindow, /*periodic=*/true, at::kDouble).to(at::kFloat)),
      filters_(architecture_ == Architecture::FloWaveNet ? mel_filters(config.mels, 125, 7600)
                                                         : mel_filters(config.mels, 0, 8000)) {}

double MelFeatures::gain(double peak) const {
  return architecture_ == Architecture::FloWaveNet && peak > 0 ? 0.999 / peak : 1;
}

int64_t MelFeatures::lead(int64_t samples) const {
  return architecture_ == Architecture::FloWaveNet ? (frames_in(samples) * kHop - samples) / 2 : 0;
}

double MelFeatures::decibels_per_unit() const {
  // FloWaveNet's features are 20 log10 of a power, over 100; WaveGlow's, the log of a magnitude.
  return architecture_ == Architecture::FloWaveNet ? 50 : 20 / std::numbers::ln10;
}

at::Tensor MelFeatures::positions(int64_t samples, int64_t first, int64_t count) {
  const int64_t begin = first * kHop - kWindow / 2;
  const auto indices = at::arange(begin, begin + (count - 1) * kHop + kWindow, at::kLong).abs();
  return at::minimum(indices, 2 * (samples - 1) - indices);
}

at::Tensor MelFeatures::analyze(const at::Tensor& stretch) const {
  const auto spectrum = at::view_as_real(at::fft_rfft(stretch.unfold(0, kWindow, kHop) * window_));
  const auto power = (spectrum.select(2, 0).square() + spectrum.select(2, 1).square()).t();
  if (architecture_ == Architecture::WaveGlow) {
    return at::mm(filters_, power.sqrt()).clamp_min(1e-5).log();
  }
  const auto decibels = at::mm(filters_, power).clamp_min(1e-4).log10() * 20 - 20;
  return ((decibels + 100) / 100).clamp(0, 1);
}

Example MelFeatures::operator()(const at::Tensor& clip) const {
  return crop(clip, 0, frames_in(clip.numel()));
}

Example MelFeatures::crop(const at::Tensor& clip, int64_t first, int64_t count) const {
  const int64_t samples = clip.numel();
  if (clip.dim() != 1 || samples <= kWindow / 2 || first < 0 || count < 1 ||
      first + count > frames_in(samples)) {
    throw UsageError(c10::str("features: cannot take ", count, " frames from frame ", first,
                              " of audio ", clip.sizes(), "; give one channel of more than ",
                              kWindow / 2, " samples that holds those frames"));
  }
  const auto [lowest, highest] = at::aminmax(clip);
  const double scale = gain(std::max(-lowest.item<double>(), highest.item<double>()));

  const int64_t start = first * kHop - lead(samples);
  const auto audio = at::constant_pad_nd(clip, {-start, start + count * kHop - samples});
  return {.audio = audio * scale,
          .mel = analyze(clip.index_select(0, positions(samples, first, count)) * scale)};
}

}  // namespace lockstep::reference_models
