#pragma once

#include <lockstep/lockstep.h>
#include <lockstep/plugin/saved.h>
#include <torch/optim/adam.h>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {

namespace fs = std::filesystem;

inline void step_on(Plugin& plugin, const Net& net) {
  const at::Tensor x = batch(plugin.world().rank(), static_cast<int>(plugin.steps()));
  plugin.backward(plugin.forward([&] { return net.loss(x); }));
  plugin.step();
}

/// All in one vector, with the masters' precision.
inline at::Tensor weights_of(Plugin& plugin) {
  std::vector<at::Tensor> all;
  for (const auto& [name, tensor] : plugin.weights().tensors) all.push_back(tensor);
  return joined(all);
}

struct Learner {
  explicit Learner(const World& world, const PluginOptions& options = {}, double rate = 0.01)
      : adam(net.parameters(), rate), plugin(world, net, adam, options) {}

  void train_to(int last) {
    while (plugin.steps() < last) step_on(plugin, net);
  }

  Net net;
  torch::optim::Adam adam;
  Plugin plugin;
};

/// Collective. Each rank by itself.
inline World alone() {
  WorldOptions options;
  options.device = test_device();
  return World(options);
}

}  // namespace lockstep::test
