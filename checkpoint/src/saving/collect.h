#pragma once

#include <lockstep/checkpoint/detail/run.h>

namespace lockstep::detail {

/// Collective. Rank 0 gets all but the other ranks' shards. Those get their shards, and of the
/// added state whatever differs from rank 0's. Throws CheckpointError on all ranks.
Snapshot collect(Run& run, const CallSite& site);

}  // namespace lockstep::detail
