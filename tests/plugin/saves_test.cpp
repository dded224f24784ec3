// Saves in the background, and which checkpoint a resume takes.

#include <lockstep/plugin/saved.h>

#include <fstream>
#include <thread>

#include "plugin/shortage.h"
#include "plugin/trained.h"
#include "support/gpu.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

std::string bytes_in(const fs::path& file) {
  return c10::str(std::ifstream(file).rdbuf());
}

RANKS_TEST(Saves, InTheBackgroundHoldTheirOwnMoment) {
  int kind = 0;
  for (const PluginOptions& options : kPluginKinds) {
    const fs::path root = rank.folder / std::to_string(++kind);
    std::vector<std::pair<fs::path, fs::path>> pairs;
    {
      Trained run(rank, options);
      const hooks::WeightAverage average(run.plugin, 0.5);
      const at::Tensor own = at::zeros({1 << 18});
      run.plugin.add_state("own", {[&] {
                                     return StateDict{{{"t", own}}};
                                   },
                                   {},
                                   [](const StateDict&) {}});
      for (int step = 0; step < 3; ++step) {
        run.train();
        const fs::path expected = run.plugin.save(root / "blocking");
        pairs.emplace_back(run.plugin.save(root / "background", {.background = true}), expected);
        own.add_(1);
      }
      run.train();
    }
    rank.world().barrier();
    for (const auto& [saved, expected] : pairs) {
      // It has the other files' checksums.
      EXPECT_EQ(bytes_in(saved / "manifest.json"), bytes_in(expected / "manifest.json"));
      EXPECT_EQ(read_saved_weights(saved).tensors.size(), 6);
    }
  }
}

RANKS_TEST(Saves, AFailureInTheBackgroundReachesAllRanksOnce) {
  Trained run(rank);
  const fs::path blocked = rank.folder / "file";
  std::ofstream(blocked) << "in the way";
  const std::vector<std::function<void()>> calls{[&] { run.train(100000); },
                                                 [&] { run.plugin.wait_for_save(); },
                                                 [&] { run.plugin.save(rank.folder); },
                                                 [&] { run.plugin.resume(rank.folder); },
                                                 [&] { run.plugin.join(); },
                                                 [&] { run.plugin.detach(); }};
  for (const auto& call : calls) {
    run.plugin.save(blocked, {.background = true});
    EXPECT_THAT(thrown<CheckpointError>(call), mentions("a background save failed", "file"));
    run.train();
    run.plugin.wait_for_save();
  }
  expect_replicas_equal(rank.world(), {run.weights()});
  Trained(rank).plugin.save(blocked, {.background = true});
  if (rank.number == 0) EXPECT_THAT(rank.log(), mentions("no later call reported it"));
}

RANKS_TEST(Saves, AShardedOneThatFailsLeavesTheRanksTogether) {
  Trained run(rank, kPluginKinds.back());
  run.train();
  std::ofstream(rank.folder / "file") << "in the way";
  EXPECT_THROW(run.plugin.save(rank.folder / "file"), CheckpointError);
  const at::Tensor expected = run.weights();
  Trained resumed(rank);
  resumed.plugin.load(run.plugin.save(rank.folder));
  EXPECT_TRUE(resumed.weights().equal(expected));
}

/// Saves every second step up to 6.
void save_three(Rank& rank) {
  Trained run(rank);
  for (int k = 0; k < 3; ++k) {
    run.train(2);
    run.plugin.save(rank.folder, {.metric = 1.0 / (1 + k)});
  }
}

RANKS_TEST(History, AMisfitIsThrownAndNotPassedOver) {
  for (const int layers : {3, 4}) {
    Net net(layers);
    const auto optimizer = make_adam(net.parameters());
    Plugin plugin(rank.world(), net, *optimizer);
    plugin.save(rank.folder / c10::str(layers));
  }
  rank.world().on_main(
      [&] { fs::rename(rank.folder / "4/step-00000000", rank.folder / "3/step-00000002"); });
  EXPECT_THAT(thrown<CheckpointError>([&] { Trained(rank).plugin.resume(rank.folder / "3"); }),
              mentions("step-00000002", "'b3'"));
}

RANKS_TEST(History, AReadErrorIsTriedAgainAndThenThrown, .sizes = {1}) {
  save_three(rank);
  const fs::path file = rank.folder / "step-00000006/model.safetensors";
  fs::rename(file, rank.folder / "aside");
  // A link to itself cannot be opened, even by root.
  fs::create_symlink(file, file);
  Trained run(rank);
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.resume(rank.folder); }),
              mentions("step-00000006", "symbolic links"));
  const std::jthread mender([&] {
    std::this_thread::sleep_for(Seconds(0.1));
    fs::rename(rank.folder / "aside", file);
  });
  run.plugin.resume(rank.folder);
  EXPECT_EQ(run.plugin.steps(), 6);

  std::ofstream(rank.folder / "step-00000006/manifest.json")
      << R"({"format": "lockstep-checkpoint", "version": 4})";
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.resume(rank.folder); }),
              mentions("a newer Lockstep"));
}

