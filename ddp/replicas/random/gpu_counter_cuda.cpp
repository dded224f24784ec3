#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "random/gpu_counter.h"

namespace lockstep::detail {
namespace {

at::CUDAGeneratorImpl& gpu_generator(c10::Device device) {
  return *at::cuda::detail::getDefaultCUDAGenerator(device.index()).get<at::CUDAGeneratorImpl>();
}

}  // namespace

std::optional<GpuCounter> gpu_counter(c10::Device device) {
  if (!device.is_cuda() ||
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None)
    return std::nullopt;
  at::CUDAGeneratorImpl& generator = gpu_generator(device);
  const std::scoped_lock lock(generator.mutex_);
  return GpuCounter{generator.current_seed(), generator.philox_offset_per_thread()};
}

void set_gpu_counter(c10::Device device, GpuCounter counter) {
  at::CUDAGeneratorImpl& generator = gpu_generator(device);
  const std::scoped_lock lock(generator.mutex_);
  if (generator.current_seed() != counter.seed) generator.set_current_seed(counter.seed);
  generator.set_philox_offset_per_thread(counter.offset);
}

}  // namespace lockstep::detail
