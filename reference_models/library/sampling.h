#pragma once

#include <lockstep/vocoder.h>

#include "mel_source.h"

namespace lockstep::vocoder {

/// What the model's authors use. A prior has the right loudness at 1.
double default_temperature(const reference_models::ModelConfig& model);

/// Runs a model over mels of any length, in overlapping chunks that join exactly.
class Sampling {
 public:
  /// The model's weights must not change while this lives.
  explicit Sampling(reference_models::Vocoder& model) : model_(&model) {}

  const reference_models::ModelConfig& config() const { return model_->config(); }

  /// Passes the sound of `mel` to `take`, piece by piece and on the CPU. Throws UsageError for an
  /// option out of range, and Error if the sound is not finite.
  void run(MelSource& mel, const SynthesisOptions& options,
           const std::function<void(const at::Tensor&)>& take);

 private:
  at::Tensor sound(const at::Tensor& mel, const at::Tensor& noise) const;
  at::Tensor without_bias(const at::Tensor& audio, double strength);

  reference_models::Vocoder* model_;
  /// The magnitudes of the model's hum, once they have been needed.
  at::Tensor bias_;
};

}  // namespace lockstep::vocoder
