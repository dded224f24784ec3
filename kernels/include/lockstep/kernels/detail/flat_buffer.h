#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace lockstep::kernels {

/// at::zeros({size}, options), for memory that the passes stream through at every step. On the CPU
/// it asks for huge pages, which take up to a tenth off the passes.
at::Tensor flat_zeros(std::int64_t size, const at::TensorOptions& options);

struct FlatRun {
  c10::ScalarType dtype;
  std::int64_t size;
};

/// 1-D zeros for each run, cut from one such buffer for each type, with padding between them.
std::vector<at::Tensor> flat_runs(std::span<const FlatRun> runs, c10::Device device);

}  // namespace lockstep::kernels
