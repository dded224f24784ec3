#include "random/gpu_counter.h"

namespace lockstep::detail {

std::optional<GpuCounter> gpu_counter(c10::Device /*device*/) {
  return std::nullopt;
}

void set_gpu_counter(c10::Device /*device*/, GpuCounter /*counter*/) {}

}  // namespace lockstep::detail
