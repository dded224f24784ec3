// A Step's start and end, and its state between steps.

#include <ATen/ops/zeros.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/step/step.h>

namespace lockstep::detail {

Step::Step(Workspace& work, Peers& peers, Updater& updater, StepHooks* hooks)
    : work_(work),
      gradients_(work.gradients),
      passes_(work.passes),
      auditor_(work.auditor),
      peers_(peers),
      updater_(updater),
      hooks_(hooks != nullptr ? *hooks : no_hooks_),
      buffers_(work.parameters),
      intake_(work.config.ranks, work.config.options.shares) {
  if (work.config.scaled) {
    const c10::InferenceMode writable_later(false);
    overflows_.value = at::zeros({}, at::dtype(c10::kFloat).device(work.parameters.device()));
  }
  passes_.listen(this);
  work_.manage_trained();
  forget_forwards();
  peers_.admit(*this);
  set_skips(0);
}

Step::~Step() {
  host_.run([this] { work_.cleanups.finish(); });
  gradients_.withdraw();
  if (!host_.failure()) return;
  ignoring_errors([this] {
    work_.config.log("a hook threw, and no later call reported it: " + message_of(host_.failure()));
  });
}

void Step::abandon() {
  const bool was_final = std::exchange(current_, {}).phase == Phase::final;
  auditor_.clear();
  passes_.clear();
  intake_.end_step();
  gradients_.clear();
  if (overflows_.used) overflows_.value.zero_();
  if (was_final) updater_.discard();
  hooks_.reset();
}

void Step::forget_forwards() {
  work_.parameters.open_forwards = 0;
  work_.parameters.changes().written_in_forward = false;
  writes_before_forward_ = work_.parameters.host_writes();
}

void Step::restore(const Progress& progress) {
  progress_ = progress;
  set_skips(progress.skips);
  buffers_.accept();
}

bool Step::last_micro_batch() const {
  return current_.ending || current_.micro_batch + 1 >= work_.config.options.accumulation_steps;
}

bool Step::checksum_due() const {
  const std::int64_t every = work_.config.options.distributed.checksum_every;
  return every > 0 && (progress_.steps + 1) % every == 0;
}

void Step::read_result() {
  if (!unread_ || current_.phase == Phase::updating) return;
  const StepResult result(std::exchange(unread_, nullptr));
  const bool overflowed = result.overflowed();
  updater_.take_result(overflowed);
  if (result.outcome_->status().overflow == kernels::kAborted) {
    --progress_.steps;
    return;
  }
  progress_.updates += overflowed ? 0 : 1;
  set_skips(overflowed ? progress_.skips + 1 : 0);
  hooks_.before_result();
  hooks_.result_known(host_, result);
}

void Step::synchronize() {
  read_result();
  host_.rethrow();
}

void Step::meet_between_steps(const std::string& call, const CallSite& site) {
  refuse_reentry(call.c_str());
  read_result();
  has_final_gradients();
  if (peers_.any_failed(host_, call, site)) fail(recover());
  take_changes(Look::all_replacements);
}

void Step::set_skips(std::int64_t skips) {
  progress_.skips = skips;
  // Two steps early, since on a GPU the count is known a step late.
  const std::int64_t limit = work_.config.options.max_consecutive_skips;
  passes_.watching = limit > 0 && skips + 2 >= limit;
}

}  // namespace lockstep::detail
