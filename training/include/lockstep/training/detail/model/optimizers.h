#pragma once

// Reads and writes an optimizer's options and state, to compare, send and store them.

#include <lockstep/core/models.h>
#include <lockstep/kernels/detail/segment.h>
#include <lockstep/training/detail/model/named_tensor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep::detail {

struct OptionValue {
  const char* name;
  double value;
};

/// All options of the rules' types; of any other type, the learning rate if it has one.
std::vector<OptionValue> read_options(const torch::optim::OptimizerOptions& options);

/// `values` are in the order that read_options gives.
void write_options(torch::optim::OptimizerOptions& options, std::span<const double> values);

/// The options of all groups of all optimizers, in order.
std::vector<double> read_options(const Optimizers& optimizers);
void write_options(const Optimizers& optimizers, std::span<const double> values);
/// For each of those values, a name such as "lr of group 0 of optimizer 0".
std::vector<std::string> option_names(const Optimizers& optimizers);

/// What the optimizer's own save() writes, as bytes on the CPU.
at::Tensor save_archive(const torch::optim::Optimizer& optimizer);
/// Whether those bytes hold nothing, as when a type does not override save().
bool is_empty_archive(const at::Tensor& bytes);
/// Replaces the optimizer's state. It runs none of the archive's code.
void load_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes, c10::Device device);

std::string type_name(const torch::optim::Optimizer& optimizer);

/// One of the kernels' rules, for code that chooses it at run time. See Note [Rules].
struct FusedRule {
  using Options = torch::optim::OptimizerOptions;

  int number;
  std::span<const char* const, kernels::kMostMoments> names;
  unsigned required;
  bool codes;
  bool needs_norms;
  unsigned (*used)(const Options&);
  double (*initial_value)(const Options&);
  kernels::Recipe (*recipe)(const Options&, std::int64_t step);
  /// Another optimizer of this type, with the same groups.
  std::unique_ptr<torch::optim::Optimizer> (*twin)(const torch::optim::Optimizer&);
};

/// Null unless the optimizer is exactly a rule's type, and has no complex parameter. A subclass may
/// step differently, and the kernels' arithmetic is real.
const FusedRule* fused_rule(const torch::optim::Optimizer& optimizer);

/// What a new parameter's moments start from, in a group with these options.
double initial_moment(const torch::optim::OptimizerOptions& options);

/// Whether it cannot step without a closure, and whether it may call one more than once.
bool needs_closure(const torch::optim::Optimizer& optimizer);
bool may_search(const torch::optim::Optimizer& optimizer);

/// What an optimizer keeps for one parameter.
struct ParameterState {
  /// A state that counts no steps has taken at least one.
  std::int64_t step = 1;
  /// They have the parameter's shape, or are undefined.
  std::vector<at::Tensor*> moments{};
};
/// Nothing for a type that is no rule's.
std::optional<ParameterState> open_state(torch::optim::OptimizerParamState& state);
/// Null if there is none.
torch::optim::OptimizerParamState* state_of(const Optimizers& optimizers,
                                            const NamedTensor& parameter);

}  // namespace lockstep::detail
