#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::kernels {

/// at::zeros({size}, options), for memory that the passes stream through at every step. On the CPU
/// it asks for huge pages, which take up to a tenth off the passes.
at::Tensor flat_zeros(std::int64_t size, const at::TensorOptions& options);

}  // namespace lockstep::kernels
