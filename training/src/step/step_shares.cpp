// What a Step does differently with shares. See Note [Shares].

#include <lockstep/training/detail/step/step.h>

#include "step/step_errors.h"

namespace lockstep::detail {

/// Only as a micro-batch ends. If buckets left during its backward, the order of a sum would depend
/// on which gradients came late, and on how many backward passes the other shares had.
void Step::add_shares(const CallSite& site, const std::exception_ptr& failure) {
  if (!has_shares() || current_.is_added) return;
  postponing([&] {
    refresh();
    require(!std::exchange(work_.parameters.changes().written_in_forward, false), kSharesWrite);
    require(!current_.counted || share() < work_.config.options.shares, kNoShare);
  });
  meet(Occasion::round, site);
  guarded([&] { peers_.add_shares(micro_batch(), last_micro_batch(), failure); });
  auditor_.record();
  current_.added = current_.tally;
  current_.is_added = last_micro_batch();
  current_.picks_data = false;
  postponing([&] { hooks_.end_share(micro_batch()); });
}

void Step::end_accumulation() {
  require(!has_shares() || last_micro_batch() || (!accumulating() && !current_.counted), kCutShort);
  current_.ending = true;
}

}  // namespace lockstep::detail
