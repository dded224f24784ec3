// The training calls. Hooks are added in plugin_hooks.cpp, and files handled in checkpoints.cpp.

#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/kernels/detail/text.h>

#include "plugin_impl.h"

namespace lockstep {
namespace {

amp::Options amp_options(const World& world, const PluginOptions& options) {
  return {.opt_level = options.opt_level,
          .half_dtype = options.half_dtype,
          .keep_norms_fp32 = options.keep_norms_fp32,
          .keep_fp32 = options.keep_fp32,
          .master_weights = options.master_weights,
          .loss_scale = options.loss_scale,
          .fp32_gradients = options.fp32_gradients,
          .max_grad_norm = options.max_grad_norm,
          .norm_type = options.norm_type,
          .max_grad_value = options.max_grad_value,
          .accumulation_steps = options.accumulation_steps,
          .max_consecutive_skips = options.max_consecutive_skips,
          .log = [world](const std::string& line) { detail::log(world, line); }};
}

std::vector<std::string> settings_of(const amp::detail::Config& config, bool sharded) {
  auto lines = config.describe();
  lines.push_back(c10::str("shard_optimizer = ", sharded));
  return lines;
}

detail::StoreOptions store_options(const amp::detail::Config& config, const World& world,
                                   const PluginOptions& options) {
  auto result = config.store_options(world.size());
  result.bucket_bytes = options.distributed.bucket_bytes;
  return result;
}

amp::detail::Shards shards_of(const World& world, bool sharded, detail::Replica& replica) {
  return {.rank = sharded ? world.rank() : 0,
          .count = sharded ? world.size() : 1,
          .exchange = [world](const auto& pieces) { detail::exchange_pieces(world, pieces); },
          .align = [&replica](const auto& results) { replica.align(results); }};
}

}  // namespace

Plugin::Impl::Impl(const World& of_world, const Models& models, const Optimizers& optimizers,
                   const PluginOptions& options, const CallSite& site)
    : world(of_world),
      sharded(options.shard_optimizer),
      parameters(models, optimizers),
      config(amp_options(world, options), parameters, sharded),
      store(parameters, store_options(config, world, options)),
      replica(world, parameters, store,
              {.options = options.distributed,
               .settings = settings_of(config, sharded),
               .finalize = [this](const CallSite& at) { finalize(at); },
               .step = [this](const CallSite& at) { step(at); }},
              site),
      engine(config, parameters, store, shards_of(world, sharded, replica)) {}

void Plugin::Impl::share_options() {
  if (stand_in != nullptr) stand_in->synchronize();
}

void Plugin::Impl::synchronize() {
  share_options();
  if (const auto result = engine.settle()) {
    (result->overflowed() ? on_overflow : on_update).run(*result);
    share_options();
  }
}

bool Plugin::Impl::has_prompt_hook() const {
  bool found = false;
  for (const auto* list : {&on_update, &on_overflow}) {
    list->for_each([&](const ResultHook& hook) { found = found || hook.timing == Timing::prompt; });
  }
  return found;
}

void Plugin::Impl::finalize(const CallSite& site) {
  share_options();
  engine.finalize(replica.finalize(site));
  on_gradients.run();
}

StepResult Plugin::Impl::step(const CallSite& site) {
  synchronize();
  if (!before_step.empty()) {
    before_step.run();
    share_options();
  }
  double factor = replica.begin_step(site);
  const bool last_chance = engine.at_skip_limit();
  const std::string finding = store.first_non_finite();
  StepResult result = [&] {
    const Scope end([this] { replica.end_step(); });
    if (factor != 0 && !store.is_final() && !on_gradients.empty()) {
      engine.finalize(factor);
      on_gradients.run();
      store.audit();
      detail::require(store.problem().empty(), store.problem());
      // A hook that discards every gradient calls the step off.
      factor = store.is_final() ? 1 : 0;
      if (factor != 0) replica.align_gradients();
    }
    return engine.step(factor, replica.steps() + 1);
  }();
  result_is_late = config.deferred && !last_chance;
  if (!result_is_late) synchronize();
  share_options();
  on_step.run(result);
  if (last_chance && result.overflowed()) {
    engine.fail_overflows(world.all_gather(finding, {"", site.file, site.line}));
  }
  return result;
}

Plugin::Plugin(const World& world, torch::nn::Module& model, torch::optim::Optimizer& optimizer,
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
  return *impl_;
}

Plugin::PrecisionScope::PrecisionScope(Plugin& plugin) : plugin_(plugin) {
  Impl& self = plugin.impl();
  detail::check_world(self.world);
  // A hook may write to the weights, as it could on the CPU.
  if (self.has_prompt_hook()) self.synchronize();
  self.before_forward.run();
  self.engine.before_forward();
  autocast_.emplace(self.parameters.device().type(), self.config.autocast);
}

Plugin::PrecisionScope::~PrecisionScope() noexcept(false) {
  autocast_.reset();
  if (plugin_.impl_ && std::uncaught_exceptions() == exceptions_)
    plugin_.impl_->after_forward.run();
}

at::Tensor Plugin::cast_input(const at::Tensor& input) const {
  return impl().engine.cast_input(input);
}

void Plugin::initialize(const std::function<void()>& work, const CallSite& site) {
  impl().replica.initialize([&] { forward(work); }, site);
}

void Plugin::backward(const at::Tensor& loss, const BackwardOptions& options,
                      const CallSite& site) {
  scale_loss(loss, {}, options, site);
}

void Plugin::scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                        const BackwardOptions& options, const CallSite& site) {
  impl().share_options();
  impl().replica.backward(impl().engine.pass(loss, options, run), site);
}

