// The run that the other hosts repeat, bit for bit.

#include <lockstep/lockstep.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>

#include <cstdio>

#include "binding.h"

namespace {

struct Items : torch::data::datasets::Dataset<Items, std::int64_t> {
  std::int64_t get(std::size_t item) override { return static_cast<std::int64_t>(item); }
  std::optional<std::size_t> size() const override { return 1000; }
};

at::Tensor held(const void* tensor) {
  return *static_cast<const at::Tensor*>(tensor);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: host_cpp FOLDER STEPS");
  const std::int64_t last_step = std::stoll(argv[2]);
  const auto world = lockstep::World::from_env();
  binding_start(world.device().index());
  torch::nn::Module model;
  const auto in = model.register_module("in", std::make_shared<torch::nn::Module>());
  const auto out = model.register_module("out", std::make_shared<torch::nn::Module>());
  in->register_parameter("weight", held(binding_tensor(0)));
  out->register_parameter("weight", held(binding_tensor(1)));
  out->register_parameter("bias", held(binding_tensor(2)));
  in->register_buffer("mean", held(binding_tensor(3)));

  using torch::optim::AdamWOptions;
  torch::optim::AdamW optimizer(
      lockstep::parameter_groups(model, {{{"*.bias"}, AdamWOptions(1e-2).weight_decay(0)}}), 1e-3);
  lockstep::Plugin plugin(world, model, optimizer,
                          {.opt_level = lockstep::OptLevel::O2, .max_grad_norm = 1});
  lockstep::samplers::DistributedSampler sampler({.dataset_size = 1000,
                                                  .global_batch_size = 111,
                                                  .rank = world.rank(),
                                                  .world_size = world.size()});
  const auto loader = torch::data::make_data_loader(Items(), sampler, {});
  plugin.add_sampler(sampler);
  plugin.resume(argv[1]);
  plugin.rescue_to(argv[1]);

  const double start = binding_seconds();
  double mean = 0, norm = 0;
  while (plugin.steps() < last_step) {
    for (const auto& batch : sampler.batches(*loader)) {
      double value = 0;
      if (batch.data) {
        const void* loss =
            plugin.forward([&] { return binding_loss(batch.data->data(), batch.samples); });
        plugin.backward(held(loss), {.samples = batch.samples});
        value = binding_value(loss);
      }
      optimizer.param_groups()[0].options().set_lr(0.1 / static_cast<double>(100 + plugin.steps()));
      norm = plugin.step().grad_norm();
      mean = world.mean(value, batch.samples);
      if (plugin.steps() == last_step) break;
    }
  }
  if (world.is_main()) std::printf("%.9f %.9f %.3f\n", mean, norm, binding_seconds() - start);
  plugin.save(argv[1]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
