#pragma once

#include <lockstep/core/state_dict.h>
#include <lockstep/ddp/world.h>

namespace lockstep::detail {

/// This rank's random generators, as "RANK/cpu" and "RANK/cuda". Does not communicate.
StateDict own_random_state(const World& world);
/// Collective. Those of every rank.
StateDict gather_random_state(const World& world);

/// Sets this rank's generators, where `state` has some for its number; or, with `dry_run`, only
/// throws CheckpointError if that would fail. Does not communicate.
void load_random_state(const World& world, const StateDict& state, bool dry_run);

}  // namespace lockstep::detail
