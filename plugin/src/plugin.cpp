// The host's handle, which passes each call to its owner. Hooks and checkpoints have their own
// files.

#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/ddp/detail/random_streams.h>

#include "plugin_impl.h"

namespace lockstep {
namespace {

detail::Workspace attach(const World& world, detail::Parameters parameters,
                         const PluginOptions& options) {
  detail::Config config = amp::detail::configure(detail::config_for(world, options), parameters);
  return {std::move(parameters), std::move(config)};
}

}  // namespace

Plugin::Impl::Impl(const World& of_world, const Models& models, const Optimizers& optimizers,
                   const PluginOptions& options, const CallSite& site)
    : world(of_world),
      work(attach(world, {models, optimizers}, options)),
      replicas(detail::Replicas::attach(world, work, site)) {
  hooks.observers = {this, &rates, &saver, &rescuer};
  if (options.shares == 0) return;
  // Before the rescuer, which notes the generators.
  hooks.observers.insert(hooks.observers.begin(), &shares.emplace(world, work, step, site));
  run.shares = shares->state();
}

Plugin::Plugin(const World& world, const ModelRef& model, torch::optim::Optimizer& optimizer,
               const PluginOptions& options, const CallSite& site)
    : Plugin(world, Models{{"", model}}, Optimizers{optimizer}, options, site) {}

Plugin::Plugin(const World& world, const Models& models, const Optimizers& optimizers,
               const PluginOptions& options, const CallSite& site)
    : world_(world),
      optimizers_(optimizers),
      impl_(std::make_unique<Impl>(world, models, optimizers, options, site)) {}

Plugin::~Plugin() = default;

Plugin::Impl& Plugin::impl() const {
  detail::require(impl_ != nullptr, "this plugin was detached; attach a new one");
  finish_cleanups();
  return *impl_;
}

void Plugin::finish_cleanups() const {
  if (impl_) impl_->work.cleanups.finish();
}

Plugin::PrecisionScope::PrecisionScope(Plugin& plugin) {
  Impl& self = plugin.impl();
  detail::check_world(self.world);
  // A hook may write to the weights, as it could on the CPU.
  if (self.hooks.has_prompt_hook()) self.read_result();
  self.hooks.before_forward.run();
  self.follow_groups(false);
  // What is written inside swap_in() does not last.
  const bool watched = !self.swaps.active();
  watched ? self.step.begin_forward() : self.step.take_changes(detail::Look::replacements);
  if (watched) self.rescuer.begin_forward();
  const auto end = [&self, watched, exceptions = std::uncaught_exceptions()] {
    if (watched) self.step.end_forward();
    if (std::uncaught_exceptions() == exceptions) self.hooks.after_forward.run();
  };
  end_.emplace(self.work.cleanups.once_at_end(end));
  stream_.emplace(self.shares ? self.shares->forward() : detail::own_stream());
  autocast_.emplace(self.parameters.device().type(), self.config.autocast,
                    self.config.options.opt_level == OptLevel::O2);
}

amp::Autocast Plugin::autocast() const {
  // Not through impl(), which may change the plugin.
  detail::require(impl_ != nullptr, "this plugin was detached; attach a new one");
  return {world_.device().type(), impl_->config.autocast,
          impl_->config.options.opt_level == OptLevel::O2};
}

at::Tensor Plugin::cast_input(const at::Tensor& input) const {
  return impl().engine.cast_input(input);
}

void Plugin::initialize(const std::function<void()>& work, const CallSite& site) {
  const Scope between_steps = impl().meet_between_steps("initialize()", site);
  impl().rescuer.forget();
  {
    const Scope whole = detail::together(
        world(), [&] { return impl().engine.weights.initializing(*impl().replicas); });
    impl().replicas->initialize([&] { forward(work); }, site);
  }
  impl().step.end_initialization();
  if (impl().shares) impl().shares->restart();
}

void Plugin::backward(const at::Tensor& loss, const BackwardOptions& options,
                      const CallSite& site) {
  scale_loss(loss, {}, options, site);
}

void Plugin::scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                        const BackwardOptions& options, const CallSite& site) {
  impl().follow_groups(true);
  impl().step.backward({loss, options, run}, site);
}

std::vector<at::Tensor> Plugin::grad(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& inputs,
                                     const GradOptions& options) {
  return impl().step.grad(outputs, inputs, options);
}

std::optional<std::int64_t> Plugin::share() {
  Impl& self = impl();
  if (self.shares) {
    self.rescuer.begin_forward();
    self.shares->begin();
    self.step.note_own_choice();
  }
  const std::int64_t number = self.step.share();
  return shares() == 0 || number < shares() ? std::optional(number) : std::nullopt;
}

std::int64_t Plugin::shares() const {
  return impl().config.options.shares;
}

Scope Plugin::no_sync() {
  return impl().step.no_sync();
}

bool Plugin::finalize_gradients(const CallSite& site) {
  return impl().step.finalize(site);
}

