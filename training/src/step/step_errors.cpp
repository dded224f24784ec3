// What a Step refuses, and how it says so.

#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <lockstep/training/detail/step/step.h>

namespace lockstep::detail {

void Step::refuse_reentry(const char* call) const {
  require(!passes_.in_backward(), call,
          " was called on a plugin from inside its own backward; a nested backward is a plain one");
  require(current_.phase != Phase::updating, call,
          " was called on a plugin from inside its optimizer's step; move it to the loop");
}

void Step::refuse_nested_step() const {
  refuse_reentry("step()");
  require(!evaluating_,
          "step() was called inside a step's closure; leave only forward and backward there");
}

void Step::require_no_closure_needed() const {
  const torch::optim::Optimizer& first = work_.parameters.optimizers()[0];
  if (closure_ != nullptr || !needs_closure(first)) return;
  throw UsageError(type_name(first) +
                   " evaluates the loss by itself; pass step() a closure that runs forward and "
                   "backward, and returns the loss");
}

void Step::require_loss(const at::Tensor& loss) {
  require(loss.defined() && loss.requires_grad(),
          "the loss does not depend on any trainable parameter; look for a NoGradGuard or a "
          "detach() in the forward pass, or pass {.samples = 0} for an empty batch");
  require(loss.numel() == 1, "the loss has shape ", loss.sizes(),
          "; reduce it to one element, as with mean()");
}

void Step::require_uncontested() {
  note_visit();
  // A plugin that has no backward of its own would never train.
  const Visit* contested = has_had_backward_ ? nullptr : passes_.visit().get();
  for (const auto& visit : current_.visits) {
    if (visit->is_open() || !visit->went_on_to.defined()) contested = visit.get();
  }
  require(contested == nullptr, "another plugin's backward reached '",
          contested != nullptr ? contested->name : "",
          "' during this plugin's step, and that gradient cannot be added to it. If it is wanted, "
          "give both models and their optimizers to one plugin. If not, as in a GAN, let each "
          "plugin step before the other's backward");
}

std::optional<std::string> Step::why_unfinished(const std::string& call) {
  try {
    refresh();
  } catch (const UsageError& error) {
    return error.what();
  }
  if (current_.followed || (!accumulating() && !is_final() && current_.tally.units == 0)) {
    return std::nullopt;
  }
  return call + " was called " +
         (accumulating() ? "between the micro-batches of a step"
                         : "between a backward and its step") +
         ", whose gradients it cannot hold; call it after a step, or call " +
         (accumulating()       ? "flush()"
          : last_micro_batch() ? "step() or zero_grad()"
                               : "flush() or zero_grad()") +
         " first";
}

/// Where this rank's gradients became non-finite, if it has watched for that.
std::string Step::overflow_finding() const {
  if (current_.loss_not_finite) return "the loss itself was not finite";
  if (passes_.first_non_finite.empty()) return {};
  return "the loss was finite, and the first non-finite gradient was '" + passes_.first_non_finite +
         "'";
}

void Step::fail_overflows(const std::string& finding, const StepResult& result,
                          const CallSite& site) {
  const auto findings = peers_.gather(finding, site);
  std::string where = "each rank's own gradients were finite, or came from a plain backward";
  for (std::size_t rank = findings.size(); rank-- > 0;) {
    if (findings[rank].empty()) continue;
    where = (findings.size() > 1 ? c10::str("on rank ", rank, ' ') : "") + findings[rank];
  }
  const std::int64_t skips = progress_.skips;
  set_skips(0);
  throw TrainingError(
      c10::str("gradients were not finite in ", skips, " steps in a row (the loss scale is now ",
               result.outcome_->status().scale, "): ", where,
               ". Check the data for NaN, lower the learning rate, or keep that layer in fp32; "
               "max_consecutive_skips sets this limit"));
}

}  // namespace lockstep::detail
