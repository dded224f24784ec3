#pragma once

#include "backend.h"

namespace lockstep::kernels::testing {

/// Runs the CUDA kernels' per-thread bodies on the host, for every block and thread in turn.
std::unique_ptr<Backend> make_cuda_on_host();

}  // namespace lockstep::kernels::testing
