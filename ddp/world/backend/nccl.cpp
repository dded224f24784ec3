#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDAFunctions.h>
#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/text.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "backend/backends.h"
#include "backend/board_store.h"

namespace lockstep::detail {
namespace {

constexpr auto kLongestTimeout = std::chrono::hours(24 * 365);

class NcclTransfer : public Transfer {
 public:
  explicit NcclTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}
  void wait() override { work_->wait(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

c10d::ReduceOp::RedOpType to_c10d(ReduceOp op) {
  if (op == ReduceOp::min) return c10d::ReduceOp::MIN;
  if (op == ReduceOp::max) return c10d::ReduceOp::MAX;
  return op == ReduceOp::product ? c10d::ReduceOp::PRODUCT : c10d::ReduceOp::SUM;
}

class NcclTransport : public Transport {
 public:
  NcclTransport(c10::intrusive_ptr<c10d::ProcessGroupNCCL> nccl, Seconds limit)
      : nccl_(std::move(nccl)), limit_(limit) {
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    probe_.reset(event, cudaEventDestroy);
  }

  ~NcclTransport() override {
    try {
      if (!aborted_) nccl_->shutdown();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the run is over anyway
    }
  }

  std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    std::vector<at::Tensor> tensors{tensor};
    c10d::AllreduceOptions options;
    options.reduceOp = to_c10d(op);
    return started(nccl_->allreduce(tensors, options));
  }

  std::unique_ptr<Transfer> broadcast(const at::Tensor& tensor, int root) override {
    std::vector<at::Tensor> tensors{tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    return started(nccl_->broadcast(tensors, options));
  }

  std::unique_ptr<Transfer> all_gather(const at::Tensor& output, const at::Tensor& input) override {
    at::Tensor to = output;
    at::Tensor from = input;
    return started(nccl_->_allgather_base(to, from));
  }

  std::unique_ptr<Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                       const std::vector<std::int64_t>& sizes) override {
    at::Tensor to = output;
    at::Tensor from = input;
    std::vector<std::int64_t> sent = sizes;
    std::vector<std::int64_t> received(sizes.size(), sizes[nccl_->getRank()]);
    return started(nccl_->alltoall_base(to, from, received, sent));
  }

  void abort() override {
    aborted_ = true;
    try {
      nccl_->abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the fault is already known
    }
  }

  std::optional<std::string> failure() override {
    if (const cudaError_t error = device_error(); error != cudaSuccess) {
      return c10::str("the GPU has failed (", cudaGetErrorString(error),
                      "); run with CUDA_LAUNCH_BLOCKING=1 to find the operator");
    }
    const std::lock_guard lock(mutex_);
    const auto health = libtorch::health(*nccl_, latest_, Clock::now() - latest_start_ > limit_);
    if (health == libtorch::Health::sound) return std::nullopt;
    if (health == libtorch::Health::timed_out) {
      return "an NCCL transfer did not end within the stall limit; look for a hung GPU or a broken "
             "link with NCCL_DEBUG=WARN, or raise LOCKSTEP_STALL_SECONDS";
    }
    return "NCCL reported an error; run with NCCL_DEBUG=WARN to see it";
  }

 private:
  /// After a fault every call fails, even a question about an event that was never recorded.
  cudaError_t device_error() const {
    // The monitor's thread would otherwise open a context on GPU 0.
    int before = device_;
    cudaGetDevice(&before);
    cudaSetDevice(device_);
    // Otherwise it would spoil a graph that the host is recording.
    auto mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const cudaError_t error = cudaEventQuery(probe_.get());
    cudaThreadExchangeStreamCaptureMode(&mode);
    if (before != device_ && c10::cuda::hasPrimaryContext(before)) cudaSetDevice(before);
    return error;
  }

  std::unique_ptr<Transfer> started(c10::intrusive_ptr<c10d::Work> work) {
    if constexpr (!libtorch::kReportsErrors<c10d::ProcessGroupNCCL>) {
      const std::lock_guard lock(mutex_);
      latest_ = work;
      latest_start_ = Clock::now();
    }
    return std::make_unique<NcclTransfer>(std::move(work));
  }

  c10::intrusive_ptr<c10d::ProcessGroupNCCL> nccl_;
  Seconds limit_;
  c10::DeviceIndex device_ = c10::cuda::current_device();
  std::shared_ptr<CUevent_st> probe_;
  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;
  c10::intrusive_ptr<c10d::Work> latest_;
  Clock::time_point latest_start_;
};

}  // namespace

std::shared_ptr<Transport> connect_nccl(const WorldOptions& options, const std::string& own_address,
                                        const std::shared_ptr<Board>& board) {
  // These are LibTorch's only switches for its watchdog, which would end the process on a fault
  // rather than let the host catch it, and for a thread that polls the store.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", 1);
  setenv("TORCH_NCCL_BLOCKING_WAIT", "0", 1);
  // After an error the watchdog otherwise sleeps for a minute, holding a lock, to allow a dump.
  setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", 0);
  setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", 0);
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 0);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 0);
  std::error_code missing;
  const bool has_infiniband =
      !std::filesystem::is_empty("/sys/class/infiniband", missing) && !missing;
  const std::string name = nccl_interface(options, own_address, has_infiniband);
  if (!name.empty()) setenv("NCCL_SOCKET_IFNAME", name.c_str(), 0);

  // A high-priority stream, so that buckets do not queue behind backward's kernels.
  auto settings = c10d::ProcessGroupNCCL::Options::create(true);
  // A host waits for a stuck transfer in .item(), where the monitor takes it to be working. Only
  // the watchdog sees that, and failure() passes it on. The floor covers the loading of kernels.
  settings->timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::clamp<Seconds>(options.limits.stall, std::chrono::minutes(1), kLongestTimeout));
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<BoardStore>(board),
                                                             options.rank, options.size, settings);
  const c10::Device device = options.device.value_or(c10::kCUDA);
  backend->setBoundDeviceId(device);
  backend->eagerConnectSingleDevice(device);
  return std::make_shared<NcclTransport>(backend, settings->timeout);
}

c10::Device choose_device(const WorldOptions& options) {
  if (options.device && options.device->is_cpu()) return c10::kCPU;
  const int count = c10::cuda::device_count();
  if (!options.device && count == 0) return c10::kCPU;
  require(count > 0,
          "a GPU was asked for, but this process sees none; check the driver and "
          "CUDA_VISIBLE_DEVICES, or set LOCKSTEP_DEVICE=cpu");
  // A launcher that gives each rank its own GPU shows it as number 0.
  int index = count == 1 ? 0 : options.local_rank;
  if (options.device && options.device->has_index()) index = +options.device->index();
  require(index < count, "rank ", options.rank, " needs GPU ", index, " but sees only ", count,
          "; start one rank for each GPU, or set LOCKSTEP_DEVICE=cpu");
  libtorch::initialize_cuda(at::globalContext());
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

std::string gpu_kind(c10::Device device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device.index()));
    return std::to_string(value);
  };
  return "a GPU of compute capability " + attribute(cudaDevAttrComputeCapabilityMajor) + "." +
         attribute(cudaDevAttrComputeCapabilityMinor) + " with " +
         attribute(cudaDevAttrMultiProcessorCount) + " multiprocessors";
}

}  // namespace lockstep::detail
