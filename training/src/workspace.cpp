#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/optimizers.h>
#include <lockstep/training/detail/workspace.h>

namespace lockstep::detail {

Workspace::Workspace(Parameters& of, StepOptions given)
    : options(std::move(given)),
      parameters(of),
      layout(parameters, options.layout),
      gradients(parameters, layout, options.masters, options.log),
      auditor(parameters, layout, gradients,
              {options.scaled, options.masters, options.ranks > 1, options.log}) {
  require(options.accumulation_steps >= 1, "accumulation_steps is ", options.accumulation_steps,
          "; it must be 1 or more");
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    if (!needs_closure(optimizer)) continue;
    require(parameters.optimizers().size() == 1, type_name(optimizer),
            " moves its parameters while it evaluates the loss, so it cannot share a step with "
            "another optimizer; attach it alone");
    require(options.accumulation_steps == 1, type_name(optimizer),
            " needs the whole batch at each evaluation; leave accumulation_steps at 1, and run the "
            "micro-batches inside the closure");
  }
  for (const auto& parameter : parameters.parameters()) {
    if (parameter.groups.size() < 2) continue;
    options.log(c10::str("'", parameter.name, "' is listed ", parameter.groups.size(),
                         " times in its optimizer and is updated that often a step, as in "
                         "torch::optim; to update a tied weight once, build the optimizer from "
                         "lockstep::unique_parameters(model)"));
    break;
  }
}

}  // namespace lockstep::detail
