// Fine-tunes a TorchScript classifier, and exports weights that Python loads. fine_tune.py makes
// the script, starts this program, and checks the result.
//   lockstep-run -n 2 -- example_fine_tune SCRIPT DATA OUTPUT

#include <lockstep/lockstep.h>
#include <lockstep/plugin/safetensors.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/optim/adamw.h>

#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: example_fine_tune SCRIPT DATA OUTPUT");
  const auto world = lockstep::World::from_env();
  torch::manual_seed(0);
  torch::jit::Module model = torch::jit::load(argv[1], world.device());
  model.train();
  const lockstep::StateDict data = lockstep::read_safetensors(argv[2]);
  const at::Tensor inputs = data.tensors.at("inputs").to(world.device());
  const at::Tensor labels = data.tensors.at("labels").to(world.device());

  torch::optim::AdamW optimizer(lockstep::unique_parameters(model), 2e-3);
  lockstep::Plugin plugin(world, model, optimizer, {.opt_level = lockstep::OptLevel::O2});
  while (plugin.steps() < 300) {
    const at::Tensor rows = at::randint(inputs.size(0), {256}, labels.options());
    plugin.backward(plugin.forward([&] {
      const at::Tensor scores = model.forward({inputs.index_select(0, rows)}).toTensor();
      return at::cross_entropy_loss(scores, labels.index_select(0, rows));
    }));
    plugin.step();
  }
  world.on_main([&] { plugin.export_weights(argv[3]); });
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
