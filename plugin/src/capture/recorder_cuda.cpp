#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/stream_set.h>

#include "capture/recorder.h"

namespace lockstep::detail {
namespace {

/// Moves this thread to `inner`. When the scope ends, the stream that it was on waits for that.
Scope move_to(c10::cuda::CUDAStream inner) {
  const c10::Stream outer = current_stream(inner.device());
  return Scope([guard = std::make_shared<c10::cuda::CUDAStreamGuard>(inner), outer, inner] {
    order_streams(inner, outer);
  });
}

/// Adds a node to the graph that records an event, for which `beside` can wait after each launch.
Signal mark_for(c10::cuda::CUDAStream beside) {
  cudaEvent_t made = nullptr;
  C10_CUDA_CHECK(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
  const std::shared_ptr<CUevent_st> event(made, cudaEventDestroy);
  C10_CUDA_CHECK(cudaEventRecordWithFlags(
      made, c10::cuda::getCurrentCUDAStream(beside.device_index()), cudaEventRecordExternal));
  return [event, beside] {
    C10_CUDA_CHECK(cudaStreamWaitEvent(beside, event.get()));
    return move_to(beside);
  };
}

class CudaRecorder final : public Recorder {
 public:
  // CUDA cannot record the default stream. Buckets must not queue behind the replay's kernels.
  explicit CudaRecorder(c10::Device device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, device.index())),
        beside_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index())) {}

  Scope enter() override {
    order_streams(current_stream(stream_.device()), stream_);
    return move_to(stream_);
  }

  std::string obstacle() const override {
    if (libtorch::kGraphsKeepPinnedMemory) return {};
    return "LibTorch " TORCH_VERSION
           " would reuse the pinned memory from which a graph uploads its tables; use 2.11 or "
           "newer";
  }

  /// An eager run needs about as much as a recording, and some slack.
  bool is_in_the_way() const override { return left_bytes_ < taken_bytes_ + taken_bytes_ / 4; }

  std::function<void()> record(const std::function<void(const Mark&)>& work) override {
    const Scope on_stream = enter();
    // The graph's pool cannot use what the eager runs left in the cache.
    c10::cuda::CUDACachingAllocator::emptyCache();
    const std::int64_t free_before = free_bytes();
    const auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Other threads, such as NCCL's watchdog and the loaders, go on calling CUDA.
    graph->capture_begin(pool_, cudaStreamCaptureModeThreadLocal);
    // The graph needs its events for as long as it lives.
    std::vector<Signal> signals;
    try {
      work([&] { return signals.emplace_back(mark_for(beside_)); });
    } catch (const c10::OutOfMemoryError&) {
      graph->capture_end();
      return nullptr;
    } catch (...) {
      ignoring_errors([&] { graph->capture_end(); });
      throw;
    }
    graph->capture_end();
    left_bytes_ = free_bytes();
    taken_bytes_ += free_before - left_bytes_;
    // A graph's end frees pinned memory, which replays that are still queued have yet to read.
    const auto used = std::make_shared<c10::cuda::CUDAStream>(stream_);
    const auto owner = std::make_shared<Scope>([graph, signals, used] { used->synchronize(); });
    return [owner, used, &graph = *graph] {
      *used = c10::cuda::getCurrentCUDAStream(used->device_index());
      graph.replay();
    };
  }

 private:
  static std::int64_t free_bytes() {
    std::size_t free = 0;
    std::size_t total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    return static_cast<std::int64_t>(free);
  }

  /// Of the device's memory, after the last recording.
  std::int64_t taken_bytes_ = 0;
  std::int64_t left_bytes_ = 0;
  c10::cuda::CUDAStream stream_;
  c10::cuda::CUDAStream beside_;
  at::cuda::MempoolId_t pool_ = at::cuda::graph_pool_handle();
};

}  // namespace

std::unique_ptr<Recorder> make_recorder(c10::Device device) {
  if (device.is_cuda()) return std::make_unique<CudaRecorder>(device);
  return std::make_unique<Recorder>();
}

}  // namespace lockstep::detail
