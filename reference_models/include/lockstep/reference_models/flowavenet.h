#pragma once

#include <lockstep/reference_models/vocoder.h>

namespace lockstep::reference_models {

/// FloWaveNet (Kim, Lee, Song, Kim and Yoon; arXiv 1811.02155), with the authors' parameter names.
class FloWaveNet final : public Vocoder {
 public:
  /// The two terms of the log-likelihood, each divided by the number of audio samples.
  struct Likelihood {
    at::Tensor log_p;
    at::Tensor logdet;
  };

  explicit FloWaveNet(const ModelConfig& config);
  ~FloWaveNet() override;

  Likelihood likelihood(const at::Tensor& audio, const at::Tensor& mel);

  /// Synthesis as the authors' code does it. With an odd number of flows in all, that gives each
  /// flow the wrong half of the condition; otherwise it equals `synthesize`.
  at::Tensor synthesize_as_published(const at::Tensor& mel, const at::Tensor& noise);

  at::Tensor loss(const at::Tensor& audio, const at::Tensor& mel) override;
  at::Tensor synthesize(const at::Tensor& mel, const at::Tensor& noise) override;
  int64_t context_frames() const override;
  std::vector<std::string> fp32_parameters() const override;
  void mark_initialized() override;

 private:
  struct Layers;

  bool is_initialized();
  at::Tensor invert(const at::Tensor& mel, const at::Tensor& noise, bool exchange_condition);

  std::unique_ptr<Layers> layers_;
  at::Tensor initialized_;
  /// Spares each step a read of `initialized_`, which would wait for the device.
  bool known_initialized_ = false;
};

}  // namespace lockstep::reference_models
