#pragma once

// Bulk transfers for calls whose header has already been agreed. Many small tensors travel packed
// in windows of bounded size.

#include <lockstep/ddp/world.h>
#include <lockstep/kernels/detail/tensors.h>

#include <vector>

namespace lockstep::detail {

/// Overwrites each tensor with the root's. Bumps no version counter.
void broadcast_tensors(const World& world, const std::vector<at::Tensor>& tensors, int root);

/// `pieces[r]` lists memory on the world's device whose values rank r holds. Fills
/// in the other ranks' pieces.
void exchange_pieces(const World& world, const std::vector<ByteRuns>& pieces);

/// A header and nothing else, for a call that the plugin makes.
void agree(const World& world, const std::string& what, const CallSite& site);

/// Collective. If `problem` is set on any rank, the lowest such rank's.
std::optional<std::string> first_problem(const World& world, const std::string& what,
                                         const std::optional<std::string>& problem,
                                         const CallSite& site);

void log(const World& world, const std::string& line);

/// Throws the world's fault, if it has one.
void check_world(const World& world);

}  // namespace lockstep::detail
