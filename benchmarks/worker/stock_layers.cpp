// A step of a transformer that is made of torch::nn's own layers, as users bring them.

#include <lockstep/plugin/plugin.h>
#include <torch/nn/functional/loss.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformercoder.h>
#include <torch/optim/adam.h>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

namespace nn = torch::nn;

/// ../peer/worker.py has the same, with these sizes.
struct Transformer : nn::Module {
  static constexpr std::int64_t kWords = 32, kHeads = 2, kLayers = 12;

  explicit Transformer(std::int64_t features) : width(features) {}

  at::Tensor loss(const at::Tensor& words) {
    const at::Tensor scores = head(encoder(embedding(words)));
    return nn::functional::cross_entropy(scores.flatten(0, 1), words.flatten());
  }

  std::int64_t width;
  nn::Embedding embedding = register_module("embedding", nn::Embedding(kWords, width));
  nn::TransformerEncoder encoder = register_module(
      "encoder",
      nn::TransformerEncoder(nn::TransformerEncoderOptions(
          nn::TransformerEncoderLayerOptions(width, kHeads).dim_feedforward(2 * width), kLayers)));
  nn::Linear head = register_module("head", nn::Linear(width, kWords));
};

class StockLayers final : public Workload {
 public:
  explicit StockLayers(const Job& job)
      : world_(make_world(job)),
        words_(at::randint(Transformer::kWords, {4, 2}, at::device(job.device).dtype(at::kLong))),
        model_(job.width) {
    model_.to(job.device);
    PluginOptions options{.opt_level = job.half ? OptLevel::O2 : OptLevel::O1,
                          .half_dtype = at::kBFloat16,
                          .max_grad_norm = 1.0,
                          .shard_gradients = job.shard_gradients};
    if (job.scaled) options.loss_scale = LossScale{};
    plugin_ = std::make_unique<Plugin>(world_, model_, optimizer_, options);
  }

  Sample sample() override {
    world_.barrier();
    const double start = now(world_.device());
    const at::Tensor loss = plugin_->forward([&] { return model_.loss(words_); });
    const double forward_end = now();
    plugin_->backward(loss);
    const double backward_end = now();
    const StepResult result = plugin_->step();
    const double end = now(world_.device());
    TORCH_CHECK(result.applied(), "the step was skipped, so its time means nothing");
    return {{"seconds", end - start},
            {"forward", forward_end - start},
            {"backward", backward_end - forward_end},
            {"tail", end - backward_end}};
  }

 private:
  World world_;
  at::Tensor words_;
  Transformer model_;
  torch::optim::Adam optimizer_{model_.parameters(), 1e-4};
  std::unique_ptr<Plugin> plugin_;
};

}  // namespace

std::unique_ptr<Workload> make_stock_layers(const Job& job) {
  return std::make_unique<StockLayers>(job);
}

}  // namespace lockstep::benchmarks
