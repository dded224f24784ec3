#pragma once

#include <lockstep/reference_models/flowavenet.h>

#include <vector>

namespace lockstep::benchmarks {

struct Batch {
  Batch(std::int64_t frames, c10::Device device, std::int64_t clips = 1)
      : audio(at::randn({clips, frames * reference_models::kHop}, device) * 0.1),
        mel(at::rand({clips, 80, frames}, device)) {}

  at::Tensor audio;
  at::Tensor mel;
};

/// The parameters that get a gradient, found by running a short backward.
inline std::vector<at::Tensor> used_parameters(reference_models::Vocoder& model) {
  auto parameters = model.parameters();
  const Batch batch(2, parameters.front().device());
  model.mark_initialized();
  model.loss(batch.audio, batch.mel).backward();
  std::erase_if(parameters,
                [](const at::Tensor& parameter) { return !parameter.grad().defined(); });
  model.zero_grad();
  return parameters;
}

}  // namespace lockstep::benchmarks
