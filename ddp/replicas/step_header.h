#pragma once

#include <lockstep/training/detail/step/peers.h>

#include "protocol/channel.h"
#include "protocol/vote.h"

namespace lockstep::detail {

/// What a rank says in the header of a meeting, and the sum of that.
struct StepHeader {
  StepSummary summary{};
  Vote layout{};
  /// What decides how LibTorch's own operators round.
  Vote machine{};
  /// Only in a step. Joined ranks abstain from the first two.
  Vote options{};
  Vote presence{};
  Vote weights{};
  Vote sample{};
  Vote buffers{};
  Vote streams{};
  // The rest count ranks.
  std::int64_t problems = 0;
  std::int64_t changed = 0;
  std::int64_t failed = 0;
  std::int64_t new_settings = 0;
  /// A parameter was replaced or resized since the last step.
  std::int64_t revised = 0;
  /// The host has written to a weight since then.
  std::int64_t written = 0;
  std::int64_t contributors = 0;
  std::int64_t joined = 0;
  /// Counted apart, since they keep final gradients that the others' hosts have discarded.
  std::int64_t joined_final = 0;
};

StepHeader make_step_header(const Channel& channel, const Workspace& work,
                            const StepSummary& summary);

/// Collective. Gives the ranks one layout, and says in `verdict` which discards this one has yet
/// to make. Where that cannot be done, all ranks throw.
void reconcile(Channel& channel, Workspace& work, const StepHeader& own, const StepHeader& sum,
               Verdict& verdict);

}  // namespace lockstep::detail
