#pragma once

#include <lockstep/core/state_dict.h>
#include <lockstep/ddp/world.h>

namespace lockstep::detail {

/// This rank's random generators, as "RANK/cpu", "RANK/cuda" and "RANK/own_seed". Does not
/// communicate.
StateDict own_random_state(const World& world);
/// Collective. Those of every rank.
/// With `once_if_equal`, ranks that agree store what one rank would.
StateDict gather_random_state(const World& world, bool once_if_equal);

/// Throws CheckpointError if the next call would fail. Does not communicate.
void check_random_state(const World& world, const StateDict& state);
/// Collective. A rank for which `state` has nothing gets streams that none has drawn from.
void load_random_state(const World& world, const StateDict& state, std::int64_t steps);

}  // namespace lockstep::detail
