#pragma once

// Speech from a trained FloWaveNet or WaveGlow. Link lockstep::vocoder.

#include <ATen/core/Tensor.h>
#include <lockstep/core/error.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace lockstep::vocoder {

struct ModelOptions {
  c10::Device device = c10::kCPU;
  /// Of a run: its best checkpoint in place of its newest, and the averaged weights.
  bool best = false;
  bool average = false;
  /// Gets each warning, as of settings that had to be assumed. Default: standard error.
  std::function<void(const std::string&)> log{};
};

struct SynthesisOptions {
  /// The deviation of the noise, from 0 to 10. Default: 0.8 for FloWaveNet, 0.6 for WaveGlow, and 1
  /// for a model with a prior.
  std::optional<double> temperature{};
  std::uint64_t seed = 0;
  /// How much of the model's own hum to subtract, from 0 to 10. WaveGlow's users take 0.01 to 0.1.
  double denoise = 0;
  /// Frames synthesised at once. This bounds the memory, and affects the result only by rounding.
  std::int64_t chunk_frames = 256;
};

/// A model that is ready to speak. Threads may share it, and their syntheses take turns. All calls
/// throw UsageError for bad input, and give fp32 tensors on the CPU.
class Synthesizer {
 public:
  /// `weights` is a run's folder, one checkpoint, or a safetensors file.
  explicit Synthesizer(const std::filesystem::path& weights, const ModelOptions& options = {});

  std::int64_t sample_rate() const;

  /// The model's mel, [bands, frames], of mono audio at its rate, [samples], from -1 to 1.
  at::Tensor mel(const at::Tensor& audio) const;

  /// One hop of samples for each frame of `mel`, which is [bands, frames] or a batch of one such.
  /// They are not clipped. Waits for the device, and throws Error if they are not finite.
  at::Tensor synthesize(const at::Tensor& mel, const SynthesisOptions& options = {}) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace lockstep::vocoder
