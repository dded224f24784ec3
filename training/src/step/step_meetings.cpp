// The points at which a Step meets the other ranks, and what follows from them.

#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/step/step.h>

#include <algorithm>

#include "step/step_errors.h"

namespace lockstep::detail {

/// What `action` throws waits for the next meeting, where the other ranks expect this one.
void Step::postponing(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    auditor_.complain(message_of(std::current_exception()));
  }
}

Report Step::report(Occasion occasion) {
  Report report{.steps = progress_.steps, .compare_weights = checksum_due()};
  postponing([&] {
    hooks_.describe(occasion, report);
    refresh();
    if (occasion != Occasion::round) require_uncontested();
    if (occasion == Occasion::step) updater_.prepare();
  });
  if (occasion == Occasion::step) report.samplers = intake_.report();
  StepSummary& own = report.summary;
  own.tally = current_.tally;
  own.is_final = is_final();
  own.followed = current_.followed;
  own.edited = current_.edited;
  own.flags = overflows_.used;
  own.forward_writes = occasion == Occasion::step && work_.config.ranks > 1 &&
                       (work_.parameters.changes().written_in_forward ||
                        work_.parameters.host_writes() != writes_before_forward_);
  own.local = std::ranges::any_of(work_.layout.managed(),
                                  [&](std::size_t i) { return gradients_.slot(i).has_local(); });
  return report;
}

Verdict Step::meet(Occasion occasion, const CallSite& site, std::int64_t samples) {
  const auto own = [&] {
    Report result = report(occasion);
    result.summary.opening_samples = samples;
    return result;
  };
  Verdict verdict = peers_.meet(occasion, own, site);
  for (; verdict.host_failed; verdict = peers_.meet(occasion, own, site)) fail(recover());
  fail(verdict.refusal);
  guarded([&] { obey(verdict); });
  // A joined rank keeps final gradients that the others' hosts have discarded.
  if (verdict.realigned || (is_final() && verdict.sum.is_final == 0)) abandon();
  // One rank alone would not have skipped the step.
  require(!verdict.realigned || !has_shares(), kSharesWrite);
  return verdict;
}

void Step::obey(const Verdict& verdict) {
  for (const std::size_t i : verdict.to_drop) gradients_.drop(i);
  for (const std::size_t i : verdict.to_zero) gradients_.zero(i);
  if (!verdict.receives) return;
  for (const std::size_t i : work_.layout.managed()) {
    std::ranges::binary_search(verdict.to_receive, i) ? gradients_.show_written(i)
                                                      : gradients_.drop(i);
  }
  peers_.share_gradients(verdict.to_receive);
}

void Step::conclude(const CallSite& site) {
  if (peers_.any_failed(host_, "", site)) fail(recover());
}

std::exception_ptr Step::recover(const Optimizers& interrupted) {
  // Some ranks may have run the last step's hooks already, and those may write to the weights.
  read_result();
  // Hooks may have given weights other data.
  postponing([&] { take_changes(Look::tensors); });
  hooks_.recover(peers_, host_.failed());
  std::exception_ptr failure = peers_.recover(host_, interrupted);
  host_.clear();
  return failure;
}

void Step::fail(const std::exception_ptr& failure) {
  if (failure) guarded([&] { std::rethrow_exception(failure); });
}

/// A joined rank concludes in a call of its own, so that it can serve the means in others' hooks.
void Step::follow(Occasion occasion, const CallSite& site) {
  Ending ending;
  if (occasion == Occasion::round && has_shares()) {
    meet(occasion, site);
    return guarded([&] { peers_.add_shares(std::nullopt, false, nullptr); });
  }
  if (occasion == Occasion::round) run_round(site, 0, {});
  if (occasion == Occasion::step) run_step(site, ending);
  if (occasion == Occasion::conclusion) conclude(site);
  if (occasion == Occasion::finalize) {
    run_finalize(site);
    current_.followed = true;
  }
  fail(ending.failure);
}

}  // namespace lockstep::detail
