#include "mel_scale.h"

#include <cmath>
#include <numbers>

namespace lockstep::reference_models::detail {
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

}  // namespace

at::Tensor bin_frequencies(const AudioConfig& audio) {
  return at::linspace(0, static_cast<double>(audio.sample_rate) / 2, audio.fft_size / 2 + 1,
                      at::kDouble);
}

at::Tensor mel_triangles(const ModelConfig& config, bool unit_area) {
  const AudioConfig audio = config.resolved_audio();
  const auto edge = [&](int64_t n) {
    const double fraction = static_cast<double>(n) / static_cast<double>(config.mels + 1);
    return to_hertz(std::lerp(to_mel(audio.fmin), to_mel(audio.fmax), fraction));
  };
  const auto hertz = bin_frequencies(audio);
  std::vector<at::Tensor> rows;
  for (int64_t n = 0; n < config.mels; ++n) {
    const auto rise = (hertz - edge(n)) / (edge(n + 1) - edge(n));
    const auto fall = (edge(n + 2) - hertz) / (edge(n + 2) - edge(n + 1));
    rows.push_back(at::minimum(rise, fall).clamp_min(0) *
                   (unit_area ? 2 / (edge(n + 2) - edge(n)) : 1));
  }
  return at::stack(rows);
}

at::Tensor noise_variance(const ModelConfig& config, const at::Tensor& mel) {
  const AudioConfig audio = config.resolved_audio();
  const double bin = static_cast<double>(audio.sample_rate) / static_cast<double>(audio.fft_size);
  const double window_energy = 0.375 * static_cast<double>(audio.window);
  if (config.architecture == Architecture::FloWaveNet) {
    return ((mel * 5 - 4) * std::numbers::ln10).exp() * (bin / window_energy);
  }
  // The magnitude of a bin of noise has a mean square of 4 / pi times its squared mean.
  return (mel * 2).exp() * (4 / std::numbers::pi * bin * bin / window_energy);
}

at::Tensor interpolate_frames(const ModelConfig& config, const at::Tensor& mel, int64_t step) {
  const int64_t last = mel.size(-1) - 1;
  const int64_t hop = config.audio.hop;
  // The zeros in front of FloWaveNet's clips put a frame's centre a quarter in, on average.
  const double centre = config.architecture == Architecture::FloWaveNet ? 0.25 : 0;
  const auto steps = at::arange(mel.size(-1) * hop / step, mel.options().dtype(at::kDouble));
  const auto place = ((steps + 0.5) * step / hop - centre).clamp(0, last);
  const auto before = place.to(at::kLong);
  return at::lerp(mel.index_select(-1, before), mel.index_select(-1, (before + 1).clamp_max(last)),
                  place.frac().to(mel.scalar_type()));
}

}  // namespace lockstep::reference_models::detail
