#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace torch::jit {
struct Module;
}

namespace lockstep {

/// A C++ module, which outlives it, or a TorchScript module, or one bare tensor.
class ModelRef {
 public:
  using Source =
      std::variant<torch::nn::Module*, std::shared_ptr<const torch::jit::Module>, at::Tensor>;

  // NOLINTBEGIN(google-explicit-constructor)
  template <typename Module>
  requires(!std::same_as<std::remove_cvref_t<Module>, ModelRef> &&
           std::convertible_to<Module, std::reference_wrapper<torch::nn::Module>>)
      ModelRef(Module&& module)  // NOLINT(bugprone-forwarding-reference-overload)
      : source_(&std::reference_wrapper<torch::nn::Module>(std::forward<Module>(module)).get()) {}
  ModelRef(const torch::jit::Module& script);
  ModelRef(const at::Tensor& tensor) : source_(tensor) {}

  // NOLINTEND(google-explicit-constructor)
  const Source& source() const { return source_; }

 private:
  Source source_;
};

/// One of several models. In messages and files its parameters are called "NAME.parameter", and a
/// bare tensor "NAME". The name may be empty for the only module.
struct NamedModel {
  std::string name;
  ModelRef module;
};

using Models = std::vector<NamedModel>;
using Optimizers = std::vector<std::reference_wrapper<torch::optim::Optimizer>>;

/// `model.parameters()` without repeats. That call lists a tied weight once for each of its names,
/// and an optimizer built from it updates the weight that many times a step.
std::vector<at::Tensor> unique_parameters(const torch::nn::Module& model);
std::vector<at::Tensor> unique_parameters(const torch::jit::Module& model);

struct BackwardOptions {
  /// How many samples the loss is the mean of. When every backward of a step says so, the step
  /// takes the gradient of the mean over all samples of all ranks. 0 contributes nothing,
  /// whatever its loss. Default: this rank's items in the batch of a running sampler, if any.
  /// That weighs the ranks, but micro-batches still weigh the same, as in one process.
  std::optional<std::int64_t> samples{};
  /// Keeps the graph for another backward.
  bool retain_graph = false;
  /// False leaves the gradients on this rank, until a later backward or the step reduces them.
  bool sync = true;
};

struct GradOptions {
  /// Makes the result differentiable, as a gradient penalty needs.
  bool create_graph = false;
  /// Default: `create_graph`.
  std::optional<bool> retain_graph{};
  /// Returns an undefined tensor for an input that the outputs do not depend on.
  bool allow_unused = false;
};

}  // namespace lockstep
