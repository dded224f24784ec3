// Through its callback points, the same trainer also gets fp16, loss scaling and overlap.
//   lockstep-run -n 2 -- example_callbacks

#include <lockstep/lockstep.h>

#include <iostream>

#include "trainer.h"

int main() try {
  const auto world = lockstep::World::from_env();
  torch::manual_seed(world.rank());
  Regressor model;
  model.to(world.device());
  torch::optim::AdamW optimizer(model.parameters(), 2e-2);
  lockstep::Plugin plugin(world, model, optimizer,
                          {.opt_level = lockstep::OptLevel::O2, .half_dtype = torch::kHalf});

  const Trainer trainer{
      .around_forward = [&](const Trainer::Pass& pass) { return plugin.forward(pass); },
      .run_backward = [&](const torch::Tensor& loss) { plugin.backward(loss); }};
  const double loss = world.mean(trainer.fit(model, plugin.as_optimizer(), 300));

  if (world.is_main()) {
    std::cout << "loss " << loss << " after " << plugin.updates() << " updates, at scale "
              << plugin.loss_scale() << '\n';
  }
  return loss < 0.2 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
