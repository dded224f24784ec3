#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// One of several models. Its parameters are called "NAME.parameter" in messages and files.
struct NamedModel {
  std::string name;
  std::reference_wrapper<torch::nn::Module> module;
};

using Models = std::vector<NamedModel>;
using Optimizers = std::vector<std::reference_wrapper<torch::optim::Optimizer>>;

/// `model.parameters()` without repeats. That call lists a tied weight once for each of its names,
/// and an optimizer built from it updates the weight that many times a step.
std::vector<at::Tensor> unique_parameters(const torch::nn::Module& model);

struct BackwardOptions {
  /// How many samples the loss is the mean of. When every backward of a step says so, the step
  /// takes the gradient of the mean over all samples of all ranks. 0 contributes nothing.
  std::optional<std::int64_t> samples{};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
  /// False leaves the gradients on this rank, until a later backward or the step reduces them.
  bool sync = true;
};

}  // namespace lockstep
