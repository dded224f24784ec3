#pragma once

// The names that the manual's code uses without introducing them.

#include <lockstep/lockstep.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>
#include <torch/types.h>

#include <iostream>
#include <shared_mutex>
#include <thread>

using Example = torch::data::Example<>;

namespace docs {

using Batch = std::vector<Example>;

struct Model : torch::nn::Module {
  torch::Tensor loss(const Batch& batch) const { return batch[0].data * parameters()[0]; }
};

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
  std::shared_ptr<Model> model, encoder, decoder;
  torch::optim::Optimizer& optimizer;
  torch::optim::Optimizer& other_optimizer;
  torch::optim::LRScheduler& scheduler;
  Dataset dataset;
  lockstep::samplers::DistributedSampler sampler;
  std::unique_ptr<Loader> loader;
  Batch batch, first_batch;
  torch::Tensor x, loss, points, colours;
  std::int64_t items, seed, samples, last_step;
  std::function<void()> validate;
};

}  // namespace docs