RANKS_TEST(History, IsOneLineAndLosesNothing) {
  save_three(rank);
  const auto step = [&](int number) { return rank.folder / c10::str("step-0000000", number); };
  const auto expect_line = [&](const auto&... steps) {
    EXPECT_THAT(list_saved(rank.folder), ElementsAre(step(steps)...));
    rank.world().barrier();
  };
  Trained run(rank, {.opt_level = OptLevel::O1});
  run.plugin.load(step(2));
  expect_line(6, 4, 2);
  run.train(3);
  run.plugin.save(rank.folder);
  EXPECT_EQ(best_saved(rank.folder), step(2));
  expect_line(5, 2);
  EXPECT_EQ(Trained(rank).plugin.resume(rank.folder), step(5));
  run.train();
  run.plugin.save(rank.folder, {.keep_last = 1});
  expect_line(6, 2);
  EXPECT_NO_THROW(read_saved_weights(step(6) += ".kept-1"));

  // Going on from an abandoned one abandons the other line in turn.
  run.plugin.load(step(4));
  run.train(3);
  run.plugin.save(rank.folder);
  expect_line(7, 2);
  run.plugin.detach();
  Trained fresh(rank);
  fresh.train(8);
  fresh.plugin.save(rank.folder);
  expect_line(8);
}

RANKS_TEST(Pace, ARankThatIsAlwaysLateIsLoggedOnce, .sizes = {3}) {
  Trained run(rank);
  for (int step = 0; step < 110; ++step) {
    if (rank.number == 2) std::this_thread::sleep_for(Seconds(0.05));
    if (rank.number == 1 && step == 3) std::this_thread::sleep_for(Seconds(1));
    run.train();
  }
  const auto waits = rank.world().all_gather(at::scalar_tensor(rank.world().waited().count()));
  EXPECT_EQ(at::stack(waits).argmin().item<int>(), 2);
  if (rank.number != 0) return;
  const std::string log = rank.log();
  EXPECT_THAT(log, mentions("rank 2 has kept the others waiting"));
  EXPECT_EQ(log.find("has kept"), log.rfind("has kept"));
}

RANKS_TEST(Saves, AHookThatThrowsBeforeItsCollectiveFailsAShardedSaveOnAllRanks,
           .deadline_seconds = 60) {
  Trained run(rank, {.opt_level = OptLevel::O2, .shard_optimizer = true});
  const auto save = [&] {
    if (rank.number == 0) throw std::runtime_error("out of tea");
    rank.world().barrier();
    return StateDict();
  };
  run.plugin.add_state("host", {save, {}, [](const StateDict&) {}});
  for (const bool background : {false, true}) {
    run.train();
    EXPECT_THAT(thrown<Error>([&] { run.plugin.save(rank.folder, {.background = background}); }),
                mentions("out of tea"));
  }
}

CPU_TEST(Saves, ALackOfItAnywhereInAShardedSaveIsNamedOnAllRanks, .sizes = {3},
         .deadline_seconds = 400) {
  const int stride = std::getenv("LOCKSTEP_SLOW_TESTS") != nullptr ? 1 : 13;
  for (const auto& [victim, background] : {std::pair{0, false}, {0, true}, {2, false}}) {
    int allowed = 0;
    for (bool struck = true; struck; allowed += stride) {
      SCOPED_TRACE(c10::str("rank ", victim, ", background ", background, ", tensor ", allowed));
      std::string message;
      {
        Trained run(rank, {.opt_level = OptLevel::O2, .shard_optimizer = true});
        run.train();
        try {
          {
            const Shortage shortage(rank.number == victim ? allowed : INT_MAX, /*once=*/true);
            const Scope note([&] { struck = shortage.struck(); });
            run.plugin.save(rank.folder, {.background = background});
            run.plugin.wait_for_save();
          }
          // The others may have finished by the time that the victim fails.
          rank.world().barrier();
        } catch (const std::exception& error) {
          message = error.what();
        }
      }
      rank.leave();
      struck = rank.world().mean(struck ? 1.0 : 0.0) > 0;
      // A background save that cannot have its copy becomes a blocking one.
      if (!background || !message.empty())
        EXPECT_THAT(message, struck ? testing::Matcher<std::string>(mentions("bad_alloc")) : "");
    }
    EXPECT_GT(allowed, 26);
  }
}

}  // namespace
}  // namespace lockstep::test
