#pragma once

// The names that the manual's code uses without introducing them.

#include <lockstep/lockstep.h>
#include <lockstep/vocoder.h>
#include <torch/script.h>
#include <torch/torch.h>

#include <iostream>

using Example = torch::data::Example<>;

namespace docs {

using Batch = std::vector<Example>;

struct Dataset : torch::data::datasets::Dataset<Dataset> {
  Example get(std::size_t item) override { return clips[item]; }
  std::optional<std::size_t> size() const override { return clips.size(); }

  std::int64_t length(std::size_t item) const { return clips[item].data.size(0); }

  Batch clips;
  lockstep::samplers::DistributedSampler sampler;
  std::int64_t crop = 0;
};

struct Context {
  using Loader = torch::data::StatelessDataLoader<Dataset, lockstep::samplers::DistributedSampler>;

  lockstep::World& world;
  lockstep::Plugin& plugin;
  lockstep::PluginOptions options;
  std::shared_ptr<torch::nn::Module> model, encoder, decoder;
  torch::optim::Optimizer& optimizer;
  torch::optim::Optimizer& other_optimizer;
  torch::optim::LRScheduler& scheduler;
  lockstep::samplers::DistributedSampler sampler;
  std::unique_ptr<Loader> loader;
  Batch batch, first_batch;
  torch::Tensor x, audio, loss, points;
  std::int64_t samples, last_step;
  std::function<torch::Tensor(const Batch&)> loss_of;
  std::function<void()> validate;
};

}  // namespace docs