std::vector<at::Tensor> Plugin::grad(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& inputs,
                                     const GradOptions& options) {
  return impl().engine.grad(outputs, inputs, options);
}

Scope Plugin::no_sync() {
  return impl().store.no_sync();
}

bool Plugin::finalize_gradients(const CallSite& site) {
  if (impl().store.needs_finalizing()) impl().finalize(site);
  return impl().store.is_final();
}

std::vector<at::Tensor> Plugin::master_params() {
  return impl().engine.master_params();
}

StepResult Plugin::step(const CallSite& site) {
  Impl& self = impl();
  if (self.store.last_micro_batch()) return self.step(site);
  detail::check_world(self.world);
  self.store.next_micro_batch();
  return self.engine.accumulating(steps() + 1);
}

void Plugin::end_accumulation() {
  impl().store.end_accumulation();
}

StepResult Plugin::flush(const CallSite& site) {
  impl().store.check_flush();
  end_accumulation();
  return step(site);
}

void Plugin::synchronize() {
  impl().synchronize();
}

torch::optim::Optimizer& Plugin::as_optimizer() {
  Impl& self = impl();
  if (!stand_in_) {
    auto stand_in = std::make_unique<detail::StandIn>(optimizers(), [this] { step(); });
    self.stand_in = stand_in.get();
    stand_in_ = std::move(stand_in);
  }
  return *stand_in_;
}

void Plugin::join(const CallSite& site) {
  impl().replica.join(site);
}

bool Plugin::stop_requested() const {
  return !impl().store.accumulating() && world().stop_requested();
}

std::int64_t Plugin::steps() const {
  return impl().replica.steps();
}

std::int64_t Plugin::updates() {
  synchronize();
  return impl().engine.updates();
}

double Plugin::loss_scale() const {
  return impl().engine.loss_scale();
}

std::optional<c10::ScalarType> Plugin::half_dtype() const {
  return impl().config.half;
}

const World& Plugin::world() const {
  return world_;
}

const Optimizers& Plugin::optimizers() const {
  return optimizers_;
}

std::vector<std::pair<std::string, at::Tensor>> Plugin::named_parameters() const {
  std::vector<std::pair<std::string, at::Tensor>> named;
  for (const auto& entry : impl().parameters.parameters())
    named.emplace_back(entry.name, entry.tensor);
  return named;
}

at::Tensor Plugin::grad_norms() {
  return impl().engine.grad_norms();
}

void Plugin::detach(const CallSite& site) {
  detail::require(!impl().in_hook(), "detach() was called from a hook; call it between steps");
  synchronize();
  impl().replica.compare("detach()", site);
  impl().engine.detach();
  impl_.reset();
}

}  // namespace lockstep
