#pragma once

#include <lockstep/ddp/detail/random_streams.h>
#include <lockstep/plugin/state_hooks.h>
#include <lockstep/training/detail/step/step.h>

namespace lockstep::detail {

/// Gives a share the same random numbers, buffers and kernels on whichever rank it runs, and after
/// whichever others. Note [Shares] has the sum of their gradients.
class Shares final : public StepHooks {
 public:
  /// Collective. Throws UsageError for a model that mixes the shares.
  Shares(World world, Workspace& work, Step& step, const CallSite& site);
  ~Shares() override;
  Shares(const Shares&) = delete;
  Shares& operator=(const Shares&) = delete;

  /// The share's random numbers last from here to its end, or to rest().
  void begin();
  void rest();
  /// begin(), for a sampler's share. False if its step has been given up, or never began before
  /// the loop that it `opens`.
  bool deal(std::int64_t turn, bool opens);
  /// For a forward, which need not be of a share.
  Scope forward();
  /// The buffers have been set from outside.
  void restart();

  /// The seed, and the circumstances, a change of which a load logs.
  StateHooks state();

  void describe(Occasion occasion, Report& report) override;
  void begin_backward() override;
  void end_share(std::int64_t turn) override;
  void end_step(HostCode& /*host*/, const StepResult& /*result*/) override { restart(); }
  void reset() override;

 private:
  const KeyedStream& stream(bool trains);
  void note_start();
  void put_back(const std::vector<NamedTensor>& buffers) const;
  SharedSettings facts() const;
  /// Changes with each write to a weight, and with each option of an optimizer.
  std::uint64_t common_state() const;
  void set_busy(bool is_busy) const;

  World world_;
  Workspace& work_;
  Step& step_;
  Scope pinned_;
  Scope routed_;
  /// Rank 0's, when the plugin was attached.
  std::uint64_t seed_ = 0;
  /// The share's, and another for forwards without gradients, which may be a validation's.
  std::array<std::optional<KeyedStream>, 2> streams_;
  std::optional<Scope> held_;
  std::pair<std::uint64_t, std::uint64_t> host_progress_;
  std::uint64_t common_state_ = 0;

  /// As the step found them, and as share 0 left them.
  std::vector<NamedTensor> at_start_, after_first_;
  /// The first is from just before a forward, and not merely from the end of the last step.
  bool knows_start_ = false;
  bool is_under_way_ = false;
  bool was_given_up_ = false;
  std::optional<std::int64_t> dealt_turn_;
};

}  // namespace lockstep::detail
