#include <lockstep/amp/amp.h>
#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/text.h>
#include <torch/nn/utils/clip_grad.h>

#include <limits>

namespace lockstep::amp {

using lockstep::detail::require;

namespace {

detail::Workspace attach(detail::Parameters parameters, const Options& options) {
  Options usable = options;
  usable.shard_optimizer = usable.shard_gradients = false;
  usable.shares = 0;
  usable.distributed = {};
  lockstep::detail::refuse_unusable(options, usable, "Amp");
  detail::Config config = detail::configure({options}, parameters);
  config.options.distributed.checksum_every = 0;
  return {std::move(parameters), std::move(config)};
}

}  // namespace

struct Amp::Impl {
  Impl(const Models& models, const Optimizers& optimizers, const Options& options)
      : work(attach({models, optimizers}, options)) {}

  detail::Workspace work;
  detail::Peers alone{work};
  detail::Engine engine{work};
  lockstep::detail::TrainingState stored{work, engine};
  lockstep::detail::Step step{work, alone, engine};
};

Amp::Amp(const ModelRef& model, torch::optim::Optimizer& optimizer, const Options& options)
    : Amp(Models{{"", model}}, Optimizers{optimizer}, options) {}

Amp::Amp(const Models& models, const Optimizers& optimizers, const Options& options)
    : impl_(std::make_unique<Impl>(models, optimizers, options)) {}

Amp::~Amp() = default;
Amp::Amp(Amp&&) noexcept = default;

Amp::Impl& Amp::impl() const {
  require(impl_ != nullptr, "this Amp was detached or moved from; attach a new one");
  impl_->work.cleanups.finish();
  return *impl_;
}

Autocast Amp::precision_scope() {
  Impl& self = impl();
  self.step.begin_forward();
  const detail::Config& config = self.work.config;
  return {self.work.parameters.device().type(), config.autocast,
          config.options.opt_level == OptLevel::O2};
}

at::Tensor Amp::cast_input(const at::Tensor& input) const {
  return impl().engine.cast_input(input);
}

void Amp::backward(const at::Tensor& loss, const BackwardOptions& options) {
  scale_loss(loss, {}, options);
}

void Amp::scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                     const BackwardOptions& options) {
  impl().step.backward({loss, options, run}, {});
}

std::vector<at::Tensor> Amp::grad(const std::vector<at::Tensor>& outputs,
                                  const std::vector<at::Tensor>& inputs,
                                  const GradOptions& options) {
  return impl().step.grad(outputs, inputs, options);
}

bool Amp::finalize_gradients() {
  return impl().step.finalize({});
}

std::vector<at::Tensor> Amp::master_params() {
  return impl().engine.master_params();
}

StepResult Amp::step() {
  return impl().step.step(CallSite());
}

StepResult Amp::step_with(const lockstep::detail::Closure& closure) {
  return impl().step.step(closure, {});
}

void Amp::end_accumulation() {
  impl().step.end_accumulation();
}

StepResult Amp::flush() {
  return impl().step.flush({});
}

std::int64_t Amp::steps() const {
  return impl().step.progress().steps;
}

std::int64_t Amp::updates() {
  impl().step.synchronize();
  return impl().step.progress().updates;
}

std::optional<c10::ScalarType> Amp::half_dtype() const {
  return impl().work.config.options.half_dtype;
}

double Amp::loss_scale() const {
  return impl().engine.scaler.value();
}

at::Tensor Amp::gradient_scale() const {
  return impl().step.gradient_scale();
}

StateDict Amp::state_dict() {
  Impl& self = impl();
  self.step.meet_between_steps("state_dict()", {});
  if (const auto reason = self.step.why_unfinished("state_dict()")) throw UsageError(*reason);
  lockstep::detail::Snapshot snapshot;
  self.stored.save(snapshot, "", self.step.progress());
  StateDict state{.values = snapshot.values};
  for (const auto& item : snapshot.items) state.tensors[item.name] = snapshot.whole(item);
  return state;
}

void Amp::load_state_dict(const StateDict& state) {
  Impl& self = impl();
  self.step.meet_between_steps("load_state_dict()", {});
  StateDict renamed;
  try {
    renamed = self.stored.check(state, self.step.progress().steps, /*may_wait=*/false);
  } catch (const CheckpointError& error) {
    throw CheckpointError(c10::str("the state cannot be loaded: ", error.what()));
  }
  self.step.abandon();
  lockstep::detail::Source in_memory;
  self.step.restore(self.stored.load(renamed, in_memory));
}

Scope Amp::fp32_weights() {
  impl().work.refresh();
  return impl().engine.weights.lend_copies(impl().alone);
}

void Amp::detach() {
  Impl& self = impl();
  self.step.meet_between_steps("detach()", {});
  self.step.abandon();
  self.engine.detach(self.alone);
  impl_.reset();
}

std::vector<at::Tensor> Amp::trained() const {
  std::vector<at::Tensor> tensors;
  for (const auto& entry : impl().work.parameters.parameters()) {
    if (entry.optimizer >= 0) tensors.push_back(entry.tensor);
  }
  return tensors;
}

Amp initialize(const ModelRef& model, torch::optim::Optimizer& optimizer, const Options& options) {
  return {model, optimizer, options};
}

double clip_grad_norm_(Amp& amp, double max_norm, GradNorm norm) {
  require(max_norm > 0, "max_norm is ", max_norm, "; it must be positive");
  if (!amp.finalize_gradients()) return 0;
  return torch::nn::utils::clip_grad_norm_(
      amp.trained(), max_norm, norm == GradNorm::l2 ? 2 : std::numeric_limits<double>::infinity());
}

void clip_grad_value_(Amp& amp, double max_value) {
  require(max_value > 0, "max_value is ", max_value, "; it must be positive");
  if (amp.finalize_gradients()) torch::nn::utils::clip_grad_value_(amp.trained(), max_value);
}

}  // namespace lockstep::amp
