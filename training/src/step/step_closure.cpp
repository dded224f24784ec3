// Note [Closures]
//
// The first evaluation comes before the step, which therefore has all of its guards. The optimizer
// then gets a closure that, for each further point, takes its weights back, runs the host's closure
// and averages the loss and the gradients.
//
// Ranks that round differently may want different numbers of evaluations. So rank 0 decides whether
// there is another: the others stop early, or go on serving, and then take its weights.
//
// A line search backs away from a trial point whose loss is infinite, so the optimizer gets such a
// point like any other. The step fails only if the loss scale may be to blame, or if the optimizer
// does not find its way back.

#include <ATen/ops/scalar_tensor.h>
#include <lockstep/core/detail/message.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <lockstep/training/detail/step/step.h>

#include <algorithm>

#include "step/step_errors.h"

namespace lockstep::detail {
namespace {

/// Unwinds an optimizer whose search is over.
struct SearchEnded {};

struct WeightedLoss {
  double value = 0;
  double weight = 0;
};

/// The parameters that an optimizer moves, each with a copy of its value.
class StartingPoint {
 public:
  explicit StartingPoint(const Workspace& work) {
    for (const std::size_t i : work.layout.managed()) {
      const NamedTensor& entry = work.parameters[i];
      if (entry.optimizer >= 0) values_.emplace_back(entry.tensor, entry.tensor.detach().clone());
    }
  }
  bool holds() const {
    return std::ranges::all_of(values_,
                               [](const auto& pair) { return pair.first.equal(pair.second); });
  }
  bool is_finite_now() const {
    return std::ranges::all_of(values_, [](const auto& pair) {
      return pair.first.isfinite().all().template item<bool>();
    });
  }
  void restore() const {
    for (const auto& [parameter, value] : values_) parameter.detach().copy_(value);
  }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> values_;
};

}  // namespace

StepResult Step::step(const Closure& closure, const CallSite& site, at::Tensor* first_loss) {
  refuse_nested_step();
  const Optimizers& optimizers = work_.parameters.optimizers();
  if (optimizers.size() > 1 || work_.config.options.accumulation_steps > 1 ||
      !may_search(optimizers[0])) {
    {
      const c10::AutoGradMode grad_mode(true);
      closure();
    }
    return step(site);
  }
  meet_between_steps("step() with a closure", site);
  closure_loss_ = evaluate(closure, site);
  if (first_loss != nullptr) *first_loss = closure_loss_;
  closure_ = &closure;
  const Scope done([this] { closure_ = nullptr; });
  return step(site);
}

/// Collective. Leaves final gradients, and returns the loss that they are of.
at::Tensor Step::evaluate(const Closure& closure, const CallSite& site) {
  abandon();
  WeightedLoss own;
  host_.run([&] {
    const c10::AutoGradMode grad_mode(true);
    evaluating_ = true;
    const Scope done([this] { evaluating_ = false; });
    const at::Tensor loss = closure();
    require(loss.defined() ? loss.numel() == 1 : current_.tally.units == 0, kClosureWithoutLoss);
    if (loss.defined()) own.value = loss.item<double>();
  });
  conclude(site);
  finalize(site);
  const Tally& tally = current_.tally;
  own.weight = tally.declared > 0 ? static_cast<double>(tally.samples) : tally.weight();

  WeightedLoss sum;
  for (const std::string& message : peers_.gather(to_message({own.value, own.weight}), site)) {
    const auto [value, weight] = from_message<std::pair<double, double>>(message);
    // The mean over an empty batch is NaN.
    if (weight > 0) sum.value += value * weight;
    sum.weight += weight;
  }
  return at::scalar_tensor(work_.config.options.summed_loss ? sum.value : sum.value / sum.weight,
                           c10::kDouble);
}

/// Collective. The optimizer's own step. Unless that ends well, the weights are as before it.
std::shared_ptr<const Outcome> Step::search(const Updater::Update& first, const CallSite& site,
                                            Ending& ending) {
  if (first.outcome->overflowed()) return first.outcome;
  // The scopes that change it do not nest with the optimizer's own.
  const c10::AutoGradMode grad_mode(c10::GradMode::is_enabled());
  torch::optim::Optimizer& optimizer = first.unfused[0];
  std::optional<Scope> precise(updater_.hand_over());
  const StartingPoint start(work_);
  const auto dropped = [&] {
    return std::make_shared<Outcome>(Outcome::Kind::dropped, progress_.steps, updater_.status());
  };

  std::shared_ptr<const Outcome> failed;
  // The latest trial that has overflowed, and where.
  std::shared_ptr<const Outcome> too_far;
  std::optional<StartingPoint> far_point;
  at::Tensor far_status;
  const auto wish = [&](bool wanted) {
    if (host_.failed()) return "failed";
    if (too_far && (!start.is_finite_now() || (!wanted && far_point->holds()))) return "lost";
    return wanted ? "more" : "done";
  };
  bool ended = false;
  bool differ = false;
  // Returns whether there was another evaluation, which the optimizer can use.
  const auto go_on = [&](bool wanted) {
    if (ended) return false;
    const auto wishes = peers_.gather(wish(wanted), site);
    if (wishes[0] == "lost") failed = too_far;
    if (std::ranges::count(wishes, "failed") > 0) failed = dropped();
    differ = differ || std::ranges::count(wishes, wishes[0]) < std::ssize(wishes);
    ended = failed || wishes[0] == "done";
    if (ended) return false;
    precise.reset();
    bool is_far = false;
    try {
      const at::Tensor status = updater_.status();
      const at::Tensor sound_status = status.defined() ? status.clone() : status;
      peers_.align(first.results, differ);
      closure_loss_ = evaluate(*closure_, site);
      peers_.share_buffers();
      guard_against_aborts(current_.applies);
      current_.phase = Phase::updating;
      const auto outcome =
          current_.applies ? updater_.update(peers_, 1, true, progress_.steps).outcome : dropped();
      is_far = outcome->status().overflow == 1 && current_.applies &&
               !(work_.config.scaled && std::isfinite(closure_loss_.item<double>()));
      if (is_far) {
        too_far = outcome;
        far_status = status.clone();
        status.copy_(sound_status);
        buffers_.repair();
      } else if (!current_.applies || outcome->overflowed()) {
        failed = outcome;
      }
    } catch (...) {
      ending.failure = std::current_exception();
      failed = dropped();
    }
    current_.phase = Phase::updating;
    precise.emplace(updater_.hand_over());
    if (is_far) far_point.emplace(work_);
    ended = failed != nullptr;
    return !ended;
  };

  bool fresh = true;
  try {
    optimizer.step([&] {
      if (!(std::exchange(fresh, false) && start.holds()) && !go_on(true)) throw SearchEnded();
      return closure_loss_;
    });
  } catch (const SearchEnded&) {  // NOLINT(bugprone-empty-catch): go_on() has noted why
  } catch (...) {
    host_.run([] { throw; });
  }
  while (go_on(false)) {
  }
  if (!failed) {
    precise.reset();
    if (differ) peers_.align(first.results, true);
    return first.outcome;
  }
  start.restore();
  if (failed == too_far) updater_.status().copy_(far_status);
  // Its history is of a path that was not taken.
  if (needs_closure(optimizer)) optimizer.state().clear();
  return failed;
}

}  // namespace lockstep::detail
