#pragma once

#include <lockstep/amp/detail/fused_state.h>
#include <lockstep/amp/detail/loss_scaler.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/step/step.h>

namespace lockstep::amp::detail {

/// The Updater of mixed precision. It runs the two passes over its scaler, weights and moments.
class Engine final : public lockstep::detail::Updater {
  Workspace& work_;
  const Config& config_;
  Parameters& parameters_;
  const Layout& layout_;
  lockstep::detail::Gradients& gradients_;
  kernels::Passes passes_;

 public:
  /// Casts the models, and adopts the optimizers' state.
  explicit Engine(Workspace& work);

  void follow_replaced(const std::set<std::size_t>& indices) override;
  void follow_moved(const std::map<std::size_t, bool>& moved) override {
    weights.follow_moved(moved);
  }
  void before_forward() override { weights.prepare(); }
  void after_backward() override { weights.forget_uses(); }
  at::Tensor scale(const at::Tensor& loss) const override { return scaler.scale(loss); }
  Scope in_fp32() const override;
  at::Tensor status() const override { return passes_.status(); }
  const double* overflow_flag() const override;
  void finalize(double factor) override;
  void discard() override;
  void prepare() override;
  bool abort_on(const at::Tensor& flag) override;
  void overflow_on(const at::Tensor& flag) override { overflowed_ = flag; }
  Update update(Peers& peers, double factor, bool is_final, std::int64_t number) override;
  Scope hand_over() override;
  void take_result(bool overflowed) override { moments.take_result(overflowed); }

  /// These mean what Plugin's do.
  at::Tensor cast_input(const at::Tensor& input) const;
  std::vector<at::Tensor> master_params();
  at::Tensor grad_norms();
  void detach(Peers& peers);

  LossScaler scaler;
  Weights weights;
  FusedState moments;

 private:
  kernels::Decision step_decision(double factor, bool is_final) const;
  void measure(const std::vector<kernels::Segment>& table, const kernels::Decision& decision,
               const kernels::AddUp& add_up = {});
  bool has_gradient(std::size_t index) const;
  const std::vector<kernels::Segment>& gradient_table(bool only_unfused = false);
  bool is_unfused(std::size_t index) const;
  Indices unfused() const;
  void list_shards(Update& update);

  /// Kept for its memory.
  std::vector<kernels::Segment> table_;
  at::Tensor aborted_;
  at::Tensor overflowed_;
};

}  // namespace lockstep::amp::detail
