#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lockstep::reference_models {

/// Audio samples for each mel frame.
inline constexpr int64_t kHop = 256;

enum class Architecture : uint8_t { FloWaveNet, WaveGlow };

/// The shape of a vocoder. The defaults are FloWaveNet's `tiny` preset.
struct ModelConfig {
  Architecture architecture = Architecture::FloWaveNet;
  int64_t mels = 80;
  /// In each of FloWaveNet's blocks; in all of WaveGlow.
  int64_t flows = 2;
  /// Gated layers in each coupling, and their channels.
  int64_t layers = 2;
  int64_t width = 16;

  // FloWaveNet only.
  int64_t blocks = 4;
  int64_t split_every = 2;

  // WaveGlow only.
  int64_t group = 8;
  int64_t early_every = 4;
  int64_t early_size = 2;
  int64_t kernel = 3;

  /// `name` is tiny, small or paper. Throws UsageError for any other.
  static ModelConfig preset(Architecture architecture, const std::string& name);

  /// Throws UsageError, naming the setting, if no model has this shape.
  void check() const;

  /// The models fold time into channels, so the number of frames must be a multiple of this.
  int64_t frame_multiple() const;

  bool operator==(const ModelConfig&) const = default;
};

/// A normalising flow from audio to noise, conditioned on a mel spectrogram. Audio and noise are
/// [batch, samples], and the mel is [batch, mels, frames], with samples = frames * kHop.
///
/// Convolutions run in autocast's type where autocast is on, and otherwise in the type of their
/// weights. Likelihood arithmetic and all results are fp32 (fp64 for fp64 weights).
class Vocoder : public torch::nn::Module {
 public:
  const ModelConfig& config() const { return config_; }

  /// The negative log-likelihood, as a mean over all audio samples. The first call also does any
  /// data-dependent initialisation.
  virtual at::Tensor loss(const at::Tensor& audio, const at::Tensor& mel) = 0;

  /// Inverts the flow. `noise` already includes the temperature.
  virtual at::Tensor synthesize(const at::Tensor& mel, const at::Tensor& noise) = 0;

  /// How many frames on either side can affect a frame of `synthesize`'s output.
  virtual int64_t context_frames() const = 0;

  /// Globs over the names of the parameters that must not be rounded to half precision.
  virtual std::vector<std::string> fp32_parameters() const = 0;

  /// Declares the present weights final, so that data-dependent initialisation leaves them alone.
  virtual void mark_initialized() {}

 protected:
  explicit Vocoder(const ModelConfig& config);

  /// Throws UsageError unless `signal` and `mel` fit each other and the model.
  void check_input(const at::Tensor& signal, const at::Tensor& mel) const;

 private:
  ModelConfig config_;
};

/// Builds a model on the CPU in fp32, drawing its weights from LibTorch's default generator.
std::shared_ptr<Vocoder> make_vocoder(const ModelConfig& config);

/// "flowavenet" or "waveglow".
std::string to_string(Architecture architecture);

}  // namespace lockstep::reference_models
