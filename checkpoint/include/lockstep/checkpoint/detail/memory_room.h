#pragma once

#include <lockstep/ddp/world.h>

namespace lockstep::detail {

/// Collective. Whether every rank can keep so many more bytes, and still reach the peak that it has
/// had so far. Linux would grant them in any case, and kill a process later.
bool all_have_room(const World& world, std::int64_t bytes, const CallSite& site);

}  // namespace lockstep::detail
