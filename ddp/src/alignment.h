#pragma once

// Copies what one rank has to those that may lack it: joined ranks, which run none of the host's
// loop, and ranks whose operators round differently. All of these are collective, within a step.

#include <lockstep/kernels/detail/gradient_store.h>

#include "ledger.h"

namespace lockstep::detail {

/// Gives all ranks the optimizer options of `root`. Returns false if their groups differ.
bool copy_options(Channel& channel, const ParameterSet& parameters, int root);

/// Gives all ranks the final gradients of `root`, and no others.
void copy_final_gradients(const World& world, GradientStore& store, int root);

/// Gives all ranks the buffers of the lowest rank that ran a backward.
void copy_buffers(const World& world, const ParameterSet& parameters, const GradientStore& store,
                  const Ledger& sum);

}  // namespace lockstep::detail
