#include <lockstep/plugin/saved.h>

#include <csignal>
#include <fstream>

#include "output/console.h"
#include "process.h"
#include "random.h"

namespace lockstep::vocoder {
namespace {

class Resume : public Program {
 protected:
  int64_t logged_steps() const {
    return std::ranges::count(contents(folder / "run/metrics.jsonl"), '\n');
  }

  void expect_same_as_whole() const {
    EXPECT_EQ(contents(folder / "run/metrics.jsonl"), contents(folder / "whole/metrics.jsonl"));
    EXPECT_EQ(contents(folder / "run/validation.jsonl"),
              contents(folder / "whole/validation.jsonl"));
    EXPECT_TRUE(last_weights("run") == last_weights("whole"));
  }

  const std::string train = "train" + kQuick + "--batch-size 3 --warmup 9 --average-decay 0.9 ";
};

TEST_F(Resume, ARestartIsToldByTheLaunchAndNotByACount) {
  // Whether the run in the folder was kept.
  const auto goes_on = [&](const std::string& variables) {
    const Outcome outcome = Process(folder, "env " + variables + " " +
                                                command(train + "--steps 2 --out run --overwrite"))
                                .wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_EQ(logged_steps(), 2);
    return outcome.out.find("resuming from") != std::string::npos;
  };
  const auto agent = [](const char* name, int attempt) {
    return c10::str("TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=", attempt,
                    " TORCHELASTIC_ERROR_FILE=/logs/", name, "/attempt_", attempt, "/0/error.json");
  };
  EXPECT_FALSE(goes_on(agent("first", 0)));
  EXPECT_TRUE(goes_on(agent("first", 0))) << "a node has joined";
  EXPECT_FALSE(goes_on(agent("second", 1))) << "its first attempt died while it started";
  EXPECT_TRUE(goes_on(agent("second", 2)));
  EXPECT_FALSE(goes_on("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1"));
  EXPECT_FALSE(goes_on("SLURM_JOB_ID=7")) << "another command in the same allocation";
  EXPECT_TRUE(goes_on("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=1"));
  succeed(train + "--steps 2 --out run --resume");
  EXPECT_TRUE(goes_on("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=2")) << "it was resumed in between";
  fs::remove(folder / "run/.launches");
  EXPECT_TRUE(goes_on("SLURM_JOB_ID=7 SLURM_RESTART_COUNT=3")) << "an earlier release began it";
  for (int line = 0; line < 2; ++line) {
    EXPECT_FALSE(goes_on("LOCKSTEP_RUN_ID='lockstep-run a' LOCKSTEP_RESTART_COUNT=0"));
  }
}

TEST_F(Resume, OverwriteSurvivesADeathDuringStartUpAndHappensOnlyOnce) {
  succeed(train + "--steps 9 --out run");
  // Attempt 0 fails before it begins, and attempt 1 after it has trained.
  std::ofstream(folder / "rank")
      << "[ $LOCKSTEP_RESTART_COUNT = 0 ] && exit 1\n"
      << '(' << command(train + "--out run --overwrite --steps $((2 * LOCKSTEP_RESTART_COUNT))")
      << ") && [ $LOCKSTEP_RESTART_COUNT = 2 ]\n";
  const Outcome outcome =
      Process(folder, "'" LOCKSTEP_RUN "' -n 2 --max-restarts 2 sh rank").wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("resuming from [^\n]*step-00000002"));
  EXPECT_EQ(logged_steps(), 4);
}

TEST_F(Resume, AfterAStopRequestGivesTheUninterruptedRun) {
  const std::string options = train + "--opt-level O2 --dtype fp16 --steps 80 --shard-optimizer ";
  succeed(options + "--out whole", 2);
  Process first(folder, command(options + "--out run", "-n 2"));
  ASSERT_TRUE(first.wait_until([&] { return logged_steps() >= 3; })) << first.wait();
  first.signal(SIGTERM);
  const Outcome stopped = first.wait();
  EXPECT_EQ(stopped.status, 0) << stopped;
  EXPECT_THAT(stopped.out, HasSubstr(c10::str("stopped at step ", logged_steps())));

  succeed("train --device cpu --out run --resume", 2);
  expect_same_as_whole();
}

TEST_F(Resume, PassesOverADamagedCheckpointAndLogsEachStepOnce) {
  const std::string options = train + "--steps 12 --save-every 4 --validate-every 5 ";
  succeed(options + "--out whole");
  fs::copy(folder / "whole", folder / "run", fs::copy_options::recursive);
  fs::resize_file(folder / "run/checkpoints/step-00000012/model.safetensors", 100);
  std::ofstream(folder / "run/metrics.jsonl", std::ios::app) << R"({"step": 13, "lo)";
  EXPECT_THAT(succeed(options + "--out run --resume").errors, HasSubstr("step-00000012"));
  expect_same_as_whole();

  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  const Outcome read =
      Process(folder, "\"$LOCKSTEP_PYTHON\" '" VOCODER_TEST_DIR "/tensorboard_peer.py' run").wait();
  EXPECT_EQ(read.status, 0) << read;
}

