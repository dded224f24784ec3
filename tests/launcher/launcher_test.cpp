// The launcher alone, with shell commands as ranks.
#include <lockstep/ddp/launch.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "shell.h"

namespace lockstep::shell_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::UnorderedElementsAre;

class Launcher : public InShell {
 protected:
  // Expects that the `count` processes listed in the file "pids" end within a moment.
  void expect_all_gone(size_t count) const {
    const auto pids = lines_in(text_of("pids"));
    EXPECT_EQ(pids.size(), count);
    for (const std::string& pid : pids) {
      const auto lives = [&] {
        const std::string status = text_of("/proc/" + pid + "/stat");
        return !status.empty() && status.find(") Z ") == std::string::npos;
      };
      for (int tries = 0; tries < 500 && lives(); ++tries) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      EXPECT_FALSE(lives()) << pid;
    }
  }
};

TEST_F(Launcher, GivesEachRankItsPlaceAndItsArguments) {
  const Transcript result = run(R"sh(
    export TORCHELASTIC_USE_AGENT_STORE=True RANK=9
    echo input | lockstep-run -n 3 -- sh -c '
      echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR "$1" $TORCHELASTIC_USE_AGENT_STORE $(cat)
      echo $MASTER_PORT >>ports' sh 'a  -n')sh");
  EXPECT_EQ(result.status, 0);
  EXPECT_THAT(lines_in(result.out),
              UnorderedElementsAre("0 0 3 127.0.0.1 a  -n input", "1 1 3 127.0.0.1 a  -n",
                                   "2 2 3 127.0.0.1 a  -n"));
  const auto ports = lines_in(text_of("ports"));
  EXPECT_THAT(ports, ElementsAre(ports.at(0), ports.at(0), ports.at(0)));
  EXPECT_EQ(result.err, "");
}

TEST_F(Launcher, DividesTheCoresUnlessTold) {
  const auto threads = lines_in(run(R"sh(
    unset OMP_NUM_THREADS
    show='[ $RANK != 0 ] || echo $OMP_NUM_THREADS'
    nproc
    for ranks in 1 2 5; do lockstep-run -n $ranks sh -c "$show"; done
    OMP_NUM_THREADS=7 lockstep-run -n 2 sh -c "$show")sh")
                                    .out);
  ASSERT_EQ(threads.size(), 5);
  const int cores = std::stoi(threads[1]);
  EXPECT_LE(cores, std::stoi(threads[0]));
  EXPECT_EQ(std::stoi(threads[2]), std::max(1, cores / 2));
  EXPECT_EQ(std::stoi(threads[3]), std::max(1, cores / 5));
  EXPECT_EQ(threads[4], "7");
}

TEST_F(Launcher, PassesOnEveryLineWholeAndInOrder) {
  const Transcript result = run("lockstep-run -n 2 sh -c 'seq 20000 >&2; printf last >&2'");
  int seen[2] = {0, 0};
  for (const std::string& line : lines_in(result.err)) {
    const int rank = line.starts_with("[rank 1] ");
    const int number = ++seen[rank];
    ASSERT_EQ(line, "[rank " + std::to_string(rank) + "] " +
                        (number > 20000 ? "last" : std::to_string(number)));
  }
  EXPECT_THAT(seen, ElementsAre(20001, 20001));
}

TEST_F(Launcher, F5NamesTheSignalAndEndsTheRest) {
  const Transcript result = run(R"sh(
    lockstep-run -n 3 --grace 1 bash -c '
      trap "" TERM; sleep 600 & echo $! >>pids; echo $$ >>pids
      until [ $(wc -l <pids) = 6 ]; do sleep 0.02; done
      [ $RANK = 1 ] && kill -KILL $$
      wait')sh");
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(lines_in(result.err),
              ElementsAre(AllOf(HasSubstr("rank 1 was killed by SIGKILL"), HasSubstr("memory"))));
  expect_all_gone(6);
}

TEST_F(Launcher, F7ShowsTheCauseFirstEvenWhenItIsSlowest) {
  const Transcript result = run(R"sh(
    lockstep-run -n 3 bash -c '
      if [ $RANK = 2 ]; then sleep 1; echo "out of tea" >&2; exit 7; fi
      echo "cause 2" >&$LOCKSTEP_NOTICE_FD; echo "rank 2 is gone" >&2; exit 1')sh");
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(lines_in(result.err),
              ElementsAre("[rank 2] out of tea", "lockstep-run: rank 2 exited with status 7",
                          "[rank 0] rank 2 is gone"));
}

TEST_F(Launcher, SparesARankForAsLongAsItAsks) {
  const Transcript result = run(R"sh(
    lockstep-run -n 3 --grace 1 bash -c '
      [ $RANK = 0 ] && exit 1
      echo "wait $RANK 5" >&$LOCKSTEP_NOTICE_FD; sleep $((RANK == 1 ? 3 : 600)); echo saved')sh",
                                30);
  EXPECT_EQ(result.status, 1);
  EXPECT_EQ(result.out, "saved\n");
}

TEST_F(Launcher, LetsTheLastRankPauseAndWorkOn) {
  const Transcript result = run(R"sh(
    lockstep-run -n 2 --grace 2 bash -c '
      [ $RANK = 1 ] && exit
      (sleep 0.5; kill -CONT $$) & sleep 0.2; kill -STOP $$; sleep 3')sh");
  EXPECT_EQ(result.status, 0) << result.err;
}

TEST_F(Launcher, EndsAFrozenRank) {
  const Transcript result = run(R"sh(
    lockstep-run -n 2 --grace 1 bash -c '
      echo $$ >>pids
      [ $RANK = 0 ] && kill -STOP $$
      echo "cause 0" >&$LOCKSTEP_NOTICE_FD; exit 1')sh");
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("rank 0 did not respond"));
  expect_all_gone(2);
}

TEST_F(Launcher, SaysThatAllRanksAreFrozenAndRestartsThem) {
  // Rank 1's program is inside a shell.
  const Transcript result = run(R"sh(
    LOCKSTEP_HEARTBEAT_SECONDS=1 lockstep-run -n 2 --max-restarts 1 bash -c '
      [ $LOCKSTEP_RESTART_COUNT = 1 ] && exit
      echo $$ >>pids
      if [ $RANK = 0 ]; then kill -STOP $$; else sh -c "kill -STOP \$\$"; fi; exit 0')sh",
                                30);
  EXPECT_EQ(result.status, 0);
  EXPECT_THAT(result.err, AllOf(HasSubstr("all ranks have been frozen"), HasSubstr("restart 1")));
  expect_all_gone(2);
}

TEST_F(Launcher, ARestartKeepsTheRunsNameAndGetsANewSecret) {
  const Transcript result = run(R"sh(
    lockstep-run -n 2 --max-restarts 1 sh -c '
      echo $LOCKSTEP_RUN_ID >>names; echo $LOCKSTEP_SECRET >>secrets; [ $LOCKSTEP_RESTART_COUNT = 1 ]')sh");
  EXPECT_THAT(lines_in(text_of("names")), ::testing::Each(lines_in(text_of("names")).at(3)));
  const auto secrets = lines_in(text_of("secrets"));
  EXPECT_THAT(secrets, ElementsAre(secrets.at(0), secrets[0], Not(secrets[0]), secrets.at(2)));
  EXPECT_GE(secrets[0].size(), 32);
  EXPECT_THAT(result.err, Not(HasSubstr(secrets[0])));
}

TEST_F(Launcher, BadInputIsOneMessageAndIsNotRestarted) {
  const Transcript result = run(R"sh(
    lockstep-run -n 3 --max-restarts 2 sh -c 'echo run; echo "no such file" >&2; sleep 0.1; exit 2'
  )sh");
  EXPECT_EQ(result.status, 2);
  EXPECT_EQ(lines_in(result.out).size(), 3);
  EXPECT_THAT(lines_in(result.err), ElementsAre(HasSubstr("] no such file")));
}

TEST_F(Launcher, BadInputIsOneMessageWhenTheLastToSayItEndsFirst) {
  const Transcript result = run(R"sh(
    lockstep-run -n 2 sh -c 'sleep 0.$((RANK * 3)); echo "no such file" >&2; sleep $((1 - RANK)); exit 2'
  )sh");
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(lines_in(result.err), ElementsAre(HasSubstr("] no such file")));
}

TEST_F(Launcher, RestartsAllRanksUpToTheLimit) {
  const std::string ranks =
      " sh -c 'echo $LOCKSTEP_RESTART_COUNT; [ $RANK = 0 -o $LOCKSTEP_RESTART_COUNT = 2 ]'";
  const Transcript enough = run("lockstep-run -n 2 --max-restarts 5" + ranks);
  EXPECT_EQ(enough.status, 0);
  EXPECT_THAT(lines_in(enough.out), ElementsAre("0", "0", "1", "1", "2", "2"));
  const Transcript too_few = run("lockstep-run -n 2 --max-restarts=1" + ranks);
  EXPECT_EQ(too_few.status, 1);
  EXPECT_THAT(lines_in(too_few.out), ElementsAre("0", "0", "1", "1"));
}

TEST_F(Launcher, LeavesOutAGpuThatKeepsFailingWhileEnoughRemain) {
  std::ofstream(folder / "rank") << R"sh(
    [ $RANK = 0 ] && echo $WORLD_SIZE:$CUDA_VISIBLE_DEVICES
    gpu=$(echo $CUDA_VISIBLE_DEVICES | cut -d , -f $((RANK + 1)))
    [ $gpu != 5 ])sh";
  const std::string start = "CUDA_VISIBLE_DEVICES=4,5,7 lockstep-run -n 3 --min-ranks ";
  const Transcript enough = run(start + "2 sh rank");
  EXPECT_EQ(enough.status, 0);
  EXPECT_THAT(lines_in(enough.out), ElementsAre("3:4,5,7", "3:4,5,7", "2:4,7"));
  const Transcript too_few = run(start + "3 --max-restarts 3 sh rank");
  EXPECT_EQ(too_few.status, 1);
  EXPECT_THAT(lines_in(too_few.out), AllOf(::testing::SizeIs(4), ::testing::Each("3:4,5,7")));
  EXPECT_EQ(run(start + "4 true").status, 2);
}

TEST_F(Launcher, GivesEachStartItsOwnRunId) {
  const std::string start = "lockstep-run -n 2 sh -c 'echo $LOCKSTEP_RUN_ID'; ";
  const auto ids = lines_in(run(start + start).out);
  ASSERT_EQ(ids.size(), 4);
  EXPECT_EQ(ids[0], ids[1]);
  EXPECT_NE(ids[1], ids[2]);
  EXPECT_EQ(ids[2], ids[3]);
}

TEST_F(Launcher, ForwardsAStopOnceAndWaitsForTheSave) {
  for (const std::string signal : {"INT", "TERM", "HUP"}) {
    const Transcript result = run("signal=" + signal + R"sh(
      rm -f up*
      env --default-signal=HUP lockstep-run -n 2 --grace 0 --max-restarts 1 bash -c '
        trap "sleep 0.3; echo saved; exit 0" INT TERM
        touch up$RANK; sleep 600 & wait' &
      await test -f up0 -a -f up1
      kill -$signal $!; sleep 0.1; kill -$signal $!; wait $!)sh");
    EXPECT_EQ(result.status, 0) << signal;
    EXPECT_EQ(result.out, "saved\nsaved\n") << signal;
  }
}

TEST_F(Launcher, ASecondSignalKills) {
  const Transcript result = run(R"sh(
    lockstep-run -n 1 --max-restarts 3 bash -c 'trap "" TERM; echo $$ >>pids; exec sleep 600' &
    await test -s pids
    kill $!; await grep -q "second signal" err; sleep 1.2; kill $!; wait $!)sh");
  EXPECT_EQ(result.status, 128 + SIGTERM);
  EXPECT_THAT(result.err, Not(HasSubstr("memory")));
  expect_all_gone(1);
}

TEST_F(Launcher, SuspendsAndContinuesWithItsRanks) {
  const Transcript result = run(R"sh(
    lockstep-run -n 1 sh -c 'echo $$ >pids; exec sleep 600' &
    await test -s pids
    kill -TSTP $!; await grep -q ') T ' /proc/$!/stat; await grep -q ') T ' /proc/$(cat pids)/stat
    kill -CONT $!; await grep -q ') S ' /proc/$(cat pids)/stat
    kill $!; wait $!)sh",
                                20);
  EXPECT_EQ(result.status, 128 + SIGTERM);
}

TEST_F(Launcher, LeavesNothingBehindOnSuccessOrWhenKilled) {
  EXPECT_EQ(run("lockstep-run -n 2 sh -c 'sleep 600 & echo $! >>pids'").status, 0);
  expect_all_gone(2);
  run(R"sh(
    rm pids
    lockstep-run -n 2 sh -c 'sleep 600 & echo $! >>pids; echo $$ >>pids; touch up$RANK; wait' &
    await test -f up0 -a -f up1
    kill -KILL $!)sh");
  expect_all_gone(4);
}

TEST_F(Launcher, RefusesBadUsageWithOneLine) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "give the ranks"},
      {"-n", "-n needs a value"},
      {"-n 2", "no program"},
      {"-n 0 true", "from 1 to"},
      {"-n 2x true", "not '2x'"},
      {"-n 99999999999 true", "whole number"},
      {"-n 2 --max-restarts -1 true", "negative"},
      {"-n 2 --fast true", "unknown option --fast"},
      {"-n 2 -- no-such-program", "not in PATH"},
      {"-n 2 -- ./script", "Permission denied"},
  };
  for (const auto& [arguments, cause] : cases) {
    const Transcript result = run("lockstep-run " + arguments);
    EXPECT_EQ(result.status, 2) << arguments;
    EXPECT_THAT(lines_in(result.err), ElementsAre(HasSubstr(cause)));
  }
  EXPECT_THAT(run("lockstep-run --help").out, HasSubstr("--max-restarts"));
}

TEST_F(Launcher, AsALibraryItRestoresTheHostsSignals) {
  const auto before = std::signal(SIGCHLD, SIG_IGN);
  const int status = ddp::launch(
      {.ranks = 2, .command = {"sh", "-c", "exit $CODE"}, .environment = {{"CODE", "2"}}});
  EXPECT_EQ(std::signal(SIGCHLD, before), SIG_IGN);
  EXPECT_EQ(status, 2);
  EXPECT_THROW(ddp::launch({.command = {"/no/such/program"}}), UsageError);
  EXPECT_EQ(::waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
}

}  // namespace
}  // namespace lockstep::shell_test
