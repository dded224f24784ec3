// A save never destroys work.

#include "checkpoints/learner.h"
#include "storage/written.h"

namespace lockstep::test {
namespace {

using testing::ElementsAre;

RANKS_TEST(Keeping, AnotherRunsCheckpointsStayAfterALoadFromElsewhere, .sizes = {2}) {
  const fs::path theirs = rank.folder / "theirs";
  for (const auto& [root, rate] : {std::pair{theirs, 0.01}, {rank.folder / "base", 0.02}}) {
    Learner run(rank.world(), {}, rate);
    for (const int step : {2, 4, 6}) {
      run.train_to(step);
      run.plugin.save(root);
    }
  }
  Learner run(rank.world());
  run.plugin.load(rank.folder / "base");
  for (const int step : {7, 8}) {
    run.train_to(step);
    run.plugin.save(theirs, {.keep_last = 1});
  }
  EXPECT_THAT(list_saved(theirs), ElementsAre(theirs / "step-00000008"));
  for (const char* name : {"step-00000002", "step-00000004", "step-00000006"})
    EXPECT_NO_THROW(read_saved_weights(theirs / name));
}

RANKS_TEST(Keeping, ARestartedRunPrunesItsOwnPast, .sizes = {2}) {
  for (int last = 1; last <= 4; ++last) {
    Learner run(rank.world());
    run.plugin.resume(rank.folder);
    run.train_to(last);
    run.plugin.save(rank.folder, {.keep_last = 2});
  }
  EXPECT_THAT(list_saved(rank.folder),
              ElementsAre(rank.folder / "step-00000004", rank.folder / "step-00000003"));
  EXPECT_FALSE(fs::exists(rank.folder / "step-00000002"));
}

RANKS_TEST(Keeping, AFolderHasOneLiveWriter, .sizes = {2}) {
  Learner first(rank.world()), stranger(rank.world()), heir(rank.world());
  const auto refusal = [&](Learner& run) {
    return thrown<CheckpointError>([&] { run.plugin.save(rank.folder); });
  };
  first.train_to(1);
  first.plugin.save(rank.folder);
  EXPECT_THAT(refusal(stranger), mentions("still alive", "folder of its own"));
  EXPECT_THROW(stranger.plugin.rescue_to(rank.folder), CheckpointError);
  heir.plugin.resume(rank.folder);
  heir.train_to(2);
  heir.plugin.save(rank.folder);
  EXPECT_THAT(refusal(first), mentions("still alive"));
  EXPECT_EQ(list_saved(rank.folder).size(), 2);
}

RANKS_TEST(Keeping, RuinedWeightsAreNotSaved, .sizes = {2}) {
  for (const bool sharded : {false, true}) {
    const fs::path root = rank.folder / c10::str(sharded);
    Learner run(rank.world(), {.opt_level = OptLevel::O2, .shard_optimizer = sharded});
    run.train_to(1);
    run.net.biases[0].data()[0].fill_(-INFINITY);
    run.plugin.save(root, {.keep_last = 1});
    run.train_to(2);
    for (const double ruin : {NAN, INFINITY}) {
      run.net.weights[2].data()[5][5].fill_(ruin);
      EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.save(root, {.keep_last = 1}); }),
                  mentions("w2", "no longer finite"));
      run.plugin.save(root, {.keep_last = 1, .background = true});
      EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.wait_for_save(); }), mentions("w2"));
    }
    EXPECT_THAT(list_saved(root), ElementsAre(root / "step-00000001"));
  }
}

RANKS_TEST(Keeping, NeitherFreezingNorAMaskNorAnotherTensorsLoadExcusesRuin, .sizes = {1}) {
  Net net;
  net.biases[0].data()[0].fill_(-INFINITY);
  torch::optim::Adam adam(net.parameters());
  Plugin plugin(rank.world(), net, adam);
  const fs::path sound = plugin.save(rank.folder);
  net.biases[0].requires_grad_(false).fill_(NAN);
  plugin.load_weights(sound, {.skip = {"b0"}});
  EXPECT_THAT(thrown<CheckpointError>([&] { plugin.save(rank.folder); }), mentions("b0"));
}

RANKS_TEST(Keeping, ASaveNeitherHidesInACheckpointNorReplacesABetterOne, .sizes = {1}) {
  Learner run(rank.world());
  const fs::path best = run.plugin.save(rank.folder, {.metric = 1});
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.save(best); }),
              mentions("itself a checkpoint"));
  const at::Tensor before = run.net.weights[0].detach().cpu().clone();
  run.net.weights[0].detach().round_();
  run.plugin.save(rank.folder);
  EXPECT_TRUE(read_saved_weights(best.string() + ".kept-1").tensors.at("w0").equal(before));
}

RANKS_TEST(Keeping, WeightsThatNeverWereFiniteAreSaved, .sizes = {1}) {
  Net net;
  net.register_parameter("unset", at::full({3}, NAN, test_device()));
  torch::optim::Adam adam(net.parameters());
  Plugin plugin(rank.world(), net, adam);
  step_on(plugin, net);
  const fs::path saved = plugin.save(rank.folder);
  EXPECT_EQ(plugin.resume(rank.folder), saved);
}

RANKS_TEST(Keeping, AResumePassesOverRuinedWeightsOfAnEarlierFormat, .sizes = {2}) {
  Learner run(rank.world());
  run.train_to(1);
  const fs::path sound = run.plugin.save(rank.folder);
  rank.world().on_main([&] {
    StateDict ruined = detail::read_checkpoint(sound);
    ruined.tensors.at("model/w1").fill_(NAN);
    ruined.tensors.erase("optimizers/names");
    fs::rename(write_checkpoint(rank.folder / "made", 2, ruined), rank.folder / "step-00000002");
  });
  EXPECT_EQ(run.plugin.resume(rank.folder), sound);
  if (rank.number == 0) EXPECT_THAT(rank.log(), mentions("passing over", "'w1'"));
}

RANKS_TEST(Keeping, RescuesOutliveTheFolder, .sizes = {2}) {
  for (const bool saves_again : {false, true}) {
    const fs::path root = rank.folder / c10::str(saves_again);
    try {
      Learner run(rank.world());
      run.plugin.rescue_to(root);
      run.train_to(1);
      rank.world().on_main([&] { fs::remove_all(root); });
      if (saves_again) run.plugin.save(root);
      run.train_to(3);
      rank.world().on_main([] { throw UsageError("the data is on fire"); });
    } catch (const Error&) {
      rank.world().barrier();
      EXPECT_EQ(list_saved(root).at(0), root / "step-00000003");
    }
  }
}

}  // namespace
}  // namespace lockstep::test
