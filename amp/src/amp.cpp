#include <lockstep/amp/amp.h>
#include <lockstep/amp/detail/engine.h>
#include <lockstep/kernels/detail/text.h>
#include <torch/nn/utils/clip_grad.h>

#include <limits>

namespace lockstep::amp {

using lockstep::detail::require;

struct Amp::Impl {
  Impl(const Models& models, const Optimizers& optimizers, const Options& options)
      : parameters(models, optimizers),
        config(options, parameters, false),
        store(parameters, config.store_options(1)),
        engine(config, parameters, store, {}) {}

  /// Runs `action`, and discards the step's gradients if it throws.
  template <typename Action>
  auto guarded(Action action) {
    try {
      store.refresh();
      store.audit();
      require(store.problem().empty(), store.problem());
      return action();
    } catch (...) {
      store.clear();
      throw;
    }
  }

  double settle() {
    return guarded([&] {
      if (store.is_final()) return factor != 0 ? 1.0 : 0.0;
      return factor = store.settle(store.tally(), store.edited());
    });
  }

  detail::ParameterSet parameters;
  detail::Config config;
  detail::GradientStore store;
  detail::Engine engine;
  std::int64_t steps = 0;
  double factor = 0;
};

Amp::Amp(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const Options& options)
    : Amp(Models{{"", model}}, Optimizers{optimizer}, options) {}

Amp::Amp(const Models& models, const Optimizers& optimizers, const Options& options)
    : impl_(std::make_unique<Impl>(models, optimizers, options)) {}

Amp::~Amp() = default;
Amp::Amp(Amp&&) noexcept = default;

Amp::Impl& Amp::impl() const {
  require(impl_ != nullptr, "this Amp was detached or moved from; attach a new one");
  return *impl_;
}

Autocast Amp::precision_scope() {
  impl().engine.before_forward();
  return {impl().parameters.device().type(), impl().config.autocast};
}

at::Tensor Amp::cast_input(const at::Tensor& input) const {
  return impl().engine.cast_input(input);
}

void Amp::backward(const at::Tensor& loss, const BackwardOptions& options) {
  scale_loss(loss, {}, options);
}

void Amp::scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                     const BackwardOptions& options) {
  Impl& self = impl();
  self.guarded([&] {
    if (self.store.tally().units == 0 && options.samples > 0) {
      self.store.set_reference(static_cast<double>(options.samples.value_or(1)));
    }
    self.store.backward(self.engine.pass(loss, options, run), nullptr);
  });
}

std::vector<at::Tensor> Amp::grad(const std::vector<at::Tensor>& outputs,
                                  const std::vector<at::Tensor>& inputs,
                                  const GradOptions& options) {
  return impl().engine.grad(outputs, inputs, options);
}

bool Amp::finalize_gradients() {
  Impl& self = impl();
  if (self.store.needs_finalizing()) self.engine.finalize(self.settle());
  return self.store.is_final();
}

std::vector<at::Tensor> Amp::master_params() {
  return impl().engine.master_params();
}

StepResult Amp::step() {
  Impl& self = impl();
  if (!self.store.last_micro_batch()) {
    self.store.next_micro_batch();
    return self.engine.accumulating(self.steps + 1);
  }
  self.engine.settle();
  const double factor = self.settle();
  const Scope end([&] {
    self.store.clear();
    self.store.set_thorough(self.steps < lockstep::detail::kThoroughSteps);
  });
  const bool last_chance = self.engine.at_skip_limit();
  StepResult result = self.engine.step(factor, ++self.steps);
  if (last_chance || !self.config.deferred) self.engine.settle();
  if (last_chance && result.overflowed())
    self.engine.fail_overflows({self.store.first_non_finite()});
  return result;
}

void Amp::end_accumulation() {
  impl().store.end_accumulation();
}

StepResult Amp::flush() {
  impl().store.check_flush();
  end_accumulation();
  return step();
}

std::int64_t Amp::steps() const {
  return impl().steps;
}

std::int64_t Amp::updates() {
  impl().engine.settle();
  return impl().engine.updates();
}

std::optional<c10::ScalarType> Amp::half_dtype() const {
  return impl().config.half;
}

double Amp::loss_scale() const {
  return impl().engine.loss_scale();
}

StateDict Amp::state_dict() {
  Impl& self = impl();
  require(!self.store.accumulating(),
          "state_dict() was called between the micro-batches of a step, whose gradients it cannot "
          "hold; call it after a step, or call flush() first");
  self.engine.settle();
  StateDict state = self.engine.state(true);
  state.tensors["steps"] = at::tensor(self.steps, c10::kLong);
  return state;
}

void Amp::load_state_dict(const StateDict& state) {
  Impl& self = impl();
  self.engine.settle();
  std::int64_t steps = 0;
  try {
    self.engine.check_state(state);
    steps = detail::stored_steps(state);
  } catch (const CheckpointError& error) {
    throw CheckpointError(c10::str("the state cannot be loaded: ", error.what()));
  }
  self.engine.load_state(state);
  self.steps = steps;
}

void Amp::detach() {
  impl().engine.settle();
  impl().engine.detach();
  impl_.reset();
}

Amp initialize(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
               const Options& options) {
  return {model, optimizer, options};
}

double clip_grad_norm_(Amp& amp, double max_norm, GradNorm norm) {
  require(max_norm > 0, "max_norm is ", max_norm, "; it must be positive");
  if (!amp.finalize_gradients()) return 0;
  return torch::nn::utils::clip_grad_norm_(
      amp.master_params(), max_norm,
      norm == GradNorm::l2 ? 2 : std::numeric_limits<double>::infinity());
}

void clip_grad_value_(Amp& amp, double max_value) {
  require(max_value > 0, "max_value is ", max_value, "; it must be positive");
  if (amp.finalize_gradients()) torch::nn::utils::clip_grad_value_(amp.master_params(), max_value);
}

}  // namespace lockstep::amp
