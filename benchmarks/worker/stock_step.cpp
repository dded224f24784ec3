// The same model without Lockstep: c10d::Reducer, autocast, clip_grad_norm_ and torch::optim::Adam.

#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "shapes.h"
#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

c10::intrusive_ptr<c10d::ProcessGroup> connect(const Job& job) {
  using Type = c10d::ProcessGroup::BackendType;
  const auto who = WorldOptions::from_env();
  const auto store = c10::make_intrusive<c10d::FileStore>(job.store, who.size);
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, who.rank, who.size);
#ifdef USE_C10D_NCCL
  if (job.device.is_cuda()) {
    group->setDefaultBackend(Type::NCCL);
    group->setBackend(at::kCUDA, Type::NCCL,
                      c10::make_intrusive<c10d::ProcessGroupNCCL>(store, who.rank, who.size));
    return group;
  }
#endif
  auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices.push_back(c10d::ProcessGroupGloo::createDeviceForInterface("lo"));
  group->setDefaultBackend(Type::GLOO);
  group->setBackend(
      at::kCPU, Type::GLOO,
      c10::make_intrusive<c10d::ProcessGroupGloo>(store, who.rank, who.size, options));
  return group;
}

/// As DistributedDataParallel lays them out.
std::vector<std::vector<std::size_t>> default_buckets(const std::vector<at::Tensor>& parameters) {
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      parameters, {c10d::kDefaultFirstBucketBytes, c10d::kDefaultBucketBytesCap}));
  std::ranges::reverse(buckets);
  return buckets;
}

class StockStep final : public Workload {
 public:
  explicit StockStep(const Job& job)
      : job_(job),
        guard_(job.device),
        group_(connect(job)),
        model_(make_model(job)),
        parameters_(model_->parameters()),
        optimizer_(parameters_, job.lr),
        reducer_(parameters_, default_buckets(parameters_), group_, /*expect_sparse_gradients=*/{},
                 c10d::kDefaultBucketBytesCap, /*find_unused_parameters=*/true,
                 /*gradient_as_bucket_view=*/true, /*param_names=*/{},
                 c10d::kDefaultFirstBucketBytes, /*skip_all_reduce_unused_params=*/false,
                 /*use_python_reducer=*/false, /*bucket_bytes_cap_list=*/{}),
        batch_(job.frames, job.device, job.clips) {}
  ~StockStep() noexcept override = default;

  Sample sample() override {
    std::vector<at::Tensor> meeting{at::zeros({1}, job_.device)};
    group_->allreduce(meeting)->wait();
    const double start = now(job_.device);
    reducer_.prepare_for_forward();
    const auto loss = forward();
    reducer_.prepare_for_backward({loss});
    const double forward_end = now();
    loss.backward();
    const double backward_end = now();
    const double norm = torch::nn::utils::clip_grad_norm_(parameters_, 1);
    optimizer_.step();
    // Optimizer::zero_grad() throws on bucket views.
    for (const auto& parameter : parameters_) parameter.mutable_grad().reset();
    const double end = now(job_.device);
    TORCH_CHECK(std::isfinite(norm), "the gradient is not finite, so this time means nothing");
    return {{"seconds", end - start},
            {"forward", forward_end - start},
            {"backward", backward_end - forward_end},
            {"tail", end - backward_end}};
  }

 private:
  at::Tensor forward() {
    at::autocast::set_autocast_dtype(job_.device.type(), at::kBFloat16);
    at::autocast::set_autocast_enabled(job_.device.type(), job_.half);
    auto loss = model_->loss(batch_.audio, batch_.mel);
    at::autocast::set_autocast_enabled(job_.device.type(), false);
    at::autocast::clear_cache();
    return loss;
  }

  Job job_;
  c10::DeviceGuard guard_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::shared_ptr<reference_models::Vocoder> model_;
  std::vector<at::Tensor> parameters_;
  torch::optim::Adam optimizer_;
  c10d::Reducer reducer_;
  Batch batch_;
};

}  // namespace

std::unique_ptr<Workload> make_stock_step(const Job& job) {
  return std::make_unique<StockStep>(job);
}

}  // namespace lockstep::benchmarks
