// The order of a step, from its last backward to its end.

#include <lockstep/training/detail/step/step.h>

#include "step/step_errors.h"

namespace lockstep::detail {
namespace {

/// Edits to gradients are looked for byte by byte in a run's first steps, and at each checksum.
constexpr std::int64_t kThoroughSteps = 3;

}  // namespace

StepResult Step::step(const CallSite& site) {
  refuse_nested_step();
  require_no_closure_needed();
  intake_.end_micro_batch();
  passes_.end_visits();
  add_shares(site);
  if (!last_micro_batch()) return end_micro_batch();
  Ending ending;
  StepResult result = run_step(site, ending);
  if (ending.has_hooks) conclude(site);
  fail(ending.failure);
  if (ending.has_failed_save) hooks_.throw_failed_save(site);
  work_.cleanups.finish();
  return result;
}

StepResult Step::run_step(const CallSite& site, Ending& ending) {
  // The last step's result comes first, since its hooks may set this one's rates.
  read_result();
  hooks_.begin_step(host_);

  // The ranks agree, and average what is still local. A factor of 0 calls the update off.
  Verdict verdict = meet(Occasion::step, site);
  double factor = average_for_update(verdict);
  if (factor != 0 && !is_final() && verdict.sum.gradient_hooks > 0) {
    make_final(factor);
    verdict = meet(Occasion::step, site);
    factor = is_final() ? 1 : 0;
  }
  const std::int64_t limit = work_.config.options.max_consecutive_skips;
  const bool last_chance = limit > 0 && progress_.skips + 1 >= limit;
  const std::string finding = overflow_finding();

  guarded([&] {
    guard_against_aborts(factor != 0);
    hooks_.begin_update();
  });
  StepResult result = update(factor, site, ending);
  settle_buffers(result);
  forget_forwards();

  result.late_ = work_.config.deferred && !last_chance;
  if (!result.late_) read_result();
  hooks_.end_step(host_, result);
  if (last_chance && result.overflowed()) fail_overflows(finding, result, site);
  ending.has_hooks = verdict.sum.later_hooks > 0;
  ending.has_failed_save = verdict.sum.failed_save > 0 && !verdict.any_joined;
  return result;
}

StepResult Step::flush(const CallSite& site) {
  require(!current_.declined || is_final(), kFlushSkipsEdits);
  end_accumulation();
  return step(site);
}

StepResult Step::end_micro_batch() {
  peers_.check();
  postponing([&] { refresh(); });
  note_visit();
  gradients_.hide_all();
  auditor_.next_micro_batch();
  current_.counted = false;
  ++current_.micro_batch;
  return StepResult(std::make_shared<Outcome>(Outcome::Kind::accumulating, progress_.steps + 1,
                                              updater_.status()));
}

/// Returns what turns the stored gradients into true ones, or 0 if there is to be no update.
double Step::average_for_update(const Verdict& verdict) {
  if (verdict.realigned) return 0;
  const double factor = is_final() ? (current_.applies ? 1 : 0) : reduce(verdict.sum);
  share_overflows(verdict.sum);
  guarded([&] { peers_.before_update(); });
  return factor;
}

/// Keeps the buffers, or repairs them if the step overflowed or was dropped.
void Step::settle_buffers(const StepResult& result) {
  const bool attempted = result.outcome_->kind == Outcome::Kind::attempted;
  const double* overflow = attempted ? updater_.overflow_flag() : nullptr;
  if (!attempted) buffers_.repair();
  buffers_.end_step(overflow);
  if (!attempted || overflow != nullptr) peers_.repair_others(overflow);
}

/// See Note [Aborted steps]. Only the kernels can call a step off without a wait.
void Step::guard_against_aborts(bool updates) {
  const at::Tensor aborted = peers_.queue_abort_check();
  if (!updates || !updater_.abort_on(aborted)) peers_.await_abort_check();
}

/// From here on the step counts, however it ends.
StepResult Step::update(double factor, const CallSite& site, Ending& ending) {
  const std::int64_t number = ++progress_.steps;
  const Scope end = work_.cleanups.once_at_end([this, exceptions = std::uncaught_exceptions()] {
    auditor_.thorough = ++own_steps_ < kThoroughSteps || checksum_due();
    // One exception is enough for a step.
    std::uncaught_exceptions() > exceptions ? ignoring_errors([this] { abandon(); }) : abandon();
  });
  if (factor == 0) {
    return StepResult(std::make_shared<Outcome>(Outcome::Kind::dropped, number, updater_.status()));
  }
  const bool was_final = std::exchange(current_.phase, Phase::updating) == Phase::final;
  const Updater::Update update = updater_.update(peers_, factor, was_final, number);
  std::shared_ptr<const Outcome> outcome = update.outcome;
  if (closure_ == nullptr) unread_ = outcome;
  peers_.gather_shards(update.sharded, update.wholes);
  if (!update.unfused.empty()) {
    if (closure_ != nullptr) {
      outcome = search(update, site, ending);
      if (outcome->kind == Outcome::Kind::attempted) unread_ = outcome;
    } else {
      host_.run([&] { step_unfused(update); });
    }
    if (peers_.any_failed(host_, "", site)) ending.failure = recover(update.unfused);
    peers_.align(update.results, false);
    // The optimizers' writes belong to the update.
    work_.parameters.scan(Look::tensors, false);
  }
  return StepResult(outcome);
}

void Step::step_unfused(const Updater::Update& update) {
  if (update.outcome->overflowed()) return;
  const Scope precise = updater_.hand_over();
  for (torch::optim::Optimizer& optimizer : update.unfused) optimizer.step();
}

}  // namespace lockstep::detail
