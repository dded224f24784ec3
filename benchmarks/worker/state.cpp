// How much memory training holds between steps.

#include <ATen/Functions.h>
#include <lockstep/plugin/plugin.h>
#include <malloc.h>
#include <torch/optim/adam.h>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

/// All that this process has allocated and not freed, whoever asked for it.
double heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

class State final : public Workload {
 public:
  explicit State(const Job& job)
      : world_(make_world(job)),
        heap_before_(heap_bytes()),
        model_(make_model(job)),
        optimizer_(model_->parameters(), job.lr),
        plugin_(world_, *model_, optimizer_,
                {.opt_level = OptLevel::O2,
                 .half_dtype = at::kBFloat16,
                 .keep_fp32 = model_->fp32_parameters(),
                 .max_grad_norm = 1.0,
                 .shard_optimizer = job.sharded,
                 .compact_masters = job.compact_masters,
                 .compact_moments = job.compact_moments}) {}

  Sample sample() override {
    const double start = now();
    step();
    std::int64_t elements = 0;
    for (const auto& parameter : model_->parameters()) elements += parameter.numel();
    return {{"seconds", now() - start},
            {"held_bytes", heap_bytes() - heap_before_},
            {"elements", static_cast<double>(elements)}};
  }

 private:
  /// Not the model's own loss, which would leave oneDNN's compiled kernels on the heap.
  void step() {
    std::vector<at::Tensor> sums;
    for (const auto& parameter : model_->parameters()) sums.push_back(parameter.sum(at::kFloat));
    plugin_.backward(at::stack(sums).sum());
    TORCH_CHECK(plugin_.step().applied(), "the step was skipped, so it may have made no state");
  }

  World world_;
  double heap_before_;
  std::shared_ptr<reference_models::Vocoder> model_;
  torch::optim::Adam optimizer_;
  Plugin plugin_;
};

}  // namespace

std::unique_ptr<Workload> make_state(const Job& job) {
  return std::make_unique<State>(job);
}

}  // namespace lockstep::benchmarks