std::vector<at::Tensor> Plugin::master_params() {
  Impl& self = impl();
  const Scope trained = self.swaps.suspend();
  if (self.hooks.has_prompt_hook()) self.read_result();
  return self.engine.master_params();
}

void Plugin::unshard_masters(const CallSite& site) {
  Impl& self = impl();
  if (!self.shards_masters()) return;
  const Scope between_steps = self.meet_between_steps("unshard_masters()", site);
  detail::together(self.world, [&] { self.engine.weights.unshard(*self.replicas); });
}

StepResult Plugin::step(const CallSite& site) {
  return impl().step.step(site);
}

StepResult Plugin::step_with(const detail::Closure& closure, const CallSite& site) {
  return impl().step.step(closure, site);
}

void Plugin::end_accumulation() {
  impl().step.end_accumulation();
}

StepResult Plugin::flush(const CallSite& site) {
  return impl().step.flush(site);
}

void Plugin::synchronize() {
  impl().hooks.share_options();
  impl().step.synchronize();
}

torch::optim::Optimizer& Plugin::as_optimizer() {
  Impl& self = impl();
  if (!stand_in_) {
    const auto rest = [this] {
      if (!impl_) return;
      impl_->hooks.share_options();
      impl_->read_result();
    };
    const auto take_step = [this](const detail::Closure& closure) {
      at::Tensor loss;
      closure ? impl().step.step(closure, {}, &loss) : step();
      return loss;
    };
    auto stand_in = std::make_unique<detail::StandIn>(optimizers(), take_step, rest);
    self.hooks.stand_in = stand_in.get();
    stand_in_ = std::move(stand_in);
  }
  return *stand_in_;
}

void Plugin::join(const CallSite& site) {
  Impl& self = impl();
  const Scope trained = self.swaps.suspend();
  self.world.join(site);
  self.step.meet_between_steps("the end of join()", site);
  self.saver.wait(site);
  self.replicas->compare("the end of join()", self.steps(), site);
}

bool Plugin::stop_requested() const {
  return !impl().step.accumulating() && world().stop_requested();
}

std::int64_t Plugin::steps() const {
  return impl().steps();
}

std::int64_t Plugin::updates() {
  impl().read_result();
  return impl().step.progress().updates;
}

double Plugin::loss_scale() const {
  return impl().engine.scaler.value();
}

at::Tensor Plugin::gradient_scale() const {
  return impl().step.gradient_scale();
}

std::optional<c10::ScalarType> Plugin::half_dtype() const {
  return impl().config.options.half_dtype;
}

const World& Plugin::world() const {
  return world_;
}

const Optimizers& Plugin::optimizers() const {
  return optimizers_;
}

std::vector<std::pair<std::string, at::Tensor>> Plugin::named_parameters() const {
  std::vector<std::pair<std::string, at::Tensor>> named;
  // A hook sees the parameters of its step.
  if (!impl().step.host_code().running() && !impl().engine.weights.is_lent())
    impl().step.take_changes(detail::Look::replacements);
  const detail::Parameters& parameters = impl().parameters;
  for (const std::size_t i : parameters.present())
    named.emplace_back(parameters[i].name, parameters[i].tensor);
  return named;
}

std::vector<std::pair<std::string, at::Tensor>> Plugin::named_buffers() const {
  std::vector<std::pair<std::string, at::Tensor>> named;
  for (const auto& buffer : impl().parameters.buffers())
    named.emplace_back(buffer.name, buffer.tensor);
  return named;
}

at::Tensor Plugin::grad_norms() {
  impl().step.require_whole_gradients("grad_norms()");
  detail::require(impl().step.has_final_gradients(),
                  "the gradients are not final; call finalize_gradients() first, or use an "
                  "on_gradients hook");
  return impl().engine.grad_norms();
}

Scope Plugin::swap_in(const StateDict& values) {
  Impl& self = impl();
  self.read_result();
  self.step.take_changes(detail::Look::replacements);
  return self.swaps.swap_in(values);
}

Scope Plugin::fp32_weights(const CallSite& site) {
  const auto lend = [&] {
    impl().before_reading(site);
    impl().work.refresh();
    impl().follow_groups(false);
    return impl().engine.weights.lend_copies(*impl().replicas);
  };
  return detail::together(world(), lend, impl().shards_masters());
}

void Plugin::detach(const CallSite& site) {
  Impl& self = impl();
  detail::require(!self.step.host_code().running() && !self.hooks.before_forward.running() &&
                      !self.hooks.after_forward.running(),
                  "detach() was called from a hook; call it between steps");
  const Scope between_steps = self.meet_between_steps("detach()", site);
  detail::together(self.world, [&] {
    self.saver.wait(site);
    self.rescuer.forget();
    self.follow_groups(false);
    self.replicas->compare("detach()", self.steps(), site);
    self.step.abandon();
    self.engine.detach(*self.replicas);
  });
  impl_.reset();
}

}  // namespace lockstep
