#include <lockstep/ddp/launch.h>
#include <poll.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "machine.h"
#include "net/random_text.h"
#include "process_group.h"
#include "relay.h"
#include "run_result.h"
#include "signals.h"

namespace lockstep::launcher {
namespace {

using namespace std::chrono_literals;

constexpr int kMostRanks = 512;
constexpr int kPollMilliseconds = 25;
// As in Limits, whose header needs LibTorch.
constexpr double kHeartbeatSeconds = 20;
// `timeout` and some schedulers send one request both to the process and to its group.
constexpr auto kSameRequest = 1s;

Environment shared_environment(const ddp::LaunchOptions& options) {
  Environment environment = current_environment();
  std::erase_if(environment,
                [](const auto& one) { return one.first.starts_with("TORCHELASTIC_"); });
  for (const auto& [name, value] : options.environment) environment[name] = value;
  environment.try_emplace("OMP_NUM_THREADS",
                          std::to_string(std::max(1, usable_cores() / options.ranks)));
  environment["WORLD_SIZE"] = environment["LOCAL_WORLD_SIZE"] = std::to_string(options.ranks);
  environment["MASTER_ADDR"] = "127.0.0.1";
  // A choice made for runs across hosts would open ports to the network for nothing.
  environment["LOCKSTEP_INTERFACE"] = environment["NCCL_SOCKET_IFNAME"] = "lo";
  return environment;
}

// The ranks refuse a value that is no number.
std::chrono::duration<double> heartbeat_limit(Environment environment) {
  const double given = std::strtod(environment["LOCKSTEP_HEARTBEAT_SECONDS"].c_str(), nullptr);
  return std::chrono::duration<double>(given > 0 ? given : kHeartbeatSeconds);
}

// One start of all ranks, watched until they have ended.
class Attempt {
 public:
  Attempt(const ddp::LaunchOptions& options, const std::string& name, int restarts,
          const Signals& signals)
      : signals_(signals),
        grace_(std::chrono::duration_cast<Clock::duration>(options.grace)),
        relay_(options.ranks) {
    Environment environment = shared_environment(options);
    heartbeat_ = heartbeat_limit(environment);
    environment["MASTER_PORT"] = std::to_string(port_.number());
    environment["LOCKSTEP_RUN_ID"] = name;
    // A new one shuts out whatever is left of the last attempt.
    environment["LOCKSTEP_SECRET"] = detail::random_text();
    environment["LOCKSTEP_NOTICE_FD"] = std::to_string(notices_.write.get());
    environment["LOCKSTEP_RESTART_COUNT"] = std::to_string(restarts);
    for (int rank = 0; rank < options.ranks; ++rank) {
      environment["RANK"] = environment["LOCAL_RANK"] = std::to_string(rank);
      Pipe errors(O_NONBLOCK);
      // Reading the terminal from outside its foreground group would stop the rank.
      const Streams streams{rank == 0 && ::isatty(STDIN_FILENO) == 0, errors.write.get(),
                            notices_.write.get()};
      ranks_.push_back(
          {group_.start(options.command, environment, streams), std::move(errors.read)});
    }
  }

  RunResult watch() {
    while (endings_.size() < ranks_.size()) {
      await_news();
      const auto now = Clock::now();
      // In this order, a rank's last words are read with its end, and its notices with its words.
      reap(now);
      for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
        relay_.receive(rank, ranks_[rank].errors.read_available(), now);
      }
      read_notices(now);
      relay_.pass_on(now);
      forward_signals(now);
      end_stragglers(now);
    }
    return conclude();
  }

  bool was_stopped() const { return stop_signal_ != 0; }

 private:
  struct Rank {
    pid_t process;
    Descriptor errors;
    bool ended = false;
    // It has asked for time, as to write a rescue checkpoint.
    Clock::time_point spared_until{};
  };

  void await_news() const {
    std::vector<pollfd> pipes{{notices_.read.get(), POLLIN, 0}};
    for (const Rank& rank : ranks_) pipes.push_back({rank.errors.get(), POLLIN, 0});
    ::poll(pipes.data(), pipes.size(), kPollMilliseconds);
  }

