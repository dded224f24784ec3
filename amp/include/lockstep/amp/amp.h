#pragma once

#include <lockstep/amp/autocast.h>
#include <lockstep/core/error.h>
#include <lockstep/core/models.h>
#include <lockstep/core/scope.h>
#include <lockstep/core/state_dict.h>
#include <lockstep/training/options.h>
#include <lockstep/training/step_result.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep {

namespace amp {

/// Mixed precision for one process. The models and optimizers outlive every call.
/// The members mean, throw and wait as Plugin's of the same name do, and never communicate.
class Amp {
 public:
  /// Casts the models as `options` say, and adopts the optimizers' state. Throws UsageError.
  Amp(const ModelRef& model, torch::optim::Optimizer& optimizer, const Options& options);
  /// The same for models and optimizers that share a loss.
  Amp(const Models& models, const Optimizers& optimizers, const Options& options);
  /// Gives the parameters their fp32 values back.
  ~Amp();
  Amp(Amp&&) noexcept;
  Amp& operator=(Amp&&) = delete;

  /// Sets the opt level's autocast until destroyed.
  Autocast precision_scope();
  /// Calls `function` in a precision scope.
  template <typename Function>
  decltype(auto) forward(Function&& function) {
    const auto scope = precision_scope();
    return std::forward<Function>(function)();
  }
  /// An input in the type that the model takes: half at O3, else unchanged.
  at::Tensor cast_input(const at::Tensor& input) const;

  /// Scales `loss` and runs backward.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});
  /// Passes the scaled loss to `run`, which runs backward itself.
  void scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                  const BackwardOptions& options = {});
  /// torch::autograd::grad of the sum of `outputs`, computed under the loss scale and unscaled.
  std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                               const std::vector<at::Tensor>& inputs,
                               const GradOptions& options = {});

  /// Idempotent. After it the gradients are unscaled, at least fp32, and free to edit.
  bool finalize_gradients();
  /// For each parameter of the optimizers, its fp32 master or else itself, with its gradient.
  /// Throws UsageError when the masters are compact.
  std::vector<at::Tensor> master_params();

  /// Unscales, clips, updates and clears. The fused optimizers do not wait for the device.
  StepResult step();
  /// The same for an optimizer that evaluates the loss by itself.
  template <std::invocable Closure>
  StepResult step(Closure&& closure) {
    return step_with(std::ref(closure));
  }
  /// Makes the current micro-batch its step's last, as at the end of the data: finalize_gradients()
  /// and step() then act.
  void end_accumulation();
  /// end_accumulation(), then step().
  StepResult flush();

  /// Steps taken, skipped ones included.
  std::int64_t steps() const;
  /// Updates applied. Waits for the last step's result.
  std::int64_t updates();
  /// The half type in use; none at O0.
  std::optional<c10::ScalarType> half_dtype() const;
  /// The scale that the next backward uses. Waits for the device.
  double loss_scale() const;
  /// How many times too large the gradients are that the calling code sees, on the device.
  at::Tensor gradient_scale() const;

  /// A CPU copy of weights (as fp32), buffers, optimizer state and options, and the scaler.
  /// Waits for the device. Throws UsageError while a step has gradients that it has not applied.
  StateDict state_dict();
  /// Throws CheckpointError, before changing anything, if `state` does not fit.
  void load_state_dict(const StateDict& state);

  /// The models hold fp32 weights until the scope ends, for torch::save and torch::load.
  Scope fp32_weights();

  /// Leaves the models and optimizers as plain LibTorch objects. Later calls throw UsageError.
  void detach();

 private:
  StepResult step_with(const std::function<at::Tensor()>& closure);
  /// The optimizers' parameters, which show the same final gradients as any masters.
  std::vector<at::Tensor> trained() const;
  friend double clip_grad_norm_(Amp& amp, double max_norm, GradNorm norm);
  friend void clip_grad_value_(Amp& amp, double max_value);

  struct Impl;
  Impl& impl() const;
  std::unique_ptr<Impl> impl_;
};

/// Apex's name for constructing an Amp. It is attached for as long as the result lives.
[[nodiscard]] Amp initialize(const ModelRef& model, torch::optim::Optimizer& optimizer,
                             const Options& options);

/// Finalizes the gradients and clips them. Returns their norm before clipping, and waits for the
/// device. Options::max_grad_norm does the same within the step, at no cost.
double clip_grad_norm_(Amp& amp, double max_norm, GradNorm norm = GradNorm::l2);
/// Finalizes the gradients and clamps each element. Both throw UsageError unless the limit is
/// positive, and do nothing in a micro-batch other than a step's last.
void clip_grad_value_(Amp& amp, double max_value);

}  // namespace amp
}  // namespace lockstep
