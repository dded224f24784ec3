#pragma once

#include <lockstep/amp/amp.h>
#include <lockstep/amp/detail/config.h>
#include <lockstep/kernels/detail/tensors.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::amp::detail {

/// What the engine needs from other ranks. The default is one process.
struct Shards {
  /// How masters and moments are divided.
  int rank = 0;
  int count = 1;
  /// Collective. `pieces[r]` is memory whose values rank r holds; fills in the others'.
  std::function<void(const std::vector<lockstep::detail::ByteRuns>&)> exchange{};
  /// Collective. Makes the results of an unfused optimizer the same on all ranks.
  std::function<void(const std::vector<at::Tensor>&)> align{};
};

/// Everything from the stored gradients to the new weights. Amp and Plugin are both built on it.
/// With shards, the calls that read whole tensors, and step(), are collective.
class Engine {
 public:
  /// Casts the models, lays out the store, and adopts the optimizers' state.
  Engine(const Config& config, ParameterSet& parameters, GradientStore& store, Shards shards);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Takes in what the host wrote to masters or parameters.
  void before_forward();
  at::Tensor cast_input(const at::Tensor& input) const;
  lockstep::detail::BackwardPass pass(const at::Tensor& loss, const BackwardOptions& options,
                                      std::function<void(const at::Tensor&)> run);
  std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                               const std::vector<at::Tensor>& inputs,
                               const GradOptions& options) const;

  /// Makes the stored gradients times `factor` final.
  void finalize(double factor);
  std::vector<at::Tensor> master_params();
  at::Tensor grad_norms();

  /// Updates with the stored gradients times `factor`, or not at all if that is 0. The previous
  /// step is settled. The caller clears the store.
  StepResult step(double factor, std::int64_t number);
  StepResult accumulating(std::int64_t number) const;
  /// Waits for the last step's result and books it. Returns it the first time only.
  std::optional<StepResult> settle();
  /// While that result has not been booked, its overflow flag on the device; else null.
  const double* unsettled_overflow() const;
  /// Whether one more overflow would reach max_consecutive_skips.
  bool at_skip_limit() const;
  /// Throws TrainingError. `findings` are the ranks' GradientStore::first_non_finite().
  [[noreturn]] void fail_overflows(const std::vector<std::string>& findings);

  std::int64_t updates() const;
  double loss_scale() const;

  /// Parameters and buffers by name, on the CPU. Empty unless `keep`.
  StateDict weights(bool keep);
  /// These two take the names that weights() gives.
  void check_weights(const StateDict& weights) const;
  void load_weights(const StateDict& weights);

  /// Weights under "model/", and everything else under other prefixes.
  StateDict state(bool keep);
  void check_state(const StateDict& state);
  void load_state(const StateDict& state);

  /// Gives the optimizers plain state, and the parameters their fp32 values.
  void detach();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// The "steps" that the engine's owner stored. Throws CheckpointError.
std::int64_t stored_steps(const StateDict& state);

}  // namespace lockstep::amp::detail
