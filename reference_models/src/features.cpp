#include <lockstep/core/error.h>
#include <lockstep/reference_models/features.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "mel_scale.h"

namespace lockstep::reference_models {

MelFeatures::MelFeatures(const ModelConfig& config)
    : architecture_(config.architecture), audio_(config.resolved_audio()) {
  // WaveGlow takes any hop, so this checks the audio alone.
  ModelConfig{.architecture = Architecture::WaveGlow, .audio = audio_}.check();
  const int64_t margin = audio_.fft_size - audio_.window;
  window_ = at::constant_pad_nd(at::hann_window(audio_.window, /*periodic=*/true, at::kDouble),
                                {margin / 2, margin - margin / 2})
                .to(at::kFloat);
  filters_ = detail::mel_triangles(config, /*unit_area=*/true).to(at::kFloat);
}

double MelFeatures::gain(double peak) const {
  return architecture_ == Architecture::FloWaveNet && peak > 0 ? 0.999 / peak : 1;
}

int64_t MelFeatures::lead(int64_t samples) const {
  if (architecture_ != Architecture::FloWaveNet) return 0;
  return (audio_.frames_in(samples) * audio_.hop - samples) / 2;
}

double MelFeatures::decibels_per_unit() const {
  // FloWaveNet's features are 20 log10 of a power, over 100; WaveGlow's, the log of a magnitude.
  return architecture_ == Architecture::FloWaveNet ? 50 : 20 / std::numbers::ln10;
}

at::Tensor AudioConfig::positions(int64_t samples, int64_t first, int64_t count) const {
  const int64_t begin = first * hop - fft_size / 2;
  const auto indices = at::arange(begin, begin + (count - 1) * hop + fft_size, at::kLong).abs();
  return at::minimum(indices, 2 * (samples - 1) - indices);
}

at::Tensor MelFeatures::analyze(const at::Tensor& stretch) const {
  const auto spectrum =
      at::view_as_real(at::fft_rfft(stretch.unfold(0, audio_.fft_size, audio_.hop) * window_));
  const auto power = (spectrum.select(2, 0).square() + spectrum.select(2, 1).square()).t();
  if (architecture_ == Architecture::WaveGlow) {
    return at::mm(filters_, power.sqrt()).clamp_min(1e-5).log();
  }
  const auto decibels = at::mm(filters_, power).clamp_min(1e-4).log10() * 20 - 20;
  return ((decibels + 100) / 100).clamp(0, 1);
}

Example MelFeatures::operator()(const at::Tensor& clip) const {
  return crop(clip, 0, audio_.frames_in(clip.numel()));
}

Example MelFeatures::crop(const at::Tensor& clip, int64_t first, int64_t count) const {
  const int64_t samples = clip.numel();
  if (clip.dim() != 1 || samples <= audio_.fft_size / 2 || first < 0 || count < 1 ||
      first + count > audio_.frames_in(samples)) {
    throw UsageError(c10::str("features: cannot take ", count, " frames from frame ", first,
                              " of audio ", clip.sizes(), "; give one channel of more than ",
                              audio_.fft_size / 2, " samples that holds those frames"));
  }
  const auto [lowest, highest] = at::aminmax(clip);
  const double scale = gain(std::max(-lowest.item<double>(), highest.item<double>()));

  const int64_t start = first * audio_.hop - lead(samples);
  const auto audio = at::constant_pad_nd(clip, {-start, start + count * audio_.hop - samples});
  return {.audio = audio * scale,
          .mel = analyze(clip.index_select(0, audio_.positions(samples, first, count)) * scale)};
}

}  // namespace lockstep::reference_models
