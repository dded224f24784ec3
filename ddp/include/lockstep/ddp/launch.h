#pragma once

#include <lockstep/core/error.h>

#include <chrono>
#include <map>
#include <string>
#include <vector>

namespace lockstep::ddp {

struct LaunchOptions {
  int ranks = 1;
  /// The program, which is looked up in PATH, and its arguments.
  std::vector<std::string> command{};
  /// How many times all ranks are started again after a failure. LOCKSTEP_RESTART_COUNT tells the
  /// ranks how many restarts there have been.
  int max_restarts = 0;
  /// Variables to add to the ranks' environment.
  std::map<std::string, std::string> environment{};
  /// After a failure, how long the other ranks have to end by themselves, and again after SIGTERM.
  std::chrono::duration<double> grace{5};
  /// A rank that causes two failures in a row is left out from then on, with its GPU, as long as
  /// so many remain. A `max_restarts` of 0 then means two for each rank. 0: never.
  int min_ranks = 0;
};

/// Runs `command` as ranks on this machine, as `lockstep-run` does, and waits for them. Nothing
/// that they start outlives the call, or this process. Their standard error is passed on with the
/// rank before each line; after a failure, the rank that caused it comes first.
///
/// Meanwhile it handles SIGINT, SIGTERM, SIGHUP, SIGTSTP and SIGPIPE, so a process can have only
/// one launch at a time. Returns 0 when all ranks succeed, 2 when a rank refused its input with
/// that status, 128 + N when signal N ended them, and otherwise 1. Throws UsageError for bad
/// options or a program that cannot be run, and Error when the system refuses a process or a port.
///
/// Unless OMP_NUM_THREADS is set, the ranks share out the physical cores. Piped input goes to rank
/// 0, and a terminal's to none. A child escapes if it starts a process group of its own.
int launch(const LaunchOptions& options);

}  // namespace lockstep::ddp
