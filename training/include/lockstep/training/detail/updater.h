#pragma once

#include <lockstep/training/detail/outcome.h>
#include <lockstep/training/detail/workspace.h>

#include <memory>

namespace lockstep::detail {

/// From averaged gradients to new weights. It never communicates.
class Updater {
 public:
  struct Update {
    std::shared_ptr<const Outcome> outcome;
    /// Parameters of which this rank has updated only its shard's part.
    Indices sharded{};
    /// The optimizers that are yet to take their own step, and what they will write to.
    Optimizers unfused{};
    std::vector<at::Tensor> results{};
  };

  virtual ~Updater() = default;

  /// The loss times its scale.
  virtual at::Tensor scale(const at::Tensor& loss) const { return loss; }
  /// A kernels::Status on the device, if there is one.
  virtual at::Tensor status() const { return {}; }
  /// Shows the stored gradients times `factor`, without any scale.
  virtual void finalize(double factor) = 0;
  /// Final gradients were given up.
  virtual void discard() {}
  /// Does whatever may refuse an update, so that all ranks can hear of it first.
  virtual void prepare() {}
  /// Attempts step `number` with the stored gradients times `factor`.
  virtual Update update(double factor, bool is_final, std::int64_t number) = 0;
  /// The rest of it, which is the host's code.
  virtual void step_unfused(const Update& update) = 0;
  /// Takes in how that attempt ended.
  virtual void book(bool /*overflowed*/) {}
  /// Copies of the weights that every rank holds whole.
  virtual std::vector<at::Tensor> masters() const { return {}; }
};

/// Leaves the update to the optimizers themselves.
class PlainUpdater final : public Updater {
 public:
  explicit PlainUpdater(Workspace& work) : work_(work) {}

  void finalize(double factor) override;
  Update update(double factor, bool is_final, std::int64_t number) override;
  void step_unfused(const Update& update) override;

 private:
  Workspace& work_;
};

}  // namespace lockstep::detail
