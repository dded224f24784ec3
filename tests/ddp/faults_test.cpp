// Faults end in an error on every live rank. The deadlines are far below the limits that would
// otherwise apply, and the harness fails a rank that never answers.

#include <gtest/gtest-spi.h>
#include <lockstep/ddp/distributed_data_parallel.h>
#include <torch/optim/sgd.h>
#include <torch/version.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "net/socket.h"
#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

using namespace std::chrono_literals;

/// Polls, as a rank does that is busy outside Lockstep.
void busy_until(const std::function<bool()>& done) {
  while (!done()) std::this_thread::sleep_for(20ms);
}

void busy_until_logged(const Rank& rank, const std::string& text) {
  busy_until([&] { return rank.log().find(text) != std::string::npos; });
}

/// Rank 1 makes the `odd` call, and the others the `usual` one.
std::string mismatch(Rank& rank, const std::function<void(bool odd)>& call) {
  rank.world();
  std::string message = thrown<MismatchError>([&] { call(rank.number == 1); });
  EXPECT_EQ(thrown<MismatchError>([&] { rank.world().barrier(); }), message);
  return message;
}

RANKS_TEST(Fault, DifferentCollectives) {
  const auto message = mismatch(rank, [&](bool odd) {
    odd ? rank.world().all_reduce(at::ones({2})) : rank.world().barrier();
  });
  EXPECT_THAT(message, testing::ContainsRegex(
                           rank.size == 2 ? "rank 0: barrier\\(\\) at faults_test.cpp:[0-9]+"
                                          : "ranks 0, 2: barrier"));
  EXPECT_THAT(message, mentions("rank 1: all_reduce(sum of Float [2] on cpu)", "same order"));
  busy_until_logged(rank, "different calls");
}

RANKS_TEST(Fault, DifferentShapesLeaveTheTensorAlone) {
  const at::Tensor values = at::ones({rank.number == 1 ? 2 : 3, rank.number == 1 ? 3 : 2});
  EXPECT_THAT(mismatch(rank, [&](bool) { rank.world().all_reduce(values); }),
              mentions("[2, 3]", "[3, 2]"));
  EXPECT_EQ(values.sum().item<int>(), 6);
}

RANKS_TEST(Fault, DifferentTypes) {
  EXPECT_THAT(mismatch(rank,
                       [&](bool odd) {
                         rank.world().all_gather(at::ones({2}, odd ? c10::kInt : c10::kFloat));
                       }),
              mentions("Int", "Float"));
}

RANKS_TEST(Fault, DifferentOperations) {
  EXPECT_THAT(mismatch(rank,
                       [&](bool odd) {
                         rank.world().all_reduce(at::ones({2}),
                                                 odd ? ReduceOp::max : ReduceOp::sum);
                       }),
              mentions("max of", "sum of"));
}

RANKS_TEST(Fault, DifferentRoots) {
  EXPECT_THAT(mismatch(rank, [&](bool odd) { rank.world().broadcast(at::ones({2}), odd ? 1 : 0); }),
              mentions("from rank 0", "from rank 1"));
}

RANKS_TEST(Fault, DifferentMetricsOfOneShape) {
  const auto message = mismatch(rank, [&](bool odd) {
    if (odd) rank.world().mean(1.0);
    rank.world().mean(2.0);
  });
  EXPECT_THAT(message, mentions("mean([]) at faults_test.cpp", "the same tag"));
}

RANKS_TEST(Fault, LongSectionOutlastsTheStallLimit) {
  rank.options.limits.stall = 1s;
  rank.options.limits.report = 500ms;
  {
    // Declared before the first wait, since a loaded machine may take a second to get here.
    const Scope section = rank.world().long_section("evaluating");
    rank.world().barrier();
    if (rank.number == 0) std::this_thread::sleep_for(3s);
    EXPECT_EQ(rank.world().mean(2.0), 2);
  }
  if (rank.number != 0)
    EXPECT_THAT(rank.log(),
                mentions("waiting for rank 0, which is in the long section 'evaluating'"));
}

RANKS_TEST(Fault, OnMainAndLeavingHaveNoLimit, .sizes = {2}) {
  rank.options.limits.stall = 1500ms;
  rank.world().on_main([] { std::this_thread::sleep_for(3s); });
  if (rank.number == 0) std::this_thread::sleep_for(3s);
  rank.leave();
  EXPECT_EQ(rank.log(), "");
}

