#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "random/gpu_counter.h"

namespace lockstep::detail {

void change_gpu_counter(c10::Device device,
                        const std::function<std::uint64_t(std::uint64_t)>& change) {
  if (!device.is_cuda() ||
      c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None)
    return;
  auto* generator =
      at::cuda::detail::getDefaultCUDAGenerator(device.index()).get<at::CUDAGeneratorImpl>();
  const std::scoped_lock lock(generator->mutex_);
  generator->set_philox_offset_per_thread(change(generator->philox_offset_per_thread()));
}

}  // namespace lockstep::detail
