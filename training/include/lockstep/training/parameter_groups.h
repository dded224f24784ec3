#pragma once

#include <lockstep/core/models.h>

namespace lockstep {

/// Options, of the optimizer's own type, for the parameters that the patterns name.
struct GroupRule {
  GroupRule(std::vector<std::string> of_patterns, const torch::optim::OptimizerOptions& its_options)
      : patterns(std::move(of_patterns)), options(its_options.clone()) {}

  /// Modules or parameters, by name, with the shell's wildcards.
  std::vector<std::string> patterns;
  std::shared_ptr<const torch::optim::OptimizerOptions> options;
};

/// Groups for an optimizer's constructor. Each parameter is listed once, under the first rule that
/// matches any of its names. Those that match none, if any, come first and get the optimizer's own
/// options. Throws UsageError for a pattern that names nothing, or a rule that is left with
/// nothing.
std::vector<torch::optim::OptimizerParamGroup> parameter_groups(
    const ModelRef& model, const std::vector<GroupRule>& rules);

}  // namespace lockstep