RANKS_TEST(Fault, BackEndsKeepNoTimeoutFromTheRendezvous, .sizes = {2}) {
  rank.options.limits.rendezvous = 3s;
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  ddp::DistributedDataParallel ddp(rank.world(), net, optimizer);
  // The other rank waits for this on both groups.
  ddp.backward(during_backward(net.loss(batch(rank.number, 0)), [&] {
    if (rank.number == 1) std::this_thread::sleep_for(4s);
  }));
  EXPECT_TRUE(ddp.step().applied());
}

RANKS_TEST(Fault, LiveRankNeverArrives, .deadline_seconds = 60) {
  rank.options.limits.stall = 2s;
  rank.options.limits.report = 500ms;
  const World& world = rank.world();
  world.mean(1.0, 1, "before the prompt");
  if (rank.number == 1) busy_until_logged(rank, "LOCKSTEP_STALL_SECONDS");
  try {
    world.barrier();
    ADD_FAILURE();
  } catch (const StallError& error) {
    EXPECT_EQ(error.ranks(), std::vector{1});
    EXPECT_THAT(error.what(), mentions("waited 2 s in barrier()", "rank 1, which is alive",
                                       "'before the prompt'"));
  }
  if (rank.number != 1) EXPECT_THAT(rank.log(), mentions("waiting for rank 1"));
}

/// Trains until `victim` is lost half-way through a backward, with buckets in flight.
std::string lose_in_backward(Rank& rank, int victim, int signal) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  ddp::DistributedDataParallel ddp(rank.world(), net, optimizer,
                                   {.distributed = {.bucket_bytes = 1}});
  try {
    for (int step = 0; step < 3; ++step) {
      ddp.backward(net.loss({1, 2}, during_backward(net.layer(0, batch(rank.number, step)), [&] {
                              if (step == 2 && rank.number == victim) rank.die(signal);
                            })));
      ddp.step();
    }
  } catch (const RankLostError& error) {
    EXPECT_EQ(error.ranks(), std::vector{victim});
    EXPECT_EQ(thrown<RankLostError>([&] { ddp.step(); }), error.what());
    return error.what();
  }
  return "training went on";
}

RANKS_TEST(Fault, LastRankIsKilled, .deadline_seconds = 60) {
  rank.options.limits.heartbeat = 600s;
  EXPECT_THAT(lose_in_backward(rank, rank.size - 1, SIGKILL),
              mentions("rank " + std::to_string(rank.size - 1) + " ended"));
}

RANKS_TEST(Fault, MainRankIsKilled, .deadline_seconds = 60) {
  rank.options.limits.heartbeat = 600s;
  EXPECT_THAT(lose_in_backward(rank, 0, SIGKILL), mentions("rank 0 ended"));
}

// Only a rare race makes a write meet a dead peer, so this raises its signal in each thread.
// Older versions of LibTorch do not name them all.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
RANKS_TEST(Fault, SigpipeInABackEndsThreadEndsNothing, .sizes = {2}) {
  rank.world().barrier();
  int signalled = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (!name.starts_with("pt_gloo") && !name.starts_with("pt_tcpstore")) continue;
    signalled += tgkill(getpid(), std::stoi(task.path().filename()), SIGPIPE) == 0 ? 1 : 0;
  }
  EXPECT_GT(signalled, 0);
  EXPECT_EQ(rank.world().mean(2.0 * rank.number), 1);
}
#endif

RANKS_TEST(Fault, RankIsFrozen, .deadline_seconds = 60) {
  rank.options.limits.heartbeat = 2s;
  EXPECT_THAT(lose_in_backward(rank, 1, SIGSTOP), mentions("rank 1 sent no heartbeat for 2 s"));
}

RANKS_TEST(Fault, MainRankIsFrozen, .deadline_seconds = 60) {
  rank.options.limits.heartbeat = 2s;
  EXPECT_THAT(lose_in_backward(rank, 0, SIGSTOP), mentions("rank 0 sent no heartbeat for 2 s"));
}

