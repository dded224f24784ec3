#pragma once

#include <lockstep/core/scope.h>
#include <lockstep/training/detail/gradients/true_gradients.h>
#include <lockstep/training/detail/model/buffer_guard.h>
#include <lockstep/training/detail/step/updater.h>
#include <lockstep/training/step_result.h>

namespace lockstep::detail {

using Closure = std::function<at::Tensor()>;

struct BackwardPass {
  at::Tensor loss;
  BackwardOptions options{};
  /// Gets the scaled loss. Default: backward() on it.
  std::function<void(const at::Tensor&)> run{};
  /// Takes the place of `loss` and `run`. It repeats a recording of Gradients::record(), with the
  /// loss times `weight` and its scale.
  std::function<const Recorded&(double weight, bool overwrite)> replay{};
};

/// A front's hooks, each of which it runs through the HostCode. They see the step in this order.
class StepHooks {
 public:
  virtual ~StepHooks() = default;
  /// Says which hooks and settings there are. Throws to refuse the meeting on all ranks.
  virtual void describe(Occasion /*occasion*/, Report& /*report*/) {}
  virtual void begin_backward() {}
  /// With shares, when the gradients of that micro-batch have been added up.
  virtual void end_share(std::int64_t /*turn*/) {}
  virtual void begin_step(HostCode& /*host*/) {}
  virtual void gradients_final(HostCode& /*host*/) {}
  virtual void begin_update() {}
  virtual void before_result() {}
  virtual void result_known(HostCode& /*host*/, const StepResult& /*result*/) {}
  virtual void end_step(HostCode& /*host*/, const StepResult& /*result*/) {}
  /// The step starts afresh, whether it is over or was given up.
  virtual void reset() {}
  /// Collective, before all ranks take a sound one's weights and options.
  virtual void recover(Peers& /*peers*/, bool /*failed*/) {}
  /// Collective, if any rank has described one.
  virtual void throw_failed_save(const CallSite& /*site*/) {}
};

/// What lasts from step to step, and goes into a checkpoint.
struct Progress {
  std::int64_t steps = 0;
  /// Of those whose result has been read: how many were applied, and the overflows in a row.
  std::int64_t updates = 0;
  std::int64_t skips = 0;
  /// A declared sample count weights its loss by count / reference. All ranks share the value.
  double reference = 1;
};

/// The only owner of a training step's phase and sequence. The calls mean what Plugin's do, and
/// Step::run_step() shows their order.
class Step final : private Participant, private PlainListener {
 public:
  Step(Workspace& work, Peers& peers, Updater& updater, StepHooks* hooks = nullptr);
  ~Step() override;
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// Around a precision scope. The second may be left out.
  void begin_forward();
  void end_forward();

  void backward(const BackwardPass& pass, const CallSite& site);
  std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                               const std::vector<at::Tensor>& inputs, const GradOptions& options);
  at::Tensor gradient_scale() const;
  Scope no_sync();
  bool finalize(const CallSite& site);
  StepResult step(const CallSite& site);
  /// `first_loss` gets the mean of the first evaluation, if the optimizer may ask for more.
  StepResult step(const Closure& closure, const CallSite& site, at::Tensor* first_loss = nullptr);
  void end_accumulation();
  StepResult flush(const CallSite& site);
  /// Discards the gradients and starts the step afresh.
  void abandon();

  /// Workspace::refresh(), unless a backward or an optimizer is at work on the parameters.
  void take_changes(Look look);

  // For calls that read or end the state.

  /// Waits for the last step's result, and runs its hooks if they have not run. What they throw is
  /// kept for the next collective call.
  void read_result();
  /// The same, but throws it at once. The ranks are then made equal again at that call.
  void synchronize();
  /// Collective. The same, but all ranks throw.
  void meet_between_steps(const std::string& call, const CallSite& site);
  /// Why the state is not that of a whole step, which `call` needs; or nothing.
  std::optional<std::string> why_unfinished(const std::string& call);

  /// Throws UsageError with shard_gradients.
  void require_whole_gradients(const char* call) const;
  std::int64_t micro_batch() const { return current_.micro_batch; }
  /// With shares: the number of this rank's in this micro-batch, which may be beyond the last.
  std::int64_t share() const { return micro_batch() * work_.config.ranks + work_.config.rank; }
  /// The host has asked for that, and so picks its data by itself.
  void note_own_choice() { current_.picks_data = true; }
  bool accumulating() const { return current_.micro_batch > 0; }
  /// Also notices that the host has given them up.
  bool has_final_gradients();
  const Progress& progress() const { return progress_; }
  void restore(const Progress& progress);
  /// The front has loaded or initialised the buffers.
  void accept_buffers() { buffers_.accept(); }
  /// The same, after a forward that has used up a batch.
  void end_initialization() {
    accept_buffers();
    forget_forwards();
    intake_.note_use();
  }
  /// Whether the last step's result is yet to be read here.
  bool has_unread_result() const { return unread_ != nullptr; }
  HostCode& host_code() override { return host_; }

