// Optimizers' state goes by name, and waits for groups that the program adds later.

#include "checkpoints/learner.h"

namespace lockstep::test {
namespace {

using torch::optim::Adam;
using torch::optim::AdamOptions;
using torch::optim::OptimizerParamGroup;

OptimizerParamGroup group_of(const std::vector<at::Tensor>& parameters, double rate) {
  return {parameters, std::make_unique<AdamOptions>(rate)};
}

enum class Rates : std::uint8_t { scheduled, by_hand };

/// Unfreezes a layer at step 2, and makes a new one at step 3.
template <typename Optimizer>
at::Tensor unfreeze(Rank& rank, const fs::path& root, int last, const PluginOptions& options,
                    Rates rates) {
  Net net(2);
  net.weights[0].requires_grad_(false);
  Optimizer adam(std::vector{net.weights[1]}, AdamOptions(0.01));
  Plugin plugin(rank.world(), net, adam, options);
  std::optional<hooks::LrSchedule> schedule;
  if (rates == Rates::scheduled)
    schedule.emplace(plugin, [](std::int64_t n) { return 1.0 / (1 + n); });
  plugin.resume(root);
  at::Tensor gain;
  while (plugin.steps() < last) {
    const auto step = static_cast<int>(plugin.steps());
    if (step >= 2 && adam.param_groups().size() == 1)
      adam.add_param_group(group_of({net.weights[0].requires_grad_()}, 0.02));
    if (step >= 3 && !gain.defined()) {
      gain = net.register_parameter("gain", at::ones({kWidth}, test_device()));
      adam.add_param_group(group_of({gain}, 0.03));
    }
    for (OptimizerParamGroup& group : adam.param_groups()) {
      if (rates == Rates::by_hand) group.options().set_lr(0.05 / (1 + step));
    }
    const at::Tensor x = batch(rank.number, step);
    plugin.backward(plugin.forward([&] { return net.loss(gain.defined() ? x * gain : x); }));
    plugin.step();
  }
  plugin.save(root);
  return weights_of(plugin);
}

template <typename Optimizer>
void expect_resumed_unchanged(Rank& rank, const PluginOptions& options) {
  for (const Rates rates : {Rates::scheduled, Rates::by_hand}) {
    const at::Tensor whole = unfreeze<Optimizer>(rank, rank.folder / "whole", 8, options, rates);
    // The third adds no group, and must still save them all.
    for (const int last : {3, 5, 5})
      unfreeze<Optimizer>(rank, rank.folder / "parts", last, options, rates);
    EXPECT_TRUE(unfreeze<Optimizer>(rank, rank.folder / "parts", 8, options, rates).equal(whole));
    rank.world().on_main([&] {
      for (const char* name : {"whole", "parts"}) fs::remove_all(rank.folder / name);
    });
  }
}

RANKS_TEST(Groups, AProgramThatAddsThemInMidRunResumesUnchanged, .sizes = {2}) {
  expect_resumed_unchanged<Adam>(rank, {});
  expect_resumed_unchanged<Adam>(rank, {.opt_level = OptLevel::O2, .shard_optimizer = true});
  expect_resumed_unchanged<Unfused<Adam>>(rank, {.opt_level = OptLevel::O2});
}

RANKS_TEST(Groups, ATensorThatIsMadeLaterHasItsValuesAndItsAverageWhereverTheyAreRead,
           .sizes = {2}) {
  // Each further stage goes further before it reads: it makes the tensors, and adds their group.
  const auto run_to = [&](const fs::path& root, int last, int stage) {
    Net net(1);
    Adam adam(net.parameters(), AdamOptions(0.01));
    Plugin plugin(rank.world(), net, adam);
    const hooks::LrSchedule schedule(plugin, [](std::int64_t n) { return 1.0 / (1 + n); });
    hooks::WeightAverage average(plugin, 0.5);
    plugin.resume(root);
    at::Tensor gain;
    const auto grow = [&] {
      if (stage > 0) gain = net.register_parameter("gain", at::ones({kWidth}, test_device()));
      if (stage > 0) net.register_buffer("count", at::zeros({1}, test_device()));
      if (stage > 1)
        adam.add_param_group(group_of({gain}, adam.param_groups()[0].options().get_lr()));
    };
    if (plugin.steps() == last) grow();
    while (plugin.steps() < last) {
      plugin.synchronize();
      if (plugin.steps() >= 1 && !gain.defined()) grow();
      const at::Tensor x = batch(rank.number, static_cast<int>(plugin.steps()));
      plugin.backward(plugin.forward([&] { return net.loss(gain.defined() ? x * gain : x); }));
      plugin.step();
    }
    const at::Tensor weights = weights_of(plugin);
    plugin.save(root);
    return std::pair(weights, average.weights());
  };
  const auto [whole, whole_average] = run_to(rank.folder / "whole", 6, 2);
  const at::Tensor halfway = run_to(rank.folder / "parts", 3, 2).first;
  for (const int stage : {0, 1, 2})
    EXPECT_TRUE(run_to(rank.folder / "parts", 3, stage).first.equal(halfway)) << stage;
  const auto [resumed, resumed_average] = run_to(rank.folder / "parts", 6, 2);
  EXPECT_TRUE(resumed.equal(whole));
  EXPECT_TRUE(resumed_average.tensors.at("gain").equal(whole_average.tensors.at("gain")));
}

RANKS_TEST(Groups, OneThatIsNotAddedAgainStopsTheStep, .sizes = {2}) {
  unfreeze<Adam>(rank, rank.folder, 3, {}, Rates::by_hand);
  Net net(2);
  Adam adam(std::vector{net.weights[1]});
  Plugin plugin(rank.world(), net, adam);
  plugin.resume(rank.folder);
  EXPECT_THAT(thrown<UsageError>([&] { step_on(plugin, net); }), mentions("w0", "steps() >= N"));
  adam.add_param_group(group_of({net.weights[0]}, 0.02));
  step_on(plugin, net);
  EXPECT_EQ(plugin.steps(), 4);
}

/// The same optimizers, groups and parameters, in either order.
at::Tensor train_in_order(Rank& rank, const fs::path& root, int last, bool reversed) {
  Net net;
  const auto ordered = [&](auto list) {
    if (reversed) std::ranges::reverse(list);
    return list;
  };
  const auto rates = ordered(std::vector{0.01, 0.03});
  const auto members = ordered(std::vector{ordered(net.weights), std::vector{net.biases[0]}});
  Adam first({group_of(members[0], rates[0]), group_of(members[1], rates[1])});
  Adam second(ordered(std::vector{net.biases[1], net.biases[2]}), 0.05);
  Plugin plugin(rank.world(), {{"", net}}, ordered(Optimizers{first, second}));
  const hooks::LrSchedule schedule(plugin, [](std::int64_t n) { return 1.0 / (1 + n); });
  plugin.resume(root);
  while (plugin.steps() < last) step_on(plugin, net);
  plugin.save(root);
  return weights_of(plugin);
}

RANKS_TEST(Groups, AreMatchedByName, .sizes = {2}) {
  train_in_order(rank, rank.folder / "parts", 2, false);
  EXPECT_TRUE(train_in_order(rank, rank.folder / "parts", 5, true)
                  .equal(train_in_order(rank, rank.folder / "whole", 5, false)));
}

RANKS_TEST(Groups, OfTheSameSizesWithOtherMembersAreRefused, .sizes = {1}) {
  const auto attach = [&]<typename Optimizer>(std::type_identity<Optimizer>, int first, int second,
                                              bool resumes) {
    Net net;
    Optimizer optimizer(std::vector{net.weights[first], net.weights[second]}, AdamOptions(0.01));
    Plugin plugin(rank.world(), net, optimizer);
    resumes ? plugin.load(rank.folder) : void(plugin.save(rank.folder));
  };
  attach(std::type_identity<Adam>(), 0, 1, false);
  EXPECT_THAT(thrown<CheckpointError>([&] { attach(std::type_identity<Adam>(), 0, 2, true); }),
              mentions("[w0, w2]"));
  attach(std::type_identity<Unfused<Adam>>(), 0, 1, false);
  EXPECT_THAT(
      thrown<CheckpointError>([&] { attach(std::type_identity<Unfused<Adam>>(), 1, 0, true); }),
      mentions("by position", "'w1'", "'w0'"));
}

}  // namespace
}  // namespace lockstep::test
