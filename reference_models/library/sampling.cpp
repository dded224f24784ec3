#include "sampling.h"

#include <algorithm>

#include "random.h"

namespace lockstep::vocoder {
namespace {

// The denoiser's window in hops, and the length of the mel whose sound is the hum. With the
// authors' hop these are the values of WaveGlow's denoiser.py.
constexpr int64_t kDenoiserHops = 4;
constexpr int64_t kBiasFrames = 88;

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Each frame has its own stream, so that overlapping chunks see the same noise.
at::Tensor frame_noise(uint64_t seed, double temperature, int64_t hop, int64_t begin, int64_t end) {
  auto noise = at::empty({(end - begin) * hop}, at::kFloat);
  float* next = noise.mutable_data_ptr<float>();
  for (int64_t frame = begin; frame < end; ++frame) {
    Random random(seed, frame);
    next = std::generate_n(next, hop,
                           [&] { return static_cast<float>(temperature * random.normal()); });
  }
  return noise;
}

}  // namespace

double default_temperature(const reference_models::ModelConfig& model) {
  if (model.prior != reference_models::Prior::standard) return 1;
  return model.architecture == reference_models::Architecture::WaveGlow ? 0.6 : 0.8;
}

at::Tensor Sampling::sound(const at::Tensor& mel, const at::Tensor& noise) const {
  const auto device = model_->parameters().front().device();
  return model_->synthesize(mel.unsqueeze(0).to(device), noise.unsqueeze(0).to(device))[0].cpu();
}

/// The bias is what the model makes of no noise and a mel of zeros. A part of its magnitudes is
/// subtracted from those of every frame, and the phases stay.
at::Tensor Sampling::without_bias(const at::Tensor& audio, double strength) {
  const int64_t hop = config().audio.hop;
  const int64_t size = kDenoiserHops * hop;
  const auto window = at::hann_window(size, at::kFloat);
  const auto spectrum = [&](const at::Tensor& signal) {
    const char* edges = signal.numel() > size / 2 ? "reflect" : "constant";
    return at::stft(signal, size, hop, size, window, /*center=*/true, edges, /*normalized=*/false,
                    /*onesided=*/true, /*return_complex=*/true);
  };
  if (!bias_.defined()) {
    const int64_t frames = round_up(kBiasFrames, config().frame_multiple());
    const auto hum = sound(at::zeros({config().mels, frames}, at::kFloat),
                           at::zeros({frames * hop}, at::kFloat));
    bias_ = spectrum(hum).narrow(1, 0, 1).abs();
  }
  const auto noisy = spectrum(audio);
  const auto clean = at::polar((noisy.abs() - bias_ * strength).clamp_min(0), noisy.angle());
  return at::istft(clean, size, hop, size, window, /*center=*/true, /*normalized=*/false,
                   /*onesided=*/true, audio.numel());
}

void Sampling::run(MelSource& mel, const SynthesisOptions& options,
                   const std::function<void(const at::Tensor&)>& take) {
  const double temperature = options.temperature.value_or(default_temperature(config()));
  for (const auto& [name, value] :
       {std::pair{"temperature", temperature}, {"denoise", options.denoise}}) {
    if (!(value >= 0 && value <= 10))
      throw UsageError(c10::str(name, " is ", value, "; give a number from 0 to 10"));
  }
  if (options.chunk_frames < 1)
    throw UsageError(c10::str("chunk_frames is ", options.chunk_frames, "; give 1 or more"));

  const at::NoGradGuard no_grad;
  const auto [frames, lead, samples] = mel.extent();
  const int64_t hop = config().audio.hop;
  const int64_t multiple = config().frame_multiple();
  const int64_t context =
      round_up(model_->context_frames() + (options.denoise > 0 ? kDenoiserHops : 0), multiple);
  const int64_t chunk = round_up(std::min(options.chunk_frames, frames), multiple);
  for (int64_t first = 0; first < frames; first += chunk) {
    const int64_t begin = std::max<int64_t>(first - context, 0);
    const int64_t end = std::min(first + chunk + context, round_up(frames, multiple));
    auto condition = mel.read(begin, std::min(end, frames) - begin);
    if (end > frames) condition = at::replication_pad1d(condition, {0, end - frames});
    auto audio = sound(condition, frame_noise(options.seed, temperature, hop, begin, end));
    if (options.denoise > 0) audio = without_bias(audio, options.denoise);

    const int64_t from = std::max(first * hop, lead) - begin * hop;
    const int64_t to = std::min((first + chunk) * hop, lead + samples) - begin * hop;
    const auto kept = audio.slice(0, from, to).contiguous();
    if (!kept.isfinite().all().item<bool>()) {
      throw Error(c10::str("synthesis gave NaN or infinity from frame ", first,
                           " on; lower the temperature, or take another checkpoint"));
    }
    take(kept);
  }
}

}  // namespace lockstep::vocoder
