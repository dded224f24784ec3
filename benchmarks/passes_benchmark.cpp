// The two passes against LibTorch's own fused operators, on the shapes of FloWaveNet's `paper`.

#include <ATen/Functions.h>
#include <benchmark/benchmark.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/kernels/detail/rules.h>
#include <torch/cuda.h>
#include <torch/optim/adam.h>

#include <limits>

#include "shapes.h"

namespace lockstep::benchmarks {
namespace {

c10::Device best_device() {
  return torch::cuda::is_available() ? c10::Device(at::kCUDA, 0) : c10::Device(at::kCPU);
}

/// What both sides work on. Weights are the masters themselves in fp32.
struct Tensors {
  explicit Tensors(at::ScalarType dtype) {
    static const auto shapes = [] {
      using reference_models::Architecture;
      reference_models::FloWaveNet model(
          reference_models::ModelConfig::preset(Architecture::FloWaveNet, "paper"));
      std::vector<std::vector<std::int64_t>> result;
      for (const auto& parameter : used_parameters(model))
        result.push_back(parameter.sizes().vec());
      return result;
    }();
    for (const auto& shape : shapes) {
      masters.push_back(at::full(shape, 0.5F, best_device()));
      weights.push_back(masters.back().to(dtype));
      grads.push_back(at::full_like(weights.back(), 0.01));
      firsts.push_back(at::zeros_like(masters.back()));
      seconds.push_back(at::zeros_like(masters.back()));
      elements += masters.back().numel();
    }
  }

  std::vector<at::Tensor> masters, weights, grads, firsts, seconds;
  std::int64_t elements = 0;
};

/// Both sides are credited with the bytes that the two passes must move.
template <class Step>
void time_steps(benchmark::State& state, const Tensors& tensors, const Step& step) {
  const auto finished_step = [&] {
    step();
    if (best_device().is_cuda()) torch::cuda::synchronize();
  };
  finished_step();
  for ([[maybe_unused]] auto iteration : state) finished_step();
  // Two reads of the gradient, then a read and a write of three fp32 arrays and any half weight.
  const std::int64_t bytes = tensors.grads[0].element_size() == 4 ? 2 * 4 + 24 : 2 * 2 + 24 + 4;
  state.SetBytesProcessed(state.iterations() * tensors.elements * bytes);
}

void two_passes(benchmark::State& state, at::ScalarType dtype) {
  const Tensors t(dtype);
  std::vector<kernels::Segment> segments;
  for (std::size_t i = 0; i < t.grads.size(); ++i) {
    segments.push_back({.grad = t.grads[i].data_ptr(),
                        .weight = t.weights[i].data_ptr(),
                        .master = dtype == at::kFloat ? nullptr : t.masters[i].data_ptr<float>(),
                        .state = {t.firsts[i].data_ptr(), t.seconds[i].data_ptr()},
                        .size = t.grads[i].numel(),
                        .grad_type = kernels::type_of(dtype),
                        .weight_type = kernels::type_of(dtype)});
  }
  kernels::Passes passes(best_device());
  std::int64_t step = 0;
  time_steps(state, t, [&] {
    passes.measure(segments, {.max_norm = 1});
    passes.update(segments, std::array{kernels::make_recipe<kernels::AdamRule>({}, ++step)},
                  std::numeric_limits<double>::infinity());
  });
}

void libtorch_fused(benchmark::State& state, at::ScalarType dtype) {
  const Tensors t(dtype);
  const bool half = dtype != at::kFloat;
  const torch::optim::AdamOptions adam;
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> steps;
  for (const auto& grad : t.grads) {
    grads.push_back(grad.to(at::kFloat));
    steps.push_back(at::zeros({}, best_device()));
  }
  auto overflow = at::zeros({}, best_device());
  // A scale of 1 would let the operator skip its multiplication.
  const auto inverse_scale = at::full({}, 2.0F, best_device());
  time_steps(state, t, [&] {
    if (half) at::_foreach_copy_(grads, t.grads);
    at::_amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse_scale);
    const auto norm = at::stack(at::_foreach_norm(grads)).norm();
    at::_foreach_mul_(grads, (norm + 1e-6).reciprocal().clamp_max(1));
    at::_foreach_add_(steps, 1);
    at::_fused_adam_(t.masters, grads, t.firsts, t.seconds, {}, steps, adam.lr(),
                     std::get<0>(adam.betas()), std::get<1>(adam.betas()), adam.weight_decay(),
                     adam.eps(), /*amsgrad=*/false,
                     /*maximize=*/false, /*grad_scale=*/{}, overflow);
    if (half) at::_foreach_copy_(t.weights, t.masters);
  });
}

void in_milliseconds(benchmark::internal::Benchmark* timed) {
  // A fixed count, since each trial run to find one would set up gigabytes again.
  timed->Unit(benchmark::kMillisecond)->UseRealTime()->Iterations(4);
}

BENCHMARK_CAPTURE(two_passes, fp32, at::kFloat)->Apply(in_milliseconds);
BENCHMARK_CAPTURE(libtorch_fused, fp32, at::kFloat)->Apply(in_milliseconds);
BENCHMARK_CAPTURE(two_passes, bf16, at::kBFloat16)->Apply(in_milliseconds);
BENCHMARK_CAPTURE(libtorch_fused, bf16, at::kBFloat16)->Apply(in_milliseconds);
BENCHMARK_CAPTURE(two_passes, fp16, at::kHalf)->Apply(in_milliseconds);
BENCHMARK_CAPTURE(libtorch_fused, fp16, at::kHalf)->Apply(in_milliseconds);

}  // namespace
}  // namespace lockstep::benchmarks
