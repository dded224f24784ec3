#pragma once

#include "fused/body.h"

namespace lockstep::reference_models::fused {

/// One thread's part in a block's each() and sum(). Neighbouring threads get neighbouring elements,
/// so a warp's accesses coalesce. Threads do not communicate here, so tests run this on the host.
template <class Lanes, int kThreads>
struct CudaThread {
  int number;

  template <class Fn>
  LOCKSTEP_BODY void each(int64_t begin, int64_t end, const Fn& fn) const {
    for (int64_t i = begin + number; i < end; i += kThreads) fn(Lanes{}, i);
  }

  template <class Stored, class Fn>
  LOCKSTEP_BODY Real<Stored> sum(Stored /*stored*/, int64_t begin, int64_t end,
                                 const Fn& fn) const {
    Real<Stored> total = 0;
    each(begin, end, [&](Lanes lanes, int64_t i) { total += fn(lanes, i); });
    return total;
  }
};

}  // namespace lockstep::reference_models::fused
