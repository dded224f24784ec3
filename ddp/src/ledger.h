#pragma once

#include <lockstep/kernels/detail/gradient_store.h>

#include "channel.h"
#include "vote.h"

namespace lockstep::detail {

/// What a rank says about its gradients in each header of a round or a step, and the sum of that.
struct Ledger {
  Vote layout{};
  /// What decides how LibTorch's own CPU operators round.
  Vote machine{};
  /// Only in a step; joined ranks abstain from the first.
  Vote options{};
  Vote weights{};
  Vote buffers{};
  Tally tally{};
  /// Of the backward that opens this round.
  std::int64_t opening_samples = 0;
  // The rest count ranks.
  std::int64_t problems = 0;
  std::int64_t touched = 0;
  std::int64_t edited = 0;
  std::int64_t local = 0;
  std::int64_t finalized = 0;
  /// Counted apart, since they keep final gradients that the others' hosts have discarded.
  std::int64_t finalized_joined = 0;
  std::int64_t contributors = 0;
  std::int64_t joined = 0;
};

/// This rank's entry, after auditing its store.
Ledger read_ledger(const Channel& channel, GradientStore& store);

/// Collective. Brings the stores into line, given the sum of all entries: the same layout, and the
/// same discards and edits. Where that cannot be done, all ranks clear theirs and throw UsageError.
void reconcile(Channel& channel, const ParameterSet& parameters, GradientStore& store,
               const Ledger& sum);

}  // namespace lockstep::detail
