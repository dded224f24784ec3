// A trainer that only knows an Optimizer& becomes data-parallel.
//   lockstep-run -n 2 -- example_stand_in

#include <lockstep/lockstep.h>

#include <iostream>

#include "trainer.h"

int main() try {
  const auto world = lockstep::World::from_env();
  torch::manual_seed(world.rank());
  Regressor model;
  model.to(world.device());
  torch::optim::Adam optimizer(model.parameters(), 2e-2);

  lockstep::Plugin plugin(world, model, optimizer, {.max_grad_norm = 1.0});
  const double loss = world.mean(Trainer().fit(model, plugin.as_optimizer(), 300));
  plugin.detach();

  if (world.is_main()) std::cout << "loss " << loss << '\n';
  return loss < 0.2 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
