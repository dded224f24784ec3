// Checkpoints of format 1, which knows neither bare tensors nor replacement. Each
// is of four steps of Adam on `points` [N, 6] and `alpha` [N, 1], which start with four rows. Its
// added state "truth" holds the live tensors and their first moments.
//
//   unchanged   Neither had a name, and nothing was replaced.
//   rebuilt     The same, but both gained a row before each of the last three steps.
//   twins       The same, with an `alpha` of shape [N, 6].
//   layer       Each was the "weight" of a module of its name, and that of `points` was replaced.

#include <lockstep/plugin/saved.h>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

std::filesystem::path earlier(const char* name) {
  return std::filesystem::path(EARLIER_CHECKPOINTS) / name;
}

struct Cloud {
  explicit Cloud(std::int64_t rows = 4, std::int64_t alphas = 1)
      : points(seeded({rows, kWidth}, 1).requires_grad_()),
        alpha(seeded({4, alphas}, 2).requires_grad_()) {}

  void expect_resumed(Plugin& plugin, const char* name) const {
    std::optional<hooks::WeightAverage> average;
    if (name != std::string("layer")) average.emplace(plugin, 0.5);
    plugin.load(earlier(name));
    EXPECT_EQ(plugin.steps(), 4);
    const auto truth = read_saved_state(earlier(name), "truth").tensors;
    for (const auto& [key, tensor] : plugin.named_parameters()) {
      const std::string role = tensor.is_same(points) ? "live_points" : "live_alpha";
      EXPECT_TRUE(plugin.weights().tensors.at(key).equal(truth.at(role))) << role;
      const auto& state = dynamic_cast<torch::optim::AdamParamState&>(
          *optimizer->state().at(tensor.unsafeGetTensorImpl()));
      EXPECT_TRUE(state.exp_avg().cpu().equal(truth.at(role + "_moment"))) << role;
      if (average) EXPECT_EQ(average->weights().tensors.at(key).sizes(), tensor.sizes());
    }
    plugin.backward(scene_loss(points, share(plugin.world(), 0)) + alpha.sum());
    EXPECT_TRUE(plugin.step().applied());
  }

  at::Tensor points;
  at::Tensor alpha;
  OptimizerPtr optimizer = adam({points, alpha});
};

RANKS_TEST(Earlier, UnnamedTensorsLoadWithOrWithoutNames) {
  for (const char* name : {"unchanged", "rebuilt"}) {
    for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
      SCOPED_TRACE(name);
      torch::nn::Module nothing;
      const Cloud unnamed, named, half_named;
      const auto check = [&](const Cloud& cloud, const Models& models) {
        Plugin plugin(rank.world(), models, {*cloud.optimizer}, {.opt_level = level});
        cloud.expect_resumed(plugin, name);
      };
      check(unnamed, {{"", nothing}});
      check(named, {{"alpha", named.alpha}, {"points", named.points}});
      check(half_named, {{"alpha", half_named.alpha}});
    }
  }
}

RANKS_TEST(Earlier, TheirWeightsAloneLoadToo, .sizes = {2}) {
  const Cloud cloud;
  Plugin plugin(rank.world(), {{"alpha", cloud.alpha}, {"points", cloud.points}},
                {*cloud.optimizer});
  plugin.load_weights(earlier("unchanged") / "model.safetensors");
  EXPECT_TRUE(cloud.points.detach().cpu().equal(
      read_saved_state(earlier("unchanged"), "truth").tensors.at("live_points")));
}

RANKS_TEST(Earlier, WhatCannotBeToldIsExplained, .sizes = {2}) {
  const Cloud cloud(4, kWidth);
  Plugin plugin(rank.world(), {{"points", cloud.points}, {"alpha", cloud.alpha}},
                {*cloud.optimizer});
  EXPECT_THAT(thrown<CheckpointError>([&] { plugin.load(earlier("twins")); }),
              mentions("which took whose place", "extra_parameter_7 [7, 6] with moments",
                       "read_saved_weights()"));
  EXPECT_EQ(cloud.points.size(0), 4);
}

RANKS_TEST(Earlier, AReplacedLayerLoadsIntoAModelThatHasIt, .sizes = {2}) {
  for (const std::int64_t rows : {4, 7}) {
    const Cloud cloud(rows);
    torch::nn::Module first, second;
    first.register_parameter("weight", cloud.points);
    second.register_parameter("weight", cloud.alpha);
    Plugin plugin(rank.world(), {{"points", first}, {"alpha", second}}, {*cloud.optimizer});
    if (rows == 7) return cloud.expect_resumed(plugin, "layer");
    EXPECT_THAT(thrown<CheckpointError>([&] { plugin.load(earlier("layer")); }),
                mentions("after a layer was replaced", "'points.weight' is [7, 6]"));
  }
}

}  // namespace
}  // namespace lockstep::test
