#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

namespace lockstep::detail {

struct GpuCounter {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
};

/// Of that GPU's default generator. Nothing for a CPU, or while a graph is being recorded.
std::optional<GpuCounter> gpu_counter(c10::Device device);
/// Unlike Generator::set_offset(), it does not make cuDNN set its dropout up again.
void set_gpu_counter(c10::Device device, GpuCounter counter);

}  // namespace lockstep::detail
