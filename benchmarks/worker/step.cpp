#include <lockstep/ddp/detail/forwarding_transport.h>
#include <lockstep/plugin/plugin.h>
#include <torch/optim/adam.h>

#include "shapes.h"
#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

/// Notes whether each buffer's last send began while backward still had a gradient to compute.
class OverlapWatch final : public detail::ForwardingTransport {
 public:
  void count_gradients(const std::vector<at::Tensor>& parameters) {
    for (const auto& parameter : parameters) {
      parameter.register_hook([this](const at::Tensor& /*grad*/) { ++gradients_; });
    }
  }

  void restart() { sends_.clear(); }

  double fraction() const {
    double early = 0;
    double all = 0;
    for (const auto& [address, send] : sends_) {
      all += send.bytes;
      if (send.gradients < gradients_) early += send.bytes;
    }
    return all > 0 ? early / all : 0;
  }

  std::unique_ptr<detail::Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    sends_[tensor.data_ptr()] = {static_cast<double>(tensor.nbytes()), gradients_};
    return ForwardingTransport::all_reduce(tensor, op);
  }

 private:
  struct Send {
    double bytes;
    std::int64_t gradients;
  };

  std::map<const void*, Send> sends_;
  std::int64_t gradients_ = 0;
};

PluginOptions step_options(const Job& job, const reference_models::Vocoder& model) {
  if (!job.half) return {.max_grad_norm = 1.0};
  return {.opt_level = OptLevel::O2,
          .half_dtype = at::kBFloat16,
          .keep_fp32 = model.fp32_parameters(),
          .max_grad_norm = 1.0};
}

class Step final : public Workload {
 public:
  explicit Step(const Job& job)
      : world_(make_world(job)),
        model_(make_model(job)),
        optimizer_(model_->parameters(), job.lr),
        plugin_(world_, *model_, optimizer_, step_options(job, *model_)),
        batch_(job.frames, job.device) {
    overlap_->count_gradients(model_->parameters());
    detail::wrap_transport(world_, [this](auto inner) {
      overlap_->wrap(std::move(inner));
      return overlap_;
    });
  }

  Sample sample() override {
    world_.barrier();
    const double start = now(world_.device());
    const auto loss = plugin_.forward([&] { return model_->loss(batch_.audio, batch_.mel); });
    const double forward_end = now();
    overlap_->restart();
    plugin_.backward(loss);
    const double backward_end = now();
    const StepResult result = plugin_.step();
    const double end = now(world_.device());
    TORCH_CHECK(result.applied(), "the step was skipped, so its time means nothing");
    return {{"seconds", end - start},
            {"forward", forward_end - start},
            {"backward", backward_end - forward_end},
            {"tail", end - backward_end},
            {"overlap", overlap_->fraction()}};
  }

 private:
  World world_;
  std::unique_ptr<reference_models::FloWaveNet> model_;
  torch::optim::Adam optimizer_;
  Plugin plugin_;
  Batch batch_;
  std::shared_ptr<OverlapWatch> overlap_ = std::make_shared<OverlapWatch>();
};

}  // namespace

std::unique_ptr<Workload> make_step(const Job& job) {
  return std::make_unique<Step>(job);
}

}  // namespace lockstep::benchmarks
