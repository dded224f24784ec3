#pragma once

#include <lockstep/core/call_site.h>
#include <lockstep/core/detail/participant.h>
#include <lockstep/core/error.h>
#include <lockstep/training/detail/step/intake.h>
#include <lockstep/training/detail/step/workspace.h>

#include <cmath>
#include <map>

namespace lockstep::detail {

/// What the backward calls of a step add up to.
struct Tally {
  std::int64_t samples = 0;
  /// Micro-batches in which a backward ran.
  std::int64_t units = 0;
  /// Backward calls with and without a sample count.
  std::int64_t declared = 0;
  std::int64_t undeclared = 0;
  /// Those micro-batches, each times the weight of its share and `kWhole`.
  std::int64_t shares = 0;

  static constexpr double kWhole = 1U << 30U;
  /// What their gradients are divided by. The weights of a whole batch add up to a whole number.
  double weight() const {
    const double sum = static_cast<double>(shares) / kWhole;
    return std::abs(sum - std::round(sum)) < 1e-5 ? std::round(sum) : sum;
  }
};

/// How a step stands on one rank, and summed, on all. The flags then count ranks.
struct StepSummary {
  Tally tally{};
  /// Of the backward that opens this round.
  std::int64_t opening_samples = 0;
  std::int64_t is_final = 0;
  /// They became so while this rank had joined.
  std::int64_t followed = 0;
  std::int64_t edited = 0;
  /// Some gradient has not been averaged.
  std::int64_t local = 0;
  /// There are hooks for final gradients, and for after the update.
  std::int64_t gradient_hooks = 0;
  std::int64_t later_hooks = 0;
  /// A forward may have written to weights.
  std::int64_t forward_writes = 0;
  /// Its OverflowFlag is in use.
  std::int64_t flags = 0;
  /// A background save has failed, which all ranks are to hear when the step ends.
  std::int64_t failed_save = 0;
};

/// Values that ranks must share, by their names in a message.
using SharedSettings = std::map<std::string, std::string>;

struct Report {
  StepSummary summary{};
  std::int64_t steps = 0;
  bool compare_weights = false;
  SharedSettings settings{};
  SamplerReport samplers{};
};

/// What a meeting found, which is the same on all ranks, and what this one is to do about it.
struct Verdict {
  StepSummary sum{};
  /// The host's code has failed on some rank, so nothing else was looked at.
  bool host_failed = false;
  /// The replicas were made equal, so the gradients are not those of these weights.
  bool realigned = false;
  bool any_joined = false;
  /// Why the step cannot go on.
  std::exception_ptr refusal{};
  /// Gradients that the other ranks' hosts have dropped or zeroed, and this one's never saw.
  Indices to_drop{};
  Indices to_zero{};
  /// If it `receives`, one rank's final gradients count: exactly these, from share_gradients().
  Indices to_receive{};
  bool receives = false;
};

/// The other ranks, as a Step sees them. All but the first five calls are collective. This base
/// serves a process that is alone, and has no hooks.
class Peers {
 public:
  explicit Peers(Workspace& of) : work(of) {}
  virtual ~Peers() = default;

  virtual void admit(Participant& /*member*/) {}
  /// Throws if they are gone.
  virtual void check() const {}
  /// Waits for the latest abort check, and throws the world's fault unless it has passed.
  virtual void await_abort_check() {}
  /// Whether gradients may be sent while backward runs. If not, every rank's backward must run.
  virtual bool overlaps() const { return true; }

  /// A batch may have gone through the models of this process's other plugins too, as in a GAN.
  virtual void repair_others(const double* /*overflow*/) {}

  /// `report` is asked again after each round that is served meanwhile.
  virtual Verdict meet(Occasion /*occasion*/, const std::function<Report()>& report,
                       const CallSite& /*site*/) {
    Verdict verdict{.sum = report().summary};
    const std::string& problem = work.auditor.problem();
    if (!problem.empty()) verdict.refusal = std::make_exception_ptr(UsageError(problem));
    return verdict;
  }
  /// Runs the round that was just agreed, around `backward` if this rank has one. If that throws on
  /// any rank, all throw.
  virtual void average(const std::function<void(BackwardListener*)>& backward) {
    if (backward) backward(nullptr);
  }
  /// In place of that, with shares: adds the ranks' gradients of this micro-batch to the step's,
  /// and after the last shows the sum. A rank that only serves the round has no `turn`.
  virtual void add_shares(std::optional<std::int64_t> /*turn*/, bool /*is_last*/,
                          const std::exception_ptr& /*failure*/) {}
  /// Once in each step, when the gradients have been averaged. It includes share_buffers().
  virtual void before_update() {}
  virtual void share_buffers() {}
  virtual void share_gradients(const Indices& /*indices*/) {}
  /// An int32 on the device, which becomes 0 if no transfer so far has left garbage. It is
  /// undefined where none can. See Note [Aborted steps].
  virtual at::Tensor queue_abort_check() { return {}; }
  /// Fills in the other shards' parts of `wholes`, which are laid out like those parameters, and
  /// queues an abort check.
  virtual void gather_shards(const Indices& /*indices*/,
                             const std::vector<at::Tensor>& /*wholes*/) {}
  /// Sums a tensor on the device over the ranks.
  virtual void add_up(const at::Tensor& /*values*/) {}
  /// Makes what an optimizer's own step has computed the same on all ranks. Like machines are
  /// trusted to agree, unless they are known to `differ`.
  virtual void align(const Indices& /*results*/, bool /*differ*/) {}
  virtual std::vector<std::string> gather(const std::string& text, const CallSite& /*site*/) {
    return {text};
  }

  /// Whether the host's code has failed on any rank. `call` names a call other than a step.
  virtual bool any_failed(const HostCode& host, const std::string& /*call*/,
                          const CallSite& /*site*/) {
    return host.failed();
  }
  /// If so: gives all ranks a sound one's weights and options, and the state of these
  /// optimizers. Returns what this rank is to throw, if anything.
  virtual std::exception_ptr recover(const HostCode& host, const Optimizers& /*interrupted*/) {
    return host.failure();
  }

 protected:
  Workspace& work;
};

}  // namespace lockstep::detail
