// Added state comes back whole, on its own rank, and whenever it is added.

#include <torch/optim/schedulers/step_lr.h>

#include "checkpoints/learner.h"

namespace lockstep::test {
namespace {

StateHooks keeping(StateDict& state) {
  return {.save = [&] { return state; }, .load = [&](const StateDict& stored) { state = stored; }};
}

/// Each rank has other names, shapes and text, beside a large tensor that all have.
StateDict replay_of(int rank) {
  return {{{"shared", at::ones({1 << 16})},
           {"rows", at::full({rank + 1}, rank)},
           {c10::str("only", rank), at::ones({1})}},
          {{"cursor", c10::str(rank)}, {"kind", "ring"}, {rank == 0 ? "rows" : "text", "too"}}};
}

void expect_equal(const StateDict& actual, const StateDict& expected) {
  EXPECT_EQ(actual.values, expected.values);
  EXPECT_EQ(actual.tensors.size(), expected.tensors.size());
  for (const auto& [name, tensor] : expected.tensors)
    EXPECT_TRUE(actual.tensors.at(name).equal(tensor)) << name;
}

RANKS_TEST(AddedState, EachRankGetsItsOwnBack, .sizes = {3}) {
  for (const int way : {0, 1, 2}) {
    // In the third, the ranks share no folder.
    fs::create_directories(rank.folder / c10::str(way == 2 ? rank.number : 0));
    fs::current_path(rank.folder / c10::str(way == 2 ? rank.number : 0));
    Learner run(rank.world());
    StateDict replay = replay_of(rank.number);
    StateDict best = rank.number == 0 ? replay_of(7) : StateDict();
    run.plugin.add_state("replay", keeping(replay));
    run.plugin.add_state("best", keeping(best));
    const fs::path saved = run.plugin.save(c10::str("run", way), {.background = way == 1});
    run.plugin.wait_for_save();
    replay = {};
    run.plugin.load(saved);
    expect_equal(replay, replay_of(rank.number));
    expect_equal(best, replay_of(7));
    if (rank.number != 0) continue;
    expect_equal(read_saved_state(saved, "replay", 2), replay_of(2));
    EXPECT_LT(fs::file_size(saved / "rank-1.safetensors"), 1000);
  }
  fs::current_path("/");
}

RANKS_TEST(AddedState, PartsThatAreClaimedLaterAreNotLost, .sizes = {2}) {
  Learner run(rank.world());
  StateDict replay = replay_of(rank.number);
  run.plugin.add_state("replay", keeping(replay));
  const fs::path saved = run.plugin.save(rank.folder / "run"),
                 own = rank.folder / c10::str(rank.number);

  Learner single(alone());
  single.plugin.load(saved);
  EXPECT_THAT(thrown<CheckpointError>([&] { single.plugin.save(own); }),
              mentions("'replay'", "add_state()"));
  StateHooks hooks = keeping(replay);
  hooks.load_parts = [](const auto&) { throw UsageError("no room"); };
  EXPECT_THROW(single.plugin.add_state("replay", hooks), UsageError);
  EXPECT_THAT(thrown<UsageError>([&] { single.train_to(1); }), mentions("failed halfway"));

  single.plugin.load(saved);
  hooks.load_parts = [&](const std::vector<StateDict>& parts) { replay = parts.at(1); };
  single.plugin.add_state("replay", hooks);
  expect_equal(replay, replay_of(1));
  single.plugin.save(own);
}

RANKS_TEST(AddedState, AnotherNumberOfRanksGetsAllParts, .sizes = {3}) {
  Learner run(rank.world());
  StateDict replay = replay_of(rank.number);
  run.plugin.add_state("replay", keeping(replay));
  run.plugin.save(rank.folder);

  Learner single(alone());
  StateHooks hooks = keeping(replay);
  std::vector<StateDict> parts;
  hooks.load_parts = [&](const std::vector<StateDict>& all) { parts = all; };
  single.plugin.add_state("replay", hooks);
  single.plugin.resume(rank.folder);
  ASSERT_EQ(parts.size(), 3);
  for (int r = 0; r < 3; ++r) expect_equal(parts[r], replay_of(r));
}

/// Adds an average, two schedules and a scheduler at step 2, as a program would that is restarted.
at::Tensor train_with_late_hooks(Rank& rank, const fs::path& root, int last) {
  Learner run(rank.world());
  std::optional<hooks::WeightAverage> average;
  std::optional<hooks::LrSchedule> warm_up, decay;
  torch::optim::StepLR scheduler(run.adam, 3, 0.5);
  run.plugin.resume(root);
  while (run.plugin.steps() < last) {
    if (run.plugin.steps() >= 2 && !average) {
      average.emplace(run.plugin, 0.9);
      warm_up.emplace(
          run.plugin, [](std::int64_t n) { return n / 8.0; }, "warm up");
      decay.emplace(run.plugin, [](std::int64_t n) { return 1.0 / (1 << n); });
      run.plugin.add_scheduler(scheduler);
    }
    step_on(run.plugin, run.net);
  }
  const StateDict state = read_saved_state(run.plugin.save(root), "weight_average");
  return at::cat({weights_of(run.plugin), joined({state.tensors.at("w0")})});
}

RANKS_TEST(AddedState, ThatIsAddedAfterTheLoadIsLoadedThen, .sizes = {2}) {
  const at::Tensor whole = train_with_late_hooks(rank, rank.folder / "whole", 8);
  // The second of these adds nothing, and must still save it all.
  for (const int last : {4, 4}) train_with_late_hooks(rank, rank.folder / "parts", last);
  EXPECT_TRUE(train_with_late_hooks(rank, rank.folder / "parts", 8).equal(whole));
}

RANKS_TEST(AddedState, APluginThatIsAddedAfterTheLoadIsLoadedThen, .sizes = {2}) {
  const PluginOptions options{.opt_level = OptLevel::O2, .shard_optimizer = true};
  Learner generator(rank.world()), critic(rank.world(), options);
  generator.plugin.add_plugin(critic.plugin, "critic");
  critic.train_to(2);
  generator.plugin.save(rank.folder);
  Learner resumed(rank.world()), late(rank.world(), options);
  resumed.plugin.resume(rank.folder);
  resumed.plugin.add_plugin(late.plugin, "critic");
  for (Learner* one : {&critic, &late}) one->train_to(4);
  EXPECT_TRUE(weights_of(late.plugin).equal(weights_of(critic.plugin)));
}

RANKS_TEST(AddedState, AfterALoadHookHasThrownNothingGoesOnUntilALoadSucceeds, .sizes = {2}) {
  Learner run(rank.world());
  bool throws = rank.number == 1;
  const auto load = [&](const StateDict&) {
    if (std::exchange(throws, false)) throw std::runtime_error("out of tea");
  };
  run.plugin.add_state("notes", {[] { return StateDict(); }, {}, load});
  run.train_to(1);
  run.plugin.save(rank.folder);
  run.train_to(3);
  const at::Tensor expected = weights_of(run.plugin);
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.load(rank.folder); }),
              mentions("out of tea"));
  EXPECT_THAT(thrown<UsageError>([&] { run.train_to(2); }), mentions("failed halfway", "load()"));
  EXPECT_THAT(thrown<UsageError>([&] { run.plugin.save(rank.folder); }),
              mentions("failed halfway"));
  run.plugin.load(rank.folder);
  run.train_to(3);
  EXPECT_TRUE(weights_of(run.plugin).equal(expected));
}

}  // namespace
}  // namespace lockstep::test
