#include <lockstep/ddp/detail/replicas.h>
#include <lockstep/ddp/distributed_data_parallel.h>
#include <lockstep/training/detail/step.h>

namespace lockstep::ddp {

struct DistributedDataParallel::Impl {
  Impl(const World& of, const Models& models, const Optimizers& optimizers,
       const DataParallelOptions& options, const CallSite& site)
      : world(of),
        parameters(models, optimizers),
        work(parameters, detail::distribute({.accumulation_steps = options.accumulation_steps,
                                             .summed = options.summed_loss},
                                            world, options.distributed)),
        replicas(
            detail::Replicas::attach(world, work, options.distributed,
                                     {c10::str("accumulation_steps = ", options.accumulation_steps),
                                      c10::str("summed_loss = ", options.summed_loss)},
                                     site)) {}

  static DataParallelResult convert(const StepResult& result) {
    using Kind = DataParallelResult::Kind;
    return {result.step(), result.accumulating() ? Kind::accumulating
                           : result.applied()    ? Kind::applied
                                                 : Kind::skipped};
  }

  World world;
  detail::Parameters parameters;
  detail::Workspace work;
  std::unique_ptr<detail::Replicas> replicas;
  detail::PlainUpdater updater{work};
  detail::Step step{work, *replicas, updater};
};

DistributedDataParallel::DistributedDataParallel(const World& world, const ModelRef& model,
                                                 torch::optim::Optimizer& optimizer,
                                                 const DataParallelOptions& options,
                                                 const CallSite& site)
    : DistributedDataParallel(world, Models{{"", model}}, Optimizers{optimizer}, options, site) {}

DistributedDataParallel::DistributedDataParallel(const World& world, const Models& models,
                                                 const Optimizers& optimizers,
                                                 const DataParallelOptions& options,
                                                 const CallSite& site)
    : impl_(std::make_unique<Impl>(world, models, optimizers, options, site)) {}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::initialize(const std::function<void()>& work, const CallSite& site) {
  impl_->step.rest("initialize()", site);
  impl_->replicas->initialize(work, site);
  impl_->step.accept_buffers();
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

DataParallelResult DistributedDataParallel::step(const CallSite& site) {
  return Impl::convert(impl_->step.step(site));
}

DataParallelResult DistributedDataParallel::step_with(const detail::Closure& closure,
                                                      const CallSite& site) {
  return Impl::convert(impl_->step.step(closure, site));
}

void DistributedDataParallel::end_accumulation() {
  impl_->step.end_accumulation();
}

DataParallelResult DistributedDataParallel::flush(const CallSite& site) {
  return Impl::convert(impl_->step.flush(site));
}

void DistributedDataParallel::join(const CallSite& site) {
  impl_->world.join(site);
  impl_->replicas->compare("the end of join()", steps(), site);
}

std::int64_t DistributedDataParallel::steps() const {
  return impl_->step.progress().steps;
}

}  // namespace lockstep::ddp