 private:
  enum class Phase : std::uint8_t { collecting, final, updating };
  /// All that abandon() resets.
  struct Current {
    Phase phase = Phase::collecting;
    std::int64_t micro_batch = 0;
    Tally tally{};
    /// With shares: its part that has been added up, and whether that is all of it.
    Tally added{};
    bool is_added = false;
    bool picks_data = false;
    /// This micro-batch is in the tally.
    bool counted = false;
    bool edited = false;
    bool ending = false;
    /// The host asked for final gradients in an earlier micro-batch, and got none.
    bool declined = false;
    /// Final gradients are of at least one sample.
    bool applies = false;
    /// They became final in other ranks' call, so this rank's host does not know of them.
    bool followed = false;
    bool loss_not_finite = false;
    /// Those that overlap with this plugin's own backward passes. See Note [Visits].
    std::set<std::shared_ptr<Visit>> visits{};
    /// Of the latest backward's loss.
    double weight = 1;
  };

  /// What a step leaves to the call that made it.
  struct Ending {
    bool has_hooks = false;
    /// That waits for the end of a join, since it would end the join too early.
    bool has_failed_save = false;
    /// An optimizer's, which waits for the step's hooks.
    std::exception_ptr failure{};
  };

  void follow(Occasion occasion, const CallSite& site) override;
  void repair_buffers(const double* overflow) override { buffers_.repair(overflow); }
  void before_plain_backward() override;
  double weigh_plain_backward() override;
  void before_plain_gradient() override;
  void after_plain_backward() override;
  void visited() override;

  /// Abandons the step if `action` throws.
  template <typename Action>
  decltype(auto) guarded(const Action& action) {
    try {
      return action();
    } catch (...) {
      abandon();
      buffers_.repair();
      throw;
    }
  }
  bool is_final() const { return current_.phase == Phase::final; }
  bool last_micro_batch() const;
  bool checksum_due() const;
  bool busy() const { return passes_.in_backward() || current_.phase == Phase::updating; }
  void refuse_reentry(const char* call) const;
  void refuse_nested_step() const;
  void require_no_closure_needed() const;
  static void require_loss(const at::Tensor& loss);
  void require_uncontested();
  void postponing(const std::function<void()>& action);
  void refresh();
  void audit();
  Intake::Share take_share(std::optional<std::int64_t> samples);
  void note_visit();
  void count(std::optional<std::int64_t> samples, const Intake::Share& share);
  Report report(Occasion occasion);
  Verdict meet(Occasion occasion, const CallSite& site, std::int64_t samples = 0);
  void obey(const Verdict& verdict);
  void run_round(const CallSite& site, std::int64_t samples,
                 const std::function<void(BackwardListener*)>& backward);
  void average(const std::function<void(BackwardListener*)>& backward);
  bool has_shares() const { return work_.config.options.shares > 0; }
  void add_shares(const CallSite& site, const std::exception_ptr& failure = nullptr);
  void keep_sums_exact();
  void run_backward(const BackwardPass& pass, const Intake::Share& share,
                    BackwardListener* listener);
  double reduce(const StepSummary& sum);
  void share_overflows(const StepSummary& sum);
  void make_final(double factor);
  bool run_finalize(const CallSite& site);
  StepResult end_micro_batch();
  StepResult run_step(const CallSite& site, Ending& ending);
  double average_for_update(const Verdict& verdict);
  void settle_buffers(const StepResult& result);
  void forget_forwards();
  void guard_against_aborts(bool updates);
  StepResult update(double factor, const CallSite& site, Ending& ending);
  void step_unfused(const Updater::Update& update);
  at::Tensor evaluate(const Closure& closure, const CallSite& site);
  std::shared_ptr<const Outcome> search(const Updater::Update& first, const CallSite& site,
                                        Ending& ending);
  void conclude(const CallSite& site);
  std::exception_ptr recover(const Optimizers& interrupted = {});
  void fail(const std::exception_ptr& failure);
  std::string overflow_finding() const;
  void set_skips(std::int64_t skips);
  [[noreturn]] void fail_overflows(const std::string& finding, const StepResult& result,
                                   const CallSite& site);

  Workspace& work_;
  Gradients& gradients_;
  BackwardPasses& passes_;
  Auditor& auditor_;
  Peers& peers_;
  Updater& updater_;
  StepHooks no_hooks_;
  StepHooks& hooks_;
  HostCode host_;
  BufferGuard buffers_;
  Intake intake_;
  OverflowFlag overflows_;
  /// The host's writes as of the last precision scope or step. In a loop without such scopes, any
  /// later one may be a forward's.
  std::uint64_t writes_before_forward_ = 0;

  Current current_;
  Progress progress_;
  /// Steps in this process.
  std::int64_t own_steps_ = 0;
  std::shared_ptr<const Outcome> unread_;
  /// Of a step whose optimizer may evaluate the loss again, and its latest loss.
  const Closure* closure_ = nullptr;
  at::Tensor closure_loss_;
  bool evaluating_ = false;
  bool in_grad_ = false;
  bool has_had_backward_ = false;
  /// A custom backward has asked for gradient_scale().
  mutable std::atomic<bool> host_unscales_ = false;
  /// Of the latest gradients that the host has computed by itself.
  Intake::Share plain_share_;
  /// Shared with the scopes, which may outlive this.
  std::shared_ptr<int> no_sync_depth_ = std::make_shared<int>();
};

}  // namespace lockstep::detail
