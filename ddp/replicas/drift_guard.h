#pragma once

#include <lockstep/core/detail/cpu_copy.h>
#include <lockstep/training/detail/model/parameters.h>

#include <algorithm>
#include <vector>

#include "protocol/channel.h"

namespace lockstep::detail {

/// Makes the replicas' weights equal at the start, and finds out by checksums if they part.
class DriftGuard {
 public:
  DriftGuard(const World& world, Parameters& parameters)
      : world_(world), channel_(WorldAccess::channel(world)), parameters_(parameters) {}

  /// Collective. Copies rank 0's parameters and buffers. The next step then counts as the first.
  void start();
  void expect_initialisation() { first_step_ = true; }
  /// Has the next two steps compare: one update may be needed to show a difference.
  void watch() { watched_steps_ = 2; }

  /// For a step's header. Abstains unless a comparison is `due`, it is the first step, or there are
  /// new parameters; otherwise it waits for the device.
  Vote vote(bool due);
  /// For the header of the step after that many. It covers a part of each weight, which moves on
  /// from step to step, and it is only a reason to ask agree(). If it `lags`, it is of the step
  /// before, and does not wait for the device.
  Vote sample(std::int64_t steps, bool lags, bool with_masters);
  /// The next one covers all.
  void widen_sample() { is_wide_ = true; }
  /// Collective, after a header. Compares the weights, also if the vote was not due.
  bool agree();
  /// The same since some rank has replaced one. realign() takes a difference for that one's
  /// initialisation.
  bool agree_after_replacement();
  /// After a unanimous vote.
  void accept();
  void end_step() { watched_steps_ = std::max(watched_steps_ - 1, 0); }
  /// Collective, after any other. A difference at the first step, or with new parameters, is taken
  /// for their initialisation, and all ranks get rank 0's values. Else it throws DivergenceError.
  void realign(std::int64_t steps, bool forward_writes);

  /// Collective, outside a step. Throws DivergenceError if the weights differ.
  void compare(const Call& call, std::int64_t steps);

 private:
  bool grown() const { return parameters_.size() > aligned_; }
  void copy_from_main();

  const World& world_;
  Channel& channel_;
  Parameters& parameters_;
  /// Of the last vote.
  std::vector<std::int64_t> checksums_;
  /// The sample that is on its way, its step, and the one before it.
  std::optional<CpuCopy> queued_;
  std::int64_t queued_at_ = -1;
  Vote earlier_;
  bool is_wide_ = false;
  bool first_step_ = true;
  bool replaced_ = false;
  bool realigned_ = false;
  int watched_steps_ = 0;
  /// How many of the parameters have been copied from rank 0, or compared.
  std::size_t aligned_ = 0;
};

}  // namespace lockstep::detail
