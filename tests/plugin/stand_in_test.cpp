#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

/// Knows nothing of Lockstep: it schedules, adds a group, uses a closure, and saves and loads.
void unaware_trainer(Net& net, torch::optim::Optimizer& optimizer,
                     const std::function<at::Tensor(int)>& data) {
  torch::optim::StepLR scheduler(optimizer, 2, 0.5);
  for (int step = 0; step < 7; ++step) {
    if (step == 2) optimizer.add_param_group(net.biases);
    if (step == 4) {
      std::stringstream file;
      torch::save(optimizer, file);
      optimizer.param_groups()[0].options().set_lr(100);
      torch::load(optimizer, file, test_device());
    }
    const auto closure = [&] {
      optimizer.zero_grad();
      const at::Tensor loss = net.loss(data(step));
      loss.backward();
      return loss;
    };
    if (step % 2 == 0) {
      closure();
      optimizer.step();
    } else {
      EXPECT_TRUE(optimizer.step(closure).defined());
    }
    scheduler.step();
  }
}

RANKS_TEST(StandIn, MakesAnUnawareTrainerDataParallel) {
  Net net;
  Net reference;
  const at::Tensor start = joined(net.parameters());
  const auto optimizer = make_adam(net.weights);
  Plugin plugin(rank.world(), net, *optimizer);
  unaware_trainer(net, plugin.as_optimizer(), [&](int step) { return batch(rank.number, step); });
  unaware_trainer(reference, *make_adam(reference.weights), [&](int step) {
    std::vector<at::Tensor> shares;
    shares.reserve(rank.size);
    for (int r = 0; r < rank.size; ++r) shares.push_back(batch(r, step));
    return at::cat(shares);
  });
  EXPECT_LE(
      relative_error(joined(net.parameters()) - start, joined(reference.parameters()) - start),
      1e-4);
  expect_replicas_equal(rank.world(), net.parameters());
}

RANKS_TEST(StandIn, SharesOptionsBothWays, .sizes = {1}) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 1);
  Plugin plugin(rank.world(), net, optimizer);
  torch::optim::Optimizer& stand_in = plugin.as_optimizer();
  const auto options = [](torch::optim::Optimizer & of) -> auto& {
    return dynamic_cast<torch::optim::SGDOptions&>(of.param_groups()[0].options());
  };
  options(optimizer).lr(0.25);
  options(stand_in).weight_decay(0.5);
  plugin.step();
  EXPECT_EQ(options(stand_in).lr(), 0.25);
  EXPECT_EQ(options(optimizer).weight_decay(), 0.5);
}

}  // namespace
}  // namespace lockstep::test
