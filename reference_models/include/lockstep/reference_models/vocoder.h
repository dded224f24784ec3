#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lockstep::reference_models {

// The authors' sample rate, FFT size and samples for each mel frame, which are the defaults.
inline constexpr int kSampleRate = 22050;
inline constexpr int64_t kWindow = 1024;
inline constexpr int64_t kHop = 256;

enum class Architecture : uint8_t { FloWaveNet, WaveGlow };

/// The audio that a model makes, and how its mel is taken.
struct AudioConfig {
  int64_t sample_rate = kSampleRate;
  int64_t fft_size = kWindow;
  /// The length of the Hann window; 0 for the FFT's size.
  int64_t window = 0;
  int64_t hop = kHop;
  /// The outer edges of the mel bands in hertz; negative for those of the model's authors.
  double fmin = -1;
  double fmax = -1;

  int64_t frames_in(int64_t samples) const { return 1 + samples / hop; }

  /// The indices in a clip of the stretch under frames [first, first + count). Windows are centred
  /// on their frames, and the clip is mirrored at both ends.
  at::Tensor positions(int64_t samples, int64_t first, int64_t count) const;

  bool operator==(const AudioConfig&) const = default;
};

/// How the mel is brought to the audio's rate.
enum class Upsampling : uint8_t {
  /// By the authors' layers.
  random,
  /// By the same layers, which start by repeating each frame.
  repeat,
  /// By linear interpolation, with no parameters and far less work. WaveGlow only.
  fixed,
};

/// What the flow may assume of the audio, given its mel, before it has learned anything.
enum class Prior : uint8_t {
  /// White noise of deviation 1, as in the authors' models.
  standard,
  /// Noise as loud as the frame (Lee et al., PriorGrad; arXiv 2106.06406).
  energy,
  /// Noise with the frame's spectrum, by linear prediction.
  spectrum,
};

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
  /// Odd flows keep the second half of the channels, as in the authors' glow_old.py.
  bool alternate_halves = false;

  AudioConfig audio{};
  Upsampling upsampling = Upsampling::random;
  Prior prior = Prior::standard;
  /// The flow models x[t] - pre_emphasis * x[t - 1]. The loss is still that of x.
  double pre_emphasis = 0;

  /// `name` is tiny, small or paper. Throws UsageError for any other.
  static ModelConfig preset(Architecture architecture, const std::string& name);

  /// Throws UsageError, naming the setting, if no model has this shape.
  void check() const;

  /// About how many it has: those of the large convolutions.
  int64_t parameters() const;

  /// `audio`, with values in place of the defaults that depend on other settings.
  AudioConfig resolved_audio() const;

  /// The models fold time into channels, so the number of frames must be a multiple of this.
  int64_t frame_multiple() const;

  bool operator==(const ModelConfig&) const = default;
};

/// A normalising flow from audio to noise, conditioned on a mel spectrogram. Audio and noise are
/// [batch, samples], and the mel is [batch, mels, frames], with samples = frames * the hop.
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

  /// Whether a backward computes each flow again, in place of keeping its activations.
  bool recomputes = false;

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
