#pragma once

#include <lockstep/reference_models/flowavenet.h>

#include <vector>

namespace lockstep::benchmarks {

struct Batch {
  Batch(std::int64_t frames, c10::Device device)
      : audio(at::randn({1, frames * reference_models::kHop}, device) * 0.1),
        mel(at::rand({1, 80, frames}, device)) {}

  at::Tensor audio;
  at::Tensor mel;
};

/// The parameters that get a gradient, found by running a short backward.
inline std::vector<at::Tensor> used_parameters(reference_models::FloWaveNet& model) {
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