TEST_F(Resume, NoLineOfALogIsLost) {
  succeed(train + "--steps 6 --out run");
  const std::string log = contents(folder / "run/metrics.jsonl");
  const std::string resume = "train --device cpu --out run --resume --steps ";
  fs::rename(folder / "run/checkpoints", folder / "away");
  fs::create_symlink(folder / "disk/checkpoints", folder / "run/checkpoints");
  expect_refused(resume + "8", "disk/checkpoints, which is not there", 2);
  EXPECT_EQ(contents(folder / "run/metrics.jsonl"), log);

  fs::create_directory(folder / "disk");
  fs::rename(folder / "away", folder / "disk/checkpoints");
  const size_t second = log.find('\n') + 1;
  put("run/metrics.jsonl", std::string(log).replace(second, 5, "?????"));
  EXPECT_THAT(succeed(resume + "8").errors, HasSubstr("1 damaged line"));
  EXPECT_THAT(column("run/metrics.jsonl", "step"), ElementsAre(1, 3, 4, 5, 6, 7, 8));
  const std::string damaged = contents(folder / "run/metrics.jsonl.dropped");
  EXPECT_THAT(damaged, ::testing::StartsWith("?????"));

  const std::string rest = contents(folder / "run/metrics.jsonl");
  fs::remove(folder / "run/checkpoints");
  EXPECT_THAT(succeed(resume + "1").errors, HasSubstr("moved all lines"));
  EXPECT_EQ(contents(folder / "run/metrics.jsonl.dropped"), damaged + rest);
}

TEST_F(Resume, ARunFollowsItsFolderWhenThatIsRenamed) {
  const std::string options = train + "--steps 60 --save-every 1 --sample-every 30 ";
  succeed(options + "--out whole", 2);
  Process going(folder, command(options + "--out run", "-n 2"));
  const auto lines = [&](const char* name) {
    return std::ranges::count(contents(folder / name / "metrics.jsonl"), '\n');
  };
  ASSERT_TRUE(going.wait_until([&] { return lines("run") >= 3; })) << going.wait();
  fs::rename(folder / "run", folder / "moved");
  const Outcome outcome = going.wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("moved/checkpoints/step-00000060"));
  ASSERT_FALSE(fs::exists(folder / "run"));
  fs::rename(folder / "moved", folder / "run");
  expect_same_as_whole();
}

TEST_F(Resume, ARunWhoseFolderIsDeletedSavesAndStops) {
  Process going(folder, command(train + "--steps 1000000 --validate-every 200 --out run"));
  ASSERT_TRUE(going.wait_until([&] { return logged_steps() >= 1; })) << going.wait();
  going.signal(SIGSTOP);
  fs::remove_all(folder / "run");
  going.signal(SIGCONT);
  const Outcome outcome = going.wait();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.errors, HasSubstr("folder was deleted"));
  EXPECT_THAT(succeed("train --device cpu --resume --steps 1 --out run").out,
              HasSubstr("already at step"));
}

TEST_F(Resume, ALogThatAnEditorReplacesGoesOn) {
  Process going(folder, command(train + "--steps 60 --out run"));
  ASSERT_TRUE(going.wait_until([&] { return logged_steps() >= 1; })) << going.wait();
  fs::rename(put("edited", ""), folder / "run/metrics.jsonl");
  ASSERT_EQ(going.wait().status, 0);
  EXPECT_THAT(column("run/metrics.jsonl", "step"), ::testing::Contains(60));
}

// The folder holds the first 3 steps of the run whose losses these are. Never write it again.
TEST_F(Resume, GoesOnFromARunOfFormatVersion1) {
  fs::copy(VOCODER_TEST_DIR "/version-1", folder / "run", fs::copy_options::recursive);
  // That run took no notice of such a file, and still must not.
  put("clips/0.npy", "no mel");
  succeed(
      "synthesize --device cpu --checkpoint run --best --average --input clips/8.wav --out a.wav");
  succeed("train --device cpu --out run --resume --steps 6", 2);
  EXPECT_THAT(column("run/metrics.jsonl", "loss"),
              ::testing::Pointwise(::testing::DoubleNear(1e-4), {-0.644672, -0.362424, -0.649155,
                                                                 0.122311, -0.447659, -0.643329}));
}

