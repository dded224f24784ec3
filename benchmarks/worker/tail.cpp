// Workloads that feed a plugin made-up gradients.

#include <ATen/Functions.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <lockstep/plugin/plugin.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>

#include "shapes.h"
#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

/// Gives each parameter a copy of a fixed gradient, through autograd and so through the plugin.
struct FixedGradients : torch::autograd::Function<FixedGradients> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList parameters,
                            const std::vector<at::Tensor>* grads) {
    context->saved_data["grads"] = *grads;
    return at::zeros({}, parameters.front().device());
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& /*outputs*/) {
    auto grads = context->saved_data["grads"].toTensorVector();
    for (auto& grad : grads) grad = grad.clone();
    grads.emplace_back();
    return grads;
  }
};

std::vector<at::Tensor> scaled_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> grads;
  grads.reserve(parameters.size());
  for (const auto& parameter : parameters) grads.push_back(at::randn_like(parameter) * 64);
  return grads;
}

double count_elements(const std::vector<at::Tensor>& tensors) {
  std::int64_t count = 0;
  for (const auto& tensor : tensors) count += tensor.numel();
  return static_cast<double>(count);
}

/// What `work` costs a GPU that is still busy when the host issues it, as with a long backward.
double device_seconds(c10::Device device, const std::function<void()>& work) {
  const at::Tensor ballast = at::empty({1 << 28}, device);
  for (int i = 0; i < 100; ++i) ballast.add_(1);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  c10::Event start(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  c10::Event end(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  start.record(stream);
  work();
  end.record(stream);
  end.synchronize();
  return start.elapsedTime(end) / 1e3;
}

class Tail final : public Workload {
 public:
  explicit Tail(const Job& job)
      : queued_(job.queued),
        world_(make_world(job)),
        model_(make_model(job)),
        used_(used_parameters(*model_)),
        optimizer_(make_optimizer(job, *model_)),
        plugin_(world_, *model_, *optimizer_,
                {.opt_level = job.half ? OptLevel::O2 : OptLevel::O0,
                 .half_dtype = job.half ? std::optional(at::kBFloat16) : std::nullopt,
                 .loss_scale = LossScale{},
                 .max_grad_norm = 1.0,
                 .compact_masters = job.compact_masters,
                 .compact_moments = job.compact_moments}),
        grads_(scaled_gradients(used_)) {}

  Sample sample() override {
    plugin_.backward(FixedGradients::apply(at::TensorList(used_), &grads_));
    std::optional<StepResult> result;
    const auto step = [&] { result = plugin_.step(); };
    const double start = now(world_.device());
    double seconds = 0;
    if (queued_) {
      seconds = device_seconds(world_.device(), step);
    } else {
      step();
      seconds = now(world_.device()) - start;
    }
    TORCH_CHECK(result && result->applied(), "the step was skipped, so its time means nothing");
    return {{"seconds", seconds}, {"elements", count_elements(used_)}};
  }

 private:
  bool queued_;
  World world_;
  std::shared_ptr<reference_models::Vocoder> model_;
  std::vector<at::Tensor> used_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  Plugin plugin_;
  std::vector<at::Tensor> grads_;
};

/// What a LibTorch user writes today, in fp32. Clearing frees nothing, as with bucket views.
class StockTail final : public Workload {
 public:
  explicit StockTail(const Job& job)
      : device_(job.device),
        model_(make_model(job)),
        used_(used_parameters(*model_)),
        optimizer_(model_->parameters(), job.lr),
        values_(scaled_gradients(used_)),
        grads_(at::_foreach_neg(values_)) {}

  Sample sample() override {
    for (std::size_t i = 0; i < used_.size(); ++i)
      used_[i].mutable_grad() = grads_[i].copy_(values_[i]);
    auto overflow = at::zeros({}, device_);
    const auto inverse_scale = at::full({}, 1.0F / 65536, device_);
    const double start = now(device_);
    at::_amp_foreach_non_finite_check_and_unscale_(grads_, overflow, inverse_scale);
    TORCH_CHECK(!overflow.item<bool>(), "the gradient is not finite");
    torch::nn::utils::clip_grad_norm_(used_, 1);
    optimizer_.step();
    optimizer_.zero_grad();
    return {{"seconds", now(device_) - start}, {"elements", count_elements(used_)}};
  }

 private:
  c10::Device device_;
  std::shared_ptr<reference_models::Vocoder> model_;
  std::vector<at::Tensor> used_;
  torch::optim::Adam optimizer_;
  std::vector<at::Tensor> values_;
  std::vector<at::Tensor> grads_;
};

class Bookkeeping final : public Workload {
 public:
  explicit Bookkeeping(const Job& job)
      : world_(make_world(job)),
        model_(make_tiny_tensors(job)),
        parameters_(model_->parameters()),
        optimizer_(parameters_, job.lr),
        plugin_(world_, *model_, optimizer_, {.max_grad_norm = 1.0}),
        grads_(scaled_gradients(parameters_)) {}

  Sample sample() override {
    const auto loss = FixedGradients::apply(at::TensorList(parameters_), &grads_);
    world_.barrier();
    const double start = now(world_.device());
    plugin_.backward(loss);
    const double backward_end = now();
    plugin_.step();
    const double end = now(world_.device());
    return {{"seconds", end - start}, {"tail", end - backward_end}};
  }

 private:
  World world_;
  std::shared_ptr<torch::nn::Module> model_;
  std::vector<at::Tensor> parameters_;
  torch::optim::Adam optimizer_;
  Plugin plugin_;
  std::vector<at::Tensor> grads_;
};

}  // namespace

std::unique_ptr<Workload> make_tail(const Job& job) {
  if (job.stock) return std::make_unique<StockTail>(job);
  return std::make_unique<Tail>(job);
}

std::unique_ptr<Workload> make_bookkeeping(const Job& job) {
  return std::make_unique<Bookkeeping>(job);
}

}  // namespace lockstep::benchmarks
