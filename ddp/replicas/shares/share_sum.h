#pragma once

// Note [Shares]
//
// With V shares, share v is micro-batch v / N of rank v mod N. As each micro-batch ends, every rank
// gets one piece of all ranks' gradients, and adds those to its fp32 sums in the order of the
// ranks. So each element is ((g0 + g1) + g2) + ..., on any N and whoever keeps it. After the last
// micro-batch the sums are gathered, unless they are to stay sharded (Note [Fold]).
//
// The rest of what a share sees is made independent of N in plugin/src/shares.h.

#include <lockstep/training/detail/step/workspace.h>

#include "protocol/channel.h"

namespace lockstep::detail {

class ShareSum {
 public:
  ShareSum(Channel& channel, Workspace& work) : channel_(channel), work_(work) {}

  /// Peers::add_shares().
  void add(std::optional<std::int64_t> turn, bool is_last, const std::exception_ptr& failure);

 private:
  void agree(std::optional<std::int64_t> turn, const std::exception_ptr& failure);
  void add_whole(bool is_first, bool is_last, int ranks);

  Channel& channel_;
  Workspace& work_;
  /// As of the step's first micro-batch.
  std::uint64_t layout_ = 0;
  /// For each parameter, how many of the step's shares have given it a gradient.
  std::vector<std::int64_t> present_;
  /// For each buffer of whole gradients, this rank's pieces.
  std::vector<at::Tensor> sums_;
  std::int64_t forward_sums_ = channel_.forward_sums;
};

}  // namespace lockstep::detail
