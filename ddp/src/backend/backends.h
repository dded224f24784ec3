#pragma once

// The only part of Lockstep that sees c10d.

#include <lockstep/ddp/detail/transport.h>

#include <memory>
#include <string>

#include "net/rendezvous.h"

namespace lockstep::detail {

struct Backends {
  /// Gloo: headers, and users' CPU tensors on a GPU world.
  std::shared_ptr<Transport> control;
  /// Gloo or NCCL: everything on the world's device, in one order.
  std::shared_ptr<Transport> data;
};

/// Rank 0's port, through the store that the launcher serves.
PortDirectory launcher_directory(const WorldOptions& options);

/// Collective. `options.device` is set.
Backends connect_backends(const WorldOptions& options, Meeting& meeting);

/// The requested device, or this rank's GPU, or the CPU. Makes a GPU the current one.
c10::Device choose_device(const WorldOptions& options);

/// Covers what LibTorch chooses a GPU's kernels by, and how it divides their sums.
std::uint64_t gpu_hash(c10::Device device);

}  // namespace lockstep::detail
