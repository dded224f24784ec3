// What the host has done to gradients between our calls, and the backward passes that are not ours.

#include <lockstep/training/detail/step/step.h>

#include "step/step_errors.h"

namespace lockstep::detail {

void Step::note_visit() {
  if (const auto& visit = passes_.visit(); visit && visit->is_open()) current_.visits.insert(visit);
}

void Step::visited() {
  if (current_.counted) note_visit();
}

void Step::take_changes(Look look) {
  if (!busy()) work_.refresh(look);
}

void Step::refresh() {
  work_.refresh();
  audit();
}

void Step::keep_sums_exact() {
  if (current_.phase != Phase::collecting || !gradients_.would_add_in_half()) return;
  audit();
  if (gradients_.would_add_in_half()) work_.set_fp32_gradients(true);
}

void Step::audit() {
  // An optimizer's own step is shown other tensors.
  if (current_.phase == Phase::updating) return;
  // Autograd skips its callbacks if backward throws.
  after_plain_backward();
  Visit* visit = passes_.visit().get();
  if (visit != nullptr) visit->lift_witness();
  const auto findings = auditor_.inspect(is_final(), current_.counted);
  current_.edited = current_.edited || findings.edited;
  // The host leaves a batch out, perhaps because it overflowed.
  if (findings.discarded) buffers_.repair();
  if (findings.discarded && visit != nullptr) visit->end();
  if (findings.discarded && is_final()) {
    abandon();
  } else if (findings.discarded) {
    current_.tally = current_.added;
    current_.visits.clear();
    current_.counted = current_.edited = false;
  }
  // Beside a counted backward they are one more term of that loss.
  const auto weigh = [&] { return current_.counted ? current_.weight : weigh_plain_backward(); };
  if (auditor_.take_assigned(is_final(), weigh) && !current_.counted)
    count(std::nullopt, plain_share_);
}

void Step::before_plain_backward() {
  audit();
  if (auditor_.urgent()) guarded([&] { throw UsageError(auditor_.problem()); });
  keep_sums_exact();
}

double Step::weigh_plain_backward() {
  plain_share_ = take_share(std::nullopt);
  return plain_share_.weight;
}

void Step::before_plain_gradient() {
  require(current_.phase != Phase::updating, kBackwardInOptimizer);
  guarded([&] {
    require(!is_final(), "backward ran after finalize_gradients(); call step() first");
    require(!work_.config.scaled, kPlainBackwardWhileScaled);
  });
  count(std::nullopt, plain_share_);
}

void Step::after_plain_backward() {
  auditor_.record(passes_.end_plain_backward());
}

}  // namespace lockstep::detail
