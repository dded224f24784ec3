#pragma once

#include <lockstep/core/scope.h>
#include <lockstep/training/detail/step/outcome.h>
#include <lockstep/training/detail/step/peers.h>

#include <memory>

namespace lockstep::detail {

/// From averaged gradients to new weights. Only a call that is given Peers communicates.
class Updater {
 public:
  struct Update {
    std::shared_ptr<const Outcome> outcome;
    /// Parameters of which this rank has updated only its shard's part, and the memory in which
    /// each is to get the others' parts.
    Indices sharded{};
    std::vector<at::Tensor> wholes{};
    /// The optimizers that are yet to take their own step, and what they will write to.
    Optimizers unfused{};
    Indices results{};
  };

  virtual ~Updater() = default;

  /// Rebuilds what it has for these parameters, and for new ones.
  virtual void follow_replaced(const std::set<std::size_t>& /*indices*/) {}
  /// Takes in their other data. Throws UsageError, with that change undone, if it cannot.
  virtual void follow_moved(const std::map<std::size_t, bool>& /*moved*/) {}
  virtual void before_forward() {}
  virtual void after_backward() {}

  /// The loss times its scale.
  virtual at::Tensor scale(const at::Tensor& loss) const { return loss; }
  /// Until the scope ends, this thread's operators get fp32 in place of half arguments.
  virtual Scope in_fp32() const { return Scope(nullptr); }
  /// A kernels::Status on the device, if there is one.
  virtual at::Tensor status() const { return {}; }
  /// Its overflow flag, which is that of the last attempt.
  virtual const double* overflow_flag() const { return nullptr; }
  /// Shows the stored gradients times `factor`, without any scale.
  virtual void finalize(double factor) = 0;
  /// Final gradients were given up.
  virtual void discard() {}
  /// Does whatever may refuse an update, so that all ranks can hear of it first.
  virtual void prepare() {}
  /// The next update changes nothing if this int32 on the device is not 0. Returns whether it can
  /// do that. See Note [Aborted steps].
  virtual bool abort_on(const at::Tensor& /*flag*/) { return false; }
  /// The next finalize() or update() has overflowed unless this fp32 scalar on the device is 0.
  virtual void overflow_on(const at::Tensor& /*flag*/) {}
  /// Attempts step `number` with the stored gradients times `factor`.
  virtual Update update(Peers& peers, double factor, bool is_final, std::int64_t number) = 0;
  /// Until the scope ends, the unfused optimizers see what they are to step: precise weights, and
  /// that attempt's true gradients. Once for each attempt.
  virtual Scope hand_over() { return Scope(nullptr); }
  /// Takes in how that attempt ended.
  virtual void take_result(bool /*overflowed*/) {}
};

/// Leaves the update to the optimizers themselves.
class PlainUpdater final : public Updater {
 public:
  explicit PlainUpdater(Workspace& work) : work_(work) {}

  void finalize(double factor) override;
  Update update(Peers& peers, double factor, bool is_final, std::int64_t number) override;

 private:
  Workspace& work_;
};

}  // namespace lockstep::detail
