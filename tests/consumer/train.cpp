// Fits a line on each rank's own data. Fails unless the ranks end on the same, good weights.
#include <lockstep/lockstep.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <iostream>

int main() {
  const auto world = lockstep::World::from_env();
  torch::manual_seed(world.rank());
  torch::nn::Linear model(4, 1);
  model->to(world.device());
  torch::optim::Adam optimizer(model->parameters(), 0.05);
  lockstep::Plugin plugin(world, *model, optimizer, {.opt_level = lockstep::OptLevel::O2});

  for (int step = 0; step < 200; ++step) {
    const auto input = torch::randn({16, 4}, world.device());
    plugin.backward(
        plugin.forward([&] { return (model(input) - input.sum(1, true)).square().mean(); }));
    plugin.step();
  }

  const auto weights = world.all_gather(model->weight.to(torch::kFloat));
  if (!weights.front().equal(weights.back())) return 1;
  if (!((weights.front() - 1).abs().max().item<float>() < 0.05)) return 1;
  if (world.is_main()) std::cout << "trained on " << world.size() << " ranks\n";
  return 0;
}
