#pragma once

#include <lockstep/ddp/detail/transport.h>

#include <memory>
#include <string>

#include "net/lane.h"
#include "net/rendezvous.h"

namespace lockstep::detail {

struct Backends {
  /// Headers, and users' CPU tensors on a GPU world.
  std::shared_ptr<Transport> control;
  /// Everything on the world's device, in one order: NCCL on a GPU.
  std::shared_ptr<Transport> data;
  /// Those that the two use.
  std::vector<std::shared_ptr<Lane>> lanes;
};

/// Rank 0's port, through the store that the launcher serves.
PortDirectory launcher_directory(const WorldOptions& options);

/// Collective. `options.device` is set.
Backends connect_backends(const WorldOptions& options, const Meeting::Place& place,
                          const std::shared_ptr<Board>& board);

// These three are in nccl.cpp, or in no_nccl.cpp.

std::shared_ptr<Transport> connect_nccl(const WorldOptions& options, const std::string& own_address,
                                        const std::shared_ptr<Board>& board);

/// The requested device, or this rank's GPU, or the CPU. Makes a GPU the current one.
c10::Device choose_device(const WorldOptions& options);

/// Covers what LibTorch chooses a GPU's kernels by, and how it divides their sums.
std::string gpu_kind(c10::Device device);

}  // namespace lockstep::detail