RANKS_TEST(Fault, BusyRankLogsTheLossAndThrowsFromItsNextCall, .deadline_seconds = 60) {
  rank.world().barrier();
  if (rank.number == 1) rank.die(SIGKILL);
  busy_until_logged(rank, "rank 1 ended");
  EXPECT_THAT(thrown<RankLostError>([&] { rank.world().barrier(); }), mentions("rank 1 ended"));
}

RANKS_TEST(Fault, OneRankThrows, .deadline_seconds = 60) {
  const auto run = [&] {
    const World world(rank.options);
    world.barrier();
    if (rank.number == 1) throw std::runtime_error("bad file");
    world.barrier();
  };
  if (rank.number == 1) {
    EXPECT_EQ(thrown<std::runtime_error>(run), "bad file");
  } else {
    EXPECT_THAT(thrown<RankLostError>(run),
                mentions("rank 1 left the world because of an exception"));
  }
}

RANKS_TEST(Rendezvous, RankNeverStarts, .sizes = {3}) {
  rank.options.limits.rendezvous = 2s;
  if (rank.number == 2) return;
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("rank 2 did not reach 127.0.0.1:", "within 2 s"));
}

RANKS_TEST(Rendezvous, MainRankNeverStarts, .sizes = {2}) {
  rank.options.limits.rendezvous = 300ms;
  if (rank.number == 0) return;
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("rank 0 could not be reached", "refused"));
}

RANKS_TEST(Rendezvous, PortIsTaken, .sizes = {1}) {
  const auto squatter = detail::listen_on("127.0.0.1", rank.options.port);
  rank.options.size = 2;
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions(std::to_string(rank.options.port), "already in use", "MASTER_PORT"));
  rank.options.rank = 1;
  rank.options.limits.rendezvous = 100ms;
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("does not answer as rank 0"));
}

RANKS_TEST(Rendezvous, RankIsDuplicated, .sizes = {3}) {
  rank.options.rank = std::min(rank.number, 1);
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("two processes claim to be rank 1"));
}

RANKS_TEST(Rendezvous, SizesDiffer, .sizes = {2}) {
  rank.options.size += rank.number;
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("rank 1 was told that there are 3 ranks"));
}

RANKS_TEST(Rendezvous, RunsDiffer, .sizes = {2}) {
  rank.options.run_id = c10::str("job ", 7 + rank.number);
  EXPECT_THAT(thrown<RendezvousError>([&] { rank.world(); }),
              mentions("run 'job 8', and rank 0 of 'job 7'", "MASTER_PORT"));
}

RANKS_TEST(Rendezvous, ARankThatWasStartedByHandHasNoRun) {
  if (rank.number != 1) rank.options.run_id = "job 7";
  EXPECT_EQ(rank.world().mean(rank.number), (rank.size - 1) / 2.0);
}

RANKS_TEST(Rendezvous, StrangersAreIgnored, .sizes = {2}) {
  detail::Link stranger;
  if (rank.number == 1) {
    busy_until([&] {
      try {
        stranger = detail::Link(detail::connect_to("127.0.0.1", rank.options.port, 1s));
      } catch (const std::runtime_error&) {
        return false;
      }
      return true;
    });
    stranger.send(detail::Message::kHello, "GET / HTTP/1.1");
  }
  EXPECT_EQ(rank.world().mean(rank.number), 0.5);
}

TEST(Harness, ARankThatSkipsDoesNotPass) {
  EXPECT_NONFATAL_FAILURE(run_on_ranks("skips", {.sizes = {2}}), "rank 1 of 2");
}
[[maybe_unused]] const bool kSkipsRegistered = register_body("skips", [](Rank& rank) {
  if (rank.number == 1) GTEST_SKIP();
});

TEST(Rendezvous, BadOptions) {
  EXPECT_THAT(thrown<UsageError>([] { World({.rank = 2, .size = 2}); }),
              mentions("rank 2 is out of range", "0 to 1"));
  EXPECT_THAT(thrown<UsageError>([] { World({.size = 2, .port = 70000}); }),
              mentions("70000", "65535"));
  EXPECT_THAT(thrown<UsageError>([] { World({.limits = {.stall = 0s}}); }), mentions("positive"));
}

}  // namespace
}  // namespace lockstep::test
