#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>

namespace lockstep {

using Seconds = std::chrono::duration<double>;

/// How long ranks wait for each other. These replace the timeout of NCCL.
struct Limits {
  /// For all ranks to start.
  Seconds rendezvous{300};
  /// Without a heartbeat, before a rank counts as frozen or cut off.
  Seconds heartbeat{20};
  /// For a live rank to reach a call in which others wait. Long sections are exempt.
  Seconds stall{600};
  /// Before waiting ranks log whom they wait for.
  Seconds report{15};
};

/// Copies `bytes` bytes at `data` from rank `root` to all ranks, as MPI_Bcast does.
using Broadcast = std::function<void(void* data, std::size_t bytes, int root)>;

/// Who this process is, and where it meets the others.
struct WorldOptions {
  int rank = 0;
  int size = 1;
  /// This process's number on its machine, which picks its GPU.
  int local_rank = 0;
  /// Where the others reach rank 0.
  std::string address = "127.0.0.1";
  int port = 29500;
  /// Default: GPU `local_rank` where there is one, else the CPU.
  std::optional<c10::Device> device{};
  /// The network interface for transfers between machines. Default: the one that reaches `address`,
  /// but on a machine with InfiniBand NCCL chooses its own.
  std::string network_interface{};
  /// Set when a launcher already serves a TCPStore at `address` and `port`, as torchrun does.
  /// Ranks then find rank 0 through this key of that store. An elastic torchrun 2.11 takes in a new
  /// node only with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1.
  std::optional<std::string> launcher_store_key{};
  Limits limits{};
  /// Receives each log line, from any thread. Without it, or if it throws: standard error.
  std::function<void(const std::string&)> log{};
  /// What tells this run from others. Ranks meet only if it is the same, or if none has one.
  std::string run_id{};
  /// For a program whose processes already know each other. The ranks then find rank 0 through it,
  /// and `address`, `port` and `local_rank` are worked out. It is called only while the World is
  /// made, on that thread.
  Broadcast broadcast{};

  /// Reads what lockstep-run, torchrun, srun, mpirun or mpiexec put in the environment; with none
  /// of them, one process. Throws UsageError for variables that are incomplete, malformed or
  /// contradictory.
  static WorldOptions from_env();
  /// These three, and of the environment only Lockstep's own variables.
  static WorldOptions from_peers(int rank, int size, Broadcast broadcast);
};

}  // namespace lockstep
