#pragma once

// The algorithms of Note [Transfers on the CPU]. They take what those of Transport do, and block.

#include <lockstep/ddp/world.h>

#include "net/lane.h"

namespace lockstep::detail::collectives {

void all_reduce(Lane& lane, const at::Tensor& tensor, ReduceOp op);
void broadcast(Lane& lane, const at::Tensor& tensor, int root);
void all_gather(Lane& lane, const at::Tensor& output, const at::Tensor& input);
void all_to_all(Lane& lane, const at::Tensor& output, const at::Tensor& input,
                const std::vector<std::int64_t>& sizes);

}  // namespace lockstep::detail::collectives