TEST_F(Resume, GoesOnWithOtherRanksButNotWithOtherData) {
  succeed(train + "--steps 10 --out whole", 2);
  succeed(train + "--steps 4 --out run --shard-optimizer", 3);
  succeed(train + "--steps 10 --out run --resume --shard-optimizer=false");
  EXPECT_THAT(
      column("run/metrics.jsonl", "loss"),
      ::testing::Pointwise(::testing::DoubleNear(1e-4), column("whole/metrics.jsonl", "loss")));

  fs::remove(folder / "clips/3.wav");
  const Outcome refused = run(train + "--steps 12 --out run --resume");
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.errors, HasSubstr("other clips"));
  EXPECT_EQ(logged_steps(), 10);
}

TEST_F(Resume, WithSharesOtherRanksAndShardingChangeNoBit) {
  const std::string options = train + "--shares 3 --accumulate 2 --opt-level O2 --prior spectrum ";
  succeed(options + "--steps 8 --out whole");
  succeed(options + "--steps 8 --save-every 4 --out run --shard-gradients", 3);
  expect_same_as_whole();
  fs::remove_all(folder / "run/checkpoints/step-00000008");
  succeed("train --device cpu --out run --resume --shard-gradients=false --recompute", 2);
  expect_same_as_whole();
}

TEST_F(Resume, IsRefusedWhileTheRunIsStillGoing) {
  Process first(folder, command(train + "--steps 1000000 --out run"));
  ASSERT_TRUE(first.wait_until([&] { return logged_steps() >= 1; })) << first.wait();
  first.signal(SIGSTOP);
  EXPECT_THAT(run(train + "--out run --resume").errors, HasSubstr("another run is writing"));
}

TEST_F(Resume, FailedReportsAndAClosedOutputDoNotEndARun) {
  fs::create_directories(folder / "run/report.html");
  put("run/tensorboard", "in the way");
  const Outcome outcome =
      Process(folder, "bash -c \"set -o pipefail; " +
                          command(train + "--steps 4 --out run", "-n 2") + " | true\"")
          .wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.errors,
              ::testing::AllOf(HasSubstr("without TensorBoard"), HasSubstr("no report")));
  EXPECT_EQ(list_saved(folder / "run/checkpoints").at(0).filename(), "step-00000004");
}

/// With sharded state, which goes back to the last periodic save, and without, which is rescued.
/// With shares, each start has from 1 to 4 ranks.
class Kills : public Resume, public ::testing::WithParamInterface<const char*> {};
INSTANTIATE_TEST_SUITE_P(Resume, Kills,
                         ::testing::Values("--shard-optimizer --save-every 2", "--save-every 25",
                                           "--save-every 25 --shares 4"));

// LOCKSTEP_SOAK_KILLS=100 makes this the full soak.
TEST_P(Kills, AtRandomMomentsChangeNothing) {
  const char* wanted = std::getenv("LOCKSTEP_SOAK_KILLS");
  const int kills = wanted != nullptr ? std::stoi(wanted) : 3;
  const std::string options =
      train + c10::str(GetParam(), " --opt-level O2 --validate-every 7 --sample-every 11 --steps ",
                       10 * kills + 40);
  Stopwatch watch;
  succeed(options + " --out whole", 2);
  const double step_seconds = watch.lap() / (10 * kills + 40);

  const bool is_elastic = options.find("--shares") != std::string::npos;
  Random random(kills);
  int64_t size = 2;
  const auto start = [&] {
    if (is_elastic) size = 1 + random.below(4);
    return std::make_unique<Process>(
        folder, command(options + " --out run --resume",
                        c10::str("-n ", size, " --max-restarts ", is_elastic ? 0 : 1000)));
  };
  auto launcher = start();
  for (int kill = 0; kill < kills; ++kill) {
    // Most kills wait for new progress, and then for a part of a step; the rest hit the start-up.
    const bool at_start = random.below(5) == 0;
    const int64_t target = at_start ? 0 : logged_steps() + 1 + random.below(8);
    std::vector<pid_t> ranks;
    ASSERT_TRUE(launcher->wait_until([&] {
      return logged_steps() >= target && std::ssize(ranks = launcher->ranks()) == size;
    })) << launcher->wait();
    const int64_t reached = logged_steps();
    const double delay = random.uniform() * (at_start ? 1.5 : 2 * step_seconds);
    watch.lap();
    launcher->wait_until([&] { return watch.seconds() > delay || logged_steps() > reached + 2; });

    if (const int64_t victim = random.below(size + 1); victim < size) {
      ASSERT_EQ(::kill(ranks[victim], SIGKILL), 0);
      launcher->wait_until(
          [&] { return std::ranges::find_first_of(ranks, launcher->ranks()) == ranks.end(); });
      if (!is_elastic) continue;
      launcher->wait();
    }
    launcher.reset();
    launcher = start();
  }
  const Outcome outcome = launcher->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  expect_same_as_whole();
  EXPECT_THAT(contents(folder / "whole/report.html"), HasSubstr("Waiting for other ranks"));
}

}  // namespace
}  // namespace lockstep::vocoder
