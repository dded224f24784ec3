#pragma once

#include "plugin/scenario.h"

namespace lockstep::test {

/// All in one vector, with the masters' precision.
inline at::Tensor precise_weights(Plugin& plugin) {
  std::vector<at::Tensor> all;
  for (const auto& [name, tensor] : plugin.weights().tensors) all.push_back(tensor);
  return joined(all);
}

/// A net with a plugin, which trains on this rank's data.
struct Trained {
  explicit Trained(Rank& rank, const PluginOptions& options = {}, std::uint64_t seed = 0)
      : number(rank.number), net(3, seed), plugin(rank.world(), net, *optimizer, options) {}

  at::Tensor loss() {
    return plugin.forward(
        [&] { return net.loss(batch(number, static_cast<int>(plugin.steps()))); });
  }
  void train(int steps = 1) {
    for (int i = 0; i < steps; ++i) {
      plugin.backward(loss());
      plugin.step();
    }
  }
  at::Tensor weights() { return precise_weights(plugin); }

  int number;
  Net net;
  OptimizerPtr optimizer = make_adam(net.parameters());
  Plugin plugin;
};

inline const std::vector<PluginOptions> kPluginKinds{
    {}, {.opt_level = OptLevel::O2}, {.opt_level = OptLevel::O2, .shard_optimizer = true}};

}  // namespace lockstep::test