  void reap(Clock::time_point now) {
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (ranks_[rank].ended) continue;
      const std::optional<int> status = group_.reap(ranks_[rank].process);
      if (!status) continue;
      ranks_[rank].ended = true;
      endings_.push_back({rank, *status, forcing_});
      if (*status != 0 && !deadline_) deadline_ = now + grace_;
    }
  }

  // A World writes each line at once, and pipes keep so short a write whole. See net/notices.h.
  void read_notices(Clock::time_point now) {
    std::istringstream notices(notices_.read.read_available());
    for (std::string line; std::getline(notices, line);) {
      std::istringstream words(line);
      std::string kind;
      int rank = -1;
      int seconds = 0;
      words >> kind >> rank >> seconds;
      const bool known = rank >= 0 && rank < std::ssize(ranks_);
      if (kind == "suspect") suspect_ = known ? std::optional(rank) : std::nullopt;
      if (kind == "wait" && known) ranks_[rank].spared_until = now + std::chrono::seconds(seconds);
      if (kind == "cause" && known && !accused_) {
        accused_ = rank;
        // The ranks may catch the fault and go on.
        relay_.favour(rank, now + grace_);
      }
    }
    if (!deadline_) return;
    const int culprit = accused_.value_or(suspect_.value_or(judge(endings_, {}, {}).culprit));
    relay_.favour(culprit, Clock::time_point::max());
  }

  void forward_signals(Clock::time_point now) {
    if (signals_.take_suspend()) {
      group_.signal(SIGTSTP);
      ::raise(SIGSTOP);
      group_.signal(SIGCONT);
    }
    const int number = signals_.take_stop();
    if (number == 0) return;
    if (!was_stopped()) {
      stop_signal_ = number;
      stop_time_ = now;
      announce("asking the ranks to stop; a second signal kills them");
      group_.signal(number);
      group_.signal(SIGCONT);
    } else if (now - stop_time_ > kSameRequest) {
      forcing_ = true;
      group_.signal(SIGKILL);
    }
  }

  // Ranks notice a frozen one, but not if they are all frozen, or have ended well.
  void accuse_frozen(Clock::time_point now) {
    // Time in which the launcher was suspended too does not count.
    frozen_for_ += std::min<Clock::duration>(now - std::exchange(last_look_, now), 250ms);
    if (deadline_) return;
    std::optional<int> frozen;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (ranks_[rank].ended) continue;
      frozen = frozen.value_or(rank);
      if ((rank == accused_ && !endings_.empty()) || ProcessGroup::is_stopped(ranks_[rank].process))
        continue;
      frozen_for_ = {};
      return;
    }
    if (!frozen || frozen_for_ <= (endings_.empty() ? heartbeat_ : grace_)) return;
    if (endings_.empty()) {
      announce(
          "all ranks have been frozen, as by SIGSTOP, for longer than LOCKSTEP_HEARTBEAT_SECONDS; "
          "to pause a run, press Ctrl-Z or send SIGTSTP to lockstep-run");
      forcing_ = true;
    }
    accused_ = accused_.value_or(*frozen);
    deadline_ = now;
  }

  void end_stragglers(Clock::time_point now) {
    accuse_frozen(now);
    if (!deadline_) return;
    for (const Rank& rank : ranks_) {
      const bool works =
          !rank.ended && now < rank.spared_until && !ProcessGroup::is_stopped(rank.process);
      if (works && !forcing_) deadline_ = now + std::max<Clock::duration>(grace_, 1s);
    }
    if (now < *deadline_) return;
    group_.signal(std::exchange(forcing_, true) ? SIGKILL : SIGTERM);
    // A frozen rank would wake to a broken world, and only add its own complaint.
    if (accused_ && !ranks_[*accused_].ended) ::kill(ranks_[*accused_].process, SIGKILL);
    deadline_ = now + grace_;
  }

  RunResult conclude() {
    RunResult result = judge(endings_, accused_, suspect_);
    const int status = std::find_if(endings_.begin(), endings_.end(), [&](const Ending& ending) {
                         return ending.rank == result.culprit;
                       })->status;
    const bool interrupted = result.status != 0 && was_stopped() && WIFSIGNALED(status) &&
                             (WTERMSIG(status) == stop_signal_ || forcing_);
    if (interrupted) result.status = 128 + stop_signal_;

    if (result.status == kRefused) relay_.drop_echoes(result.culprit);
    relay_.finish(result.culprit);
    // A program that refuses its input has said why.
    if (result.status == 1 || (result.status == kRefused && !relay_.heard_anything())) {
      announce(result.explanation);
    }
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (result.status != 0) relay_.drop_echoes(rank);
      relay_.finish(rank);
    }
    return result;
  }

  const Signals& signals_;
  const Clock::duration grace_;
  std::chrono::duration<double> heartbeat_{};
  ProcessGroup group_;
  ReservedPort port_;
  Pipe notices_{O_NONBLOCK};
  Relay relay_;
  std::vector<Rank> ranks_;
  std::vector<Ending> endings_;
  std::optional<int> accused_;
  std::optional<int> suspect_;
  // For the ranks that outlive a failure.
  std::optional<Clock::time_point> deadline_;
  Clock::time_point last_look_ = Clock::now();
  Clock::duration frozen_for_{};
  bool forcing_ = false;
  int stop_signal_ = 0;
  Clock::time_point stop_time_;
};

