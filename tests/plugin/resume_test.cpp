// Resuming of loops that tests/trainer does not have.

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

struct Player {
  Player(Rank& rank, std::uint64_t seed, const PluginOptions& options)
      : net(3, seed), plugin(rank.world(), net, *optimizer, options) {}

  Net net;
  OptimizerPtr optimizer = make_adam(net.parameters());
  Plugin plugin;
};

RANKS_TEST(Resume, IsExactWithNestedBackwardPasses, .sizes = {3}) {
  const PluginOptions options{.distributed = {.bucket_bytes = 1}};
  const auto train = [&](Player& player, int last) {
    const Net& net = player.net;
    for (auto step = static_cast<int>(player.plugin.steps()); step < last; ++step) {
      const auto piece = [&](const at::Tensor& x) { return net.layer(2, net.layer(1, x)); };
      player.plugin.backward(
          net.loss({2}, recomputed(piece, net.layer(0, batch(rank.number, step)))));
      player.plugin.step();
    }
  };
  Player whole(rank, 0, options);
  train(whole, 3);
  whole.plugin.save(rank.folder);
  train(whole, 6);

  Player resumed(rank, 1, options);
  resumed.plugin.load(rank.folder);
  train(resumed, 6);
  EXPECT_TRUE(joined(resumed.net.parameters()).equal(joined(whole.net.parameters())));
}

RANKS_TEST(Resume, TwoPluginsFromOneCheckpoint, .sizes = {2}) {
  struct Gan {
    Gan(Rank& rank, std::uint64_t seed, const PluginOptions& options)
        : generator(rank, seed, options), critic(rank, seed + 1, options) {
      generator.plugin.add_plugin(critic.plugin, "critic");
    }
    void train(int rank, int last) {
      for (auto step = static_cast<int>(generator.plugin.steps()); step < last; ++step) {
        for (Player* player : {&critic, &critic, &generator}) {
          player->plugin.backward(player->plugin.forward(
              [&] { return critic.net.loss(generator.net.layer(0, batch(rank, step))); }));
          player->plugin.step();
        }
      }
    }
    at::Tensor weights() const {
      return at::cat({joined(generator.net.parameters()), joined(critic.net.parameters())});
    }
    Player generator;
    Player critic;
  };
  const PluginOptions options{.opt_level = OptLevel::O2, .shard_optimizer = true};
  Gan whole(rank, 0, options);
  whole.train(rank.number, 2);
  whole.generator.plugin.save(rank.folder);
  whole.train(rank.number, 4);

  Gan resumed(rank, 2, options);
  resumed.generator.plugin.resume(rank.folder);
  EXPECT_EQ(resumed.critic.plugin.steps(), 4);
  resumed.train(rank.number, 4);
  EXPECT_TRUE(resumed.weights().equal(whole.weights()));
  EXPECT_THAT(
      thrown<UsageError>([&] { resumed.critic.plugin.add_plugin(resumed.generator.plugin, "g"); }),
      mentions("already saves it"));
}

}  // namespace
}  // namespace lockstep::test
