// From the sums of a step's backward passes to its true gradients.

#include <lockstep/training/detail/step/step.h>

#include "step/step_errors.h"

namespace lockstep::detail {

/// Averages what is still local. Returns what turns stored gradients into true ones, or 0 if there
/// is no sample.
double Step::reduce(const StepSummary& sum) {
  if (sum.local > 0 && work_.config.ranks > 1) average({});
  const Tally& total = sum.tally;
  return guarded([&] {
    require(total.declared == 0 || total.undeclared == 0, kMixedSampleCounts);
    if (total.shares == 0) return 0.0;
    const auto parts =
        static_cast<double>(has_shares() ? work_.config.options.shares : work_.config.ranks);
    double factor = parts;
    if (!work_.config.options.summed_loss) factor /= total.weight();
    if (total.declared > 0) {
      const double share = static_cast<double>(total.samples) / parts;
      factor = progress_.reference / share;
      // Keeps the next step's stored gradients near their true size, which matters in fp16.
      progress_.reference = share;
    }
    require(sum.edited == 0 || factor == 1, kEditedBeforeDivisor);
    // These store a sum, and not a mean.
    return work_.layout.folds() || has_shares() ? factor / parts : factor;
  });
}

/// See Note [True gradients].
void Step::share_overflows(const StepSummary& sum) {
  guarded([&] {
    const at::Tensor flag = sum.flags > 0 ? overflows_.value.clone() : at::Tensor();
    if (flag.defined()) peers_.add_up(flag);
    updater_.overflow_on(flag);
  });
}

void Step::make_final(double factor) {
  updater_.finalize(factor);
  current_.phase = Phase::final;
  current_.applies = factor != 0;
  hooks_.gradients_final(host_);
}

bool Step::has_final_gradients() {
  if (is_final()) audit();
  return is_final();
}

/// Returns whether any rank has run hooks.
bool Step::run_finalize(const CallSite& site) {
  add_shares(site);
  const StepSummary sum = meet(Occasion::finalize, site).sum;
  const double factor = reduce(sum);
  share_overflows(sum);
  make_final(factor);
  return sum.gradient_hooks > 0;
}

void Step::require_whole_gradients(const char* call) const {
  require(!work_.config.options.shard_gradients, call, kNeedsWholeGradients);
}

bool Step::finalize(const CallSite& site) {
  refuse_reentry("finalize_gradients()");
  require_whole_gradients("finalize_gradients()");
  if (has_final_gradients()) return true;
  if (!last_micro_batch()) {
    current_.declined = true;
  } else if (run_finalize(site)) {
    conclude(site);
  }
  return is_final();
}

}  // namespace lockstep::detail