void check_launch_options(const ddp::LaunchOptions& options) {
  if (options.ranks < 1 || options.ranks > kMostRanks) {
    throw UsageError("the number of ranks is " + std::to_string(options.ranks) +
                     "; it must be from 1 to " + std::to_string(kMostRanks));
  }
  if (options.command.empty()) throw UsageError("there is no program to run");
  if (options.max_restarts < 0) throw UsageError("the number of restarts cannot be negative");
  if (options.min_ranks < 0 || options.min_ranks > options.ranks) {
    throw UsageError("the least number of ranks is " + std::to_string(options.min_ranks) +
                     ", but only " + std::to_string(options.ranks) + " are started");
  }
  if (!(options.grace >= 0s && options.grace <= 24h)) {
    throw UsageError("the grace period must be from 0 to 86400 seconds");
  }
}

/// The ranks above it move down, and keep their GPUs.
void leave_out(int rank, ddp::LaunchOptions& options) {
  constexpr const char* kVisible = "CUDA_VISIBLE_DEVICES";
  const Environment environment = shared_environment(options);
  std::vector<std::string> gpus;
  if (environment.contains(kVisible)) {
    std::istringstream list(environment.at(kVisible));
    for (std::string gpu; std::getline(list, gpu, ',');) gpus.push_back(gpu);
  } else {
    while (std::ssize(gpus) < options.ranks) gpus.push_back(std::to_string(gpus.size()));
  }
  // With fewer, the ranks share them or use none.
  if (std::ssize(gpus) >= options.ranks--) gpus.erase(gpus.begin() + rank);
  std::string& visible = options.environment[kVisible] = "";
  for (const std::string& gpu : gpus) visible += (visible.empty() ? "" : ",") + gpu;
  announce("rank " + std::to_string(rank) + " has failed twice in a row, so the run goes on with " +
           std::to_string(options.ranks));
}

}  // namespace
}  // namespace lockstep::launcher

namespace lockstep::ddp {

int launch(const LaunchOptions& options) {
  launcher::check_launch_options(options);
  const launcher::Signals signals;
  const std::string name = "lockstep-run " + detail::random_text();
  LaunchOptions now = options;
  if (now.max_restarts == 0 && now.min_ranks > 0) now.max_restarts = 2 * now.ranks;
  int last_culprit = -1;
  for (int restarts = 0;; ++restarts) {
    launcher::Attempt attempt(now, name, restarts, signals);
    const launcher::RunResult result = attempt.watch();
    if (result.status != 1 || attempt.was_stopped() || restarts == now.max_restarts)
      return result.status;
    const bool again = std::exchange(last_culprit, result.culprit) == result.culprit;
    if (again && now.min_ranks > 0 && now.ranks > now.min_ranks)
      launcher::leave_out(std::exchange(last_culprit, -1), now);
    launcher::announce("restart " + std::to_string(restarts + 1) + " of " +
                       std::to_string(now.max_restarts));
  }
}

}  // namespace lockstep::ddp
