#pragma once

#include <lockstep/reference_models/vocoder.h>

namespace lockstep::reference_models {

/// WaveGlow (Prenger, Valle and Catanzaro; arXiv 1811.00002), with the authors' parameter names.
class WaveGlow final : public Vocoder {
 public:
  struct Encoding {
    /// [batch, group, samples / group]
    at::Tensor z;
    at::Tensor loss;
  };

  explicit WaveGlow(const ModelConfig& config);
  ~WaveGlow() override;

  Encoding encode(const at::Tensor& audio, const at::Tensor& mel);

  at::Tensor loss(const at::Tensor& audio, const at::Tensor& mel) override;
  at::Tensor synthesize(const at::Tensor& mel, const at::Tensor& noise) override;
  int64_t context_frames() const override;
  std::vector<std::string> fp32_parameters() const override;

 private:
  struct Layers;
  std::unique_ptr<Layers> layers_;
};

}  // namespace lockstep::reference_models
