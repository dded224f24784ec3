// Trains the low-rank adapters of a traced language model. lora.py prepares FOLDER, starts this
// program, and loads the result.
//   lockstep-run -n 2 -- lora FOLDER STEPS

#include <lockstep/lockstep.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/map.h>
#include <torch/data/datasets/tensor.h>
#include <torch/data/transforms/stack.h>

#include <iostream>
#include <regex>

namespace {

/// The trace's wrapper adds "model.", and PEFT's files leave out the adapter's name.
std::string in_pefts_file(const std::string& name) {
  static const std::regex extra(R"(^model\.|\.default)");
  return std::regex_replace(name, extra, "");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: lora FOLDER STEPS");
  const std::filesystem::path folder = argv[1];
  const std::int64_t last_step = std::stoll(argv[2]), batch_size = 4;
  const auto world = lockstep::World::from_env();
  torch::jit::Module model = torch::jit::load(folder / "traced.pt", world.device());
  const at::Tensor tokens =
      lockstep::read_safetensors(folder / "text.safetensors").tensors["tokens"];

  torch::optim::AdamW optimizer(lockstep::unique_parameters(model), 1e-3);
  lockstep::Plugin plugin(world, model, optimizer, {.max_grad_norm = 1});
  lockstep::samplers::DistributedSampler sampler({.dataset_size = tokens.size(0),
                                                  .global_batch_size = batch_size,
                                                  .rank = world.rank(),
                                                  .world_size = world.size(),
                                                  .shuffle = false});
  const auto loader = torch::data::make_data_loader(
      torch::data::datasets::TensorDataset(tokens).map(
          torch::data::transforms::Stack<torch::data::TensorExample>()),
      sampler, {});
  plugin.add_sampler(sampler);

  lockstep::hooks::ProgressLine progress({.last_step = last_step, .batch_size = batch_size});
  lockstep::hooks::TensorBoard board(folder / "tensorboard");
  lockstep::hooks::MetricsLog metrics(plugin, {"loss"}, [&](const std::string& line) {
    progress.show(line);
    board.add(line);
  });
  plugin.resume(folder / "checkpoints");
  while (plugin.steps() < last_step) {
    for (const auto& batch : sampler.batches(*loader)) {
      if (batch.data) {
        const at::Tensor text = batch.data->data.to(world.device());
        const at::Tensor loss = plugin.forward([&] { return model.forward({text}).toTensor(); });
        plugin.backward(loss);
        metrics.record("loss", loss, batch.samples);
      }
      plugin.step();
      if (plugin.steps() % 10 == 0) plugin.save(folder / "checkpoints", {.link_frozen = true});
      if (plugin.steps() == last_step) break;
    }
  }
  world.on_main([&] {
    plugin.export_weights(folder / "adapter/adapter_model.safetensors",
                          {.frozen = false, .rename = in_pefts_file});
  });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
