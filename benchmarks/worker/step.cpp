#include <lockstep/core/detail/operator_watch.h>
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
  PluginOptions options{
      .max_grad_norm = 1.0, .accumulation_steps = job.accumulation_steps, .shares = job.shares};
  // A step is like any later one from the fourth on, if the first ten need not be reported on.
  if (job.count || job.marked) options.distributed.report_unused_at = 0;
  if (!job.half) return options;
  options.opt_level = OptLevel::O2;
  options.half_dtype = at::kBFloat16;
  options.keep_fp32 = model.fp32_parameters();
  options.compact_masters = job.compact_masters;
  options.compact_moments = job.compact_moments;
  return options;
}

/// The multiplications and additions of a matrix product; 0 for any other operation.
double count_flops(const detail::Operation& operation) {
  const std::string_view name = operation.name;
  const bool adds = name.starts_with("aten::addmm");
  if (!adds && name != "aten::mm" && name != "aten::bmm" && name != "mkldnn::_linear_pointwise")
    return 0;
  const std::int64_t depth = operation.arguments[adds ? 1 : 0].toTensor().size(-1);
  return 2 * static_cast<double>(depth * operation.results[0].toTensor().numel());
}

class Step final : public Workload {
 public:
  explicit Step(const Job& job)
      : counts_(job.count),
        marks_(job.marked),
        world_(make_world(job)),
        model_(make_model(job)),
        optimizer_(model_->parameters(), job.lr),
        plugin_(world_, *model_, optimizer_, step_options(job, *model_)),
        batch_(job.frames, job.device, job.clips) {
    if (!job.rescue.empty()) plugin_.rescue_to(job.rescue);
    if (job.capture) {
      captured_ = plugin_.capture([this](const std::vector<at::Tensor>& batch) {
        return std::vector{model_->loss(batch[0], batch[1])};
      });
    }
    if (!job.overlap) return;
    overlap_->count_gradients(model_->parameters());
    detail::wrap_transport(world_, [this](auto inner) {
      overlap_->wrap(std::move(inner));
      return overlap_;
    });
  }

  Sample sample() override {
    if (marks_) return marked();
    // Watching takes time, so of the timed steps only the first warm-up is watched.
    if (!counts_ && plugin_.steps() > 0) return timed();
    const Scope watch = detail::watch_operators([this](const detail::Operation& operation) {
      launches_ += operation.computes() ? 1 : 0;
      flops_ += count_flops(operation);
    });
    launches_ = flops_ = 0;
    return timed();
  }

 private:
  void replay() {
    (*captured_)({batch_.audio, batch_.mel});
    TORCH_CHECK(captured_->refusal().empty(), "capture is off, because ", captured_->refusal());
  }

  /// A simulator that only counts leaves no true values, so these steps are not judged.
  Sample marked() {
    const at::Tensor token = at::zeros({1}, world_.device());
    const auto mark = [&] {
      now(world_.device());
      token.erfinv();
      now(world_.device());
    };
    for (int step = 0; step < 4 || captured_->replays() == 0; ++step) {
      replay();
      plugin_.step();
    }
    mark();
    replay();
    mark();
    plugin_.step();
    mark();
    return {{"seconds", 0}};
  }

  /// The phases are those of the last micro-batch.
  Sample timed() {
    world_.barrier();
    overlap_->restart();
    const double first_start = now(world_.device());
    Sample sample;
    for (const std::int64_t steps = plugin_.steps(); plugin_.steps() == steps;)
      sample = micro_batch();
    sample["seconds"] = now(world_.device()) - first_start;
    return sample;
  }

  Sample micro_batch() {
    const double start = now();
    double forward_end = start;
    if (captured_) {
      replay();
    } else {
      const auto loss = plugin_.forward([&] { return model_->loss(batch_.audio, batch_.mel); });
      forward_end = now();
      plugin_.backward(loss);
    }
    const double backward_end = now();
    const StepResult result = plugin_.step();
    if (result.accumulating()) return {};
    const double end = now(world_.device());
    TORCH_CHECK(result.applied(), "the step was skipped, so its time means nothing");
    return {{"forward", forward_end - start},
            {"backward", backward_end - forward_end},
            {"tail", end - backward_end},
            {"overlap", overlap_->fraction()},
            {"launches", launches_},
            {"flops", flops_},
            {"audio_samples", static_cast<double>(batch_.audio.numel())}};
  }

  bool counts_;
  bool marks_;
  World world_;
  std::shared_ptr<reference_models::Vocoder> model_;
  torch::optim::Adam optimizer_;
  Plugin plugin_;
  Batch batch_;
  std::optional<Capture> captured_;
  std::shared_ptr<OverlapWatch> overlap_ = std::make_shared<OverlapWatch>();
  double launches_ = 0;
  double flops_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_step(const Job& job) {
  return std::make_unique<Step>(job);
}

}  // namespace lockstep::benchmarks
