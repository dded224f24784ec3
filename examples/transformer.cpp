// A language model with dropout and tied embeddings, at O2, that resumes where it stopped.
//   lockstep-run -n 2 -- example_transformer CHECKPOINT_FOLDER STEPS

#include <lockstep/lockstep.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/init.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/transformercoder.h>

#include <iostream>
#include <string>

namespace {

namespace nn = torch::nn;
using lockstep::samplers::DistributedSampler;

constexpr int64_t kVocabulary = 16;
constexpr int64_t kLength = 8;
constexpr int64_t kWidth = 32;

// Tokens that count up in strides of 1 to 4, so the last token alone does not tell the next.
torch::Tensor sentence(int64_t start, int64_t stride) {
  return (start + stride * torch::arange(kLength + 1)) % kVocabulary;
}

struct Sentences : torch::data::datasets::Dataset<Sentences, torch::Tensor> {
  explicit Sentences(DistributedSampler order) : sampler(std::move(order)) {}

  torch::Tensor get(size_t item) override {
    auto random = sampler.random(item);
    const int64_t start = random.below(kVocabulary);
    return sentence(start, 1 + random.below(4));
  }
  std::optional<size_t> size() const override { return sampler.options().dataset_size; }

  DistributedSampler sampler;
};

struct LanguageModel : nn::Module {
  LanguageModel() { nn::init::normal_(embedding->weight, 0, 0.2); }

  // The mean loss of predicting each token of [batch, kLength + 1] from those before it.
  torch::Tensor loss(const torch::Tensor& batch) {
    const torch::Tensor tokens = batch.to(positions.device()).t();
    const torch::Tensor input = embedding(tokens.slice(0, 0, -1)) + positions;
    // LibTorch adds a mask to the scores, so a boolean one would hide nothing.
    const torch::Tensor hidden = norm(encoder(input, future * -1e4));
    const torch::Tensor logits = torch::linear(hidden, embedding->weight);
    return torch::cross_entropy_loss(logits.flatten(0, 1), tokens.slice(0, 1).flatten());
  }

  nn::Embedding embedding = register_module("embedding", nn::Embedding(kVocabulary, kWidth));
  torch::Tensor positions =
      register_parameter("positions", 0.2 * torch::randn({kLength, 1, kWidth}));
  torch::Tensor future =
      register_buffer("future", torch::ones({kLength, kLength}, torch::kBool).triu(1));
  nn::TransformerEncoder encoder = register_module(
      "encoder",
      nn::TransformerEncoder(nn::TransformerEncoderOptions(
          nn::TransformerEncoderLayerOptions(kWidth, 4).dim_feedforward(64).dropout(0.1), 1)));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: example_transformer CHECKPOINT_FOLDER STEPS\n";
    return 2;
  }
  const std::string folder = argv[1];
  const int64_t last_step = std::stoll(argv[2]);

  const auto world = lockstep::World::from_env();
  torch::manual_seed(0);
  LanguageModel model;
  model.to(world.device());
  torch::optim::AdamW optimizer(model.parameters(), 1e-2);

  DistributedSampler sampler({.dataset_size = 1000,
                              .global_batch_size = 32,
                              .rank = world.rank(),
                              .world_size = world.size()});
  auto loader = torch::data::make_data_loader(Sentences(sampler), sampler,
                                              torch::data::DataLoaderOptions().workers(1));

  lockstep::Plugin plugin(world, model, optimizer,
                          {.opt_level = lockstep::OptLevel::O2, .max_grad_norm = 1.0});
  plugin.add_sampler(sampler);
  plugin.resume(folder);
  world.stop_on_signals();

  const auto finished = [&] { return plugin.steps() >= last_step || plugin.stop_requested(); };
  while (!finished()) {
    for (auto& batch : sampler.batches(*loader)) {
      if (batch.data) {
        const auto loss = plugin.forward([&] { return model.loss(torch::stack(*batch.data)); });
        plugin.backward(loss);
      }
      plugin.step();
      if (plugin.steps() % 100 == 0) plugin.save(folder);
      if (finished()) break;
    }
  }
  plugin.save(folder);

  // Without attention the best loss is ln 4 = 1.39. With it only the second token is a guess.
  model.eval();
  const torch::NoGradGuard no_grad;
  const auto test =
      torch::stack({sentence(0, 1), sentence(5, 2), sentence(10, 3), sentence(15, 4)});
  const auto loss = plugin.forward([&] { return model.loss(test); }).item<double>();
  if (world.is_main()) std::cout << "step " << plugin.steps() << ", loss " << loss << '\n';
  return loss > 0.1 && loss < 0.7 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
