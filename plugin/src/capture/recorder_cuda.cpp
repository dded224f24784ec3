#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <lockstep/core/detail/stream_set.h>

#include "capture/recorder.h"

namespace lockstep::detail {
namespace {

class CudaRecorder final : public Recorder {
 public:
  // CUDA cannot record the default stream.
  explicit CudaRecorder(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(false, device.index())) {}

  Scope enter() override {
    const c10::Stream outer = current_stream(stream_.device());
    order_streams(outer, stream_);
    return Scope(
        [guard = std::make_shared<c10::cuda::CUDAStreamGuard>(stream_), outer, inner = stream_] {
          try {
            order_streams(inner, outer);
          } catch (const c10::Error&) {
            // The device has failed, which the next call on it reports.
          }
        });
  }

  std::function<void()> record(std::function<void()> work) override {
    const Scope on_stream = enter();
    // The graph's pool cannot use what the eager runs left in the cache.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads, such as NCCL's watchdog and the loaders, go on calling CUDA.
    graph->capture_begin(pool_, cudaStreamCaptureModeThreadLocal);
    std::exception_ptr failure;
    for (const auto& part : {work, std::function<void()>([&] { graph->capture_end(); })}) {
      try {
        part();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    }
    if (failure) std::rethrow_exception(failure);
    return [graph] { graph->replay(); };
  }

 private:
  c10::cuda::CUDAStream stream_;
  at::cuda::MempoolId_t pool_ = at::cuda::graph_pool_handle();
};

}  // namespace

std::unique_ptr<Recorder> make_recorder(c10::Device device) {
  if (device.is_cuda()) return std::make_unique<CudaRecorder>(device);
  return std::make_unique<Recorder>();
}

}  // namespace lockstep::detail
