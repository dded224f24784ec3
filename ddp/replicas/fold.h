#pragma once

// Note [Fold]
//
// With sharded gradients, each rank keeps the sum of only those parts of the gradients that it
// updates. A bucket is divided among all ranks, and goes to them in one all-to-all, in the
// gradients' own types and with zeros for those that are absent. Each rank adds the pieces that it
// gets to its fp32 sums, in the order of the ranks. So no whole gradient outlives its bucket, and
// nothing is rounded to half on the way, as it would be in a reduce-scatter.

#include <lockstep/kernels/detail/segment.h>
#include <lockstep/training/detail/step/workspace.h>

#include "protocol/channel.h"

namespace lockstep::detail {

/// Runs `flows` for each of so many pieces in turn, which lie `stride` bytes apart.
void add_in_order(std::vector<kernels::Flow> flows, int pieces, std::int64_t stride,
                  c10::Device device);

/// Some gradients on their way to the ranks that keep their parts.
class Fold {
 public:
  /// Takes them from their slots, and starts the transfer. `has_sums`: the parts count, although
  /// the slots do not say so.
  Fold(Channel& channel, Workspace& work, const Indices& members, bool has_sums = false);
  /// Waits for that, and adds up what has come from so many ranks.
  void finish(int ranks);

 private:
  Channel& channel_;
  Workspace& work_;
  at::Tensor sent_;
  at::Tensor received_;
  /// What adds rank 0's piece to this rank's sums.
  std::vector<kernels::Flow> sums_;
  std::unique_ptr<Transfer> transfer_;
};

}  // namespace lockstep::detail
