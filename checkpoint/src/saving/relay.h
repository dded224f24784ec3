#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/ddp/world.h>

namespace lockstep::detail {

/// Collective, for ranks that do not see rank 0's `draft`. It writes their `files` for them. A rank
/// on which anything fails goes on to the end, and throws then.
void relay_files(const World& world, const std::vector<int>& ranks, const RankFiles& files,
                 const std::filesystem::path& draft, const CallSite& site);

}  // namespace lockstep::detail
