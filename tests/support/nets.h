#pragma once

// Small models, seeded data, and comparisons, all in stock LibTorch and on test_device().

#include <lockstep/ddp/world.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <memory>
#include <vector>

namespace lockstep::test {

constexpr std::int64_t kWidth = 6;

/// The same for the same seed, whatever the global generator's state.
at::Tensor seeded(c10::IntArrayRef shape, std::uint64_t seed);

/// Differs for each rank, step and part.
at::Tensor batch(int rank, int step, int part = 0, std::int64_t rows = 4);

/// Square layers "w0", "b0", ... that a test wires up as it likes.
struct Net : torch::nn::Module {
  explicit Net(int layers = 3, std::uint64_t seed = 0);

  at::Tensor layer(int index, const at::Tensor& x) const;
  /// The mean square of `x` after these layers in turn.
  at::Tensor loss(const std::vector<int>& path, at::Tensor x) const;
  /// Through all layers.
  at::Tensor loss(const at::Tensor& x) const;

  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> biases;
};

/// A subclass is not fused, so it takes its own step.
template <typename Optimizer>
struct Unfused : Optimizer {
  using Optimizer::Optimizer;
};

/// Activation checkpointing: runs `piece` without a graph, and again in a nested backward.
at::Tensor recomputed(const std::function<at::Tensor(const at::Tensor&)>& piece,
                      const at::Tensor& x);

/// The identity, whose backward calls `action`.
at::Tensor during_backward(const at::Tensor& x, const std::function<void()>& action);

/// All elements in one fp64 CPU vector. Undefined tensors are left out.
at::Tensor joined(const std::vector<at::Tensor>& tensors);
std::vector<at::Tensor> grads_of(const std::vector<at::Tensor>& parameters);
/// |actual - expected| / |expected| in the L2 norm; 0 if they are equal, and infinite for NaN.
double relative_error(const at::Tensor& actual, const at::Tensor& expected);

/// Collective. Expects the same bits on all ranks.
void expect_replicas_equal(const World& world, const std::vector<at::Tensor>& tensors);

}  // namespace lockstep::test
