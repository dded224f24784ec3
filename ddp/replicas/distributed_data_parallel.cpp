#include <lockstep/ddp/detail/replicas.h>
#include <lockstep/ddp/distributed_data_parallel.h>
#include <lockstep/training/detail/step/step.h>

namespace lockstep::ddp {

namespace {

detail::Config configure(const World& world, const PluginOptions& options) {
  detail::check_options(options);
  detail::refuse_unusable(options,
                          {.accumulation_steps = options.accumulation_steps,
                           .distributed = options.distributed,
                           .summed_loss = options.summed_loss},
                          "DistributedDataParallel");
  detail::Config config = detail::config_for(world, options);
  config.options.max_consecutive_skips = 0;
  return config;
}

}  // namespace

struct DistributedDataParallel::Impl {
  Impl(const World& of, const Models& models, const Optimizers& optimizers,
       const PluginOptions& options, const CallSite& site)
      : world(of),
        work({models, optimizers}, configure(world, options)),
        replicas(detail::Replicas::attach(world, work, site)) {}

  World world;
  detail::Workspace work;
  std::unique_ptr<detail::Replicas> replicas;
  detail::PlainUpdater updater{work};
  detail::Step step{work, *replicas, updater};
};

DistributedDataParallel::DistributedDataParallel(const World& world, const ModelRef& model,
                                                 torch::optim::Optimizer& optimizer,
                                                 const PluginOptions& options, const CallSite& site)
    : DistributedDataParallel(world, Models{{"", model}}, Optimizers{optimizer}, options, site) {}

DistributedDataParallel::DistributedDataParallel(const World& world, const Models& models,
                                                 const Optimizers& optimizers,
                                                 const PluginOptions& options, const CallSite& site)
    : impl_(std::make_unique<Impl>(world, models, optimizers, options, site)) {}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::initialize(const std::function<void()>& work, const CallSite& site) {
  impl_->step.meet_between_steps("initialize()", site);
  impl_->replicas->initialize(work, site);
  impl_->step.end_initialization();
}

void DistributedDataParallel::backward(const at::Tensor& loss, const BackwardOptions& options,
                                       const CallSite& site) {
  impl_->step.backward({loss, options}, site);
}

Scope DistributedDataParallel::no_sync() {
  return impl_->step.no_sync();
}

bool DistributedDataParallel::finalize_gradients(const CallSite& site) {
  return impl_->step.finalize(site);
}

StepResult DistributedDataParallel::step(const CallSite& site) {
  return impl_->step.step(site);
}

StepResult DistributedDataParallel::step_with(const detail::Closure& closure,
                                              const CallSite& site) {
  return impl_->step.step(closure, site);
}

void DistributedDataParallel::end_accumulation() {
  impl_->step.end_accumulation();
}

StepResult DistributedDataParallel::flush(const CallSite& site) {
  return impl_->step.flush(site);
}

void DistributedDataParallel::join(const CallSite& site) {
  impl_->world.join(site);
  impl_->replicas->compare("the end of join()", steps(), site);
}

std::int64_t DistributedDataParallel::steps() const {
  return impl_->step.progress().steps;
}

}  // namespace lockstep::ddp
