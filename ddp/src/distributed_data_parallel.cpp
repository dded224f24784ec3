#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/ddp/detail/replica.h>
#include <lockstep/ddp/distributed_data_parallel.h>
#include <lockstep/kernels/detail/optimizer_options.h>

namespace lockstep::ddp {

struct DistributedDataParallel::Impl {
  Impl(const World& world, const Models& models, const Optimizers& optimizers,
       const DataParallelOptions& options, const CallSite& site)
      : parameters(models, optimizers),
        store(parameters, {.ranks = world.size(),
                           .accumulation_steps = options.accumulation_steps,
                           .log = [world](const std::string& line) { detail::log(world, line); },
                           .bucket_bytes = options.distributed.bucket_bytes}),
        replica(world, parameters, store,
                {.options = options.distributed,
                 .settings = {c10::str("accumulation_steps = ", options.accumulation_steps)},
                 .finalize = [this](const CallSite& at) { finalize(at); },
                 .step = [this](const CallSite& at) { step(at); }},
                site) {
    store.refresh();
  }

  void make_final(double factor) {
    for (const at::Tensor& buffer : store.buffers()) {
      if (factor != 1) buffer.mul_(factor);
    }
    store.make_final(false);
  }

  void finalize(const CallSite& site) { make_final(replica.finalize(site)); }

  bool step(const CallSite& site) {
    const double factor = replica.begin_step(site);
    const Scope end([this] { replica.end_step(); });
    if (factor == 0) return false;
    if (!store.is_final()) make_final(factor);
    for (torch::optim::Optimizer& optimizer : parameters.optimizers()) optimizer.step();
    std::vector<at::Tensor> updated;
    for (const std::size_t i : store.managed()) {
      if (store.slot(i).present) updated.push_back(parameters[i].tensor);
    }
    replica.align(updated);
    return true;
  }

  detail::ParameterSet parameters;
  detail::GradientStore store;
  detail::Replica replica;
};

DistributedDataParallel::DistributedDataParallel(const World& world, torch::nn::Module& model,
                                                 torch::optim::Optimizer& optimizer,
                                                 const DataParallelOptions& options,
                                                 const CallSite& site)
    : DistributedDataParallel(world, Models{{"", model}}, Optimizers{optimizer}, options, site) {}

DistributedDataParallel::DistributedDataParallel(const World& world, const Models& models,
                                                 const Optimizers& optimizers,
                                                 const DataParallelOptions& options,
                                                 const CallSite& site) {
  detail::refuse_closures(optimizers);
  impl_ = std::make_unique<Impl>(world, models, optimizers, options, site);
}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::initialize(const std::function<void()>& work, const CallSite& site) {
  impl_->replica.initialize(work, site);
}

void DistributedDataParallel::backward(const at::Tensor& loss, const BackwardOptions& options,
                                       const CallSite& site) {
  impl_->replica.backward({.loss = loss, .options = options}, site);
}

Scope DistributedDataParallel::no_sync() {
  return impl_->store.no_sync();
}

bool DistributedDataParallel::finalize_gradients(const CallSite& site) {
  if (!impl_->store.needs_finalizing()) return impl_->store.is_final();
  impl_->finalize(site);
  return true;
}

DataParallelResult DistributedDataParallel::step(const CallSite& site) {
  using Kind = DataParallelResult::Kind;
  const std::int64_t number = steps() + 1;
  if (impl_->store.last_micro_batch()) {
    return {number, impl_->step(site) ? Kind::applied : Kind::skipped};
  }
  impl_->store.next_micro_batch();
  return {number, Kind::accumulating};
}

void DistributedDataParallel::end_accumulation() {
  impl_->store.end_accumulation();
}

DataParallelResult DistributedDataParallel::flush(const CallSite& site) {
  impl_->store.check_flush();
  end_accumulation();
  return step(site);
}

void DistributedDataParallel::join(const CallSite& site) {
  impl_->replica.join(site);
}

std::int64_t DistributedDataParallel::steps() const {
  return impl_->replica.steps();
}

}  // namespace lockstep::ddp
