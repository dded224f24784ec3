#include "backend/c10d_transport.h"

#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/text.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "backend/backends.h"
#include "backend/no_sigpipe.h"

namespace lockstep::detail {
namespace {

class C10dTransfer : public Transfer {
 public:
  explicit C10dTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}
  void wait() override { work_->wait(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

c10d::ReduceOp::RedOpType to_c10d(ReduceOp op) {
  if (op == ReduceOp::min) return c10d::ReduceOp::MIN;
  if (op == ReduceOp::max) return c10d::ReduceOp::MAX;
  return op == ReduceOp::product ? c10d::ReduceOp::PRODUCT : c10d::ReduceOp::SUM;
}

c10d::TCPStoreOptions store_options(const WorldOptions& options, int port) {
  c10d::TCPStoreOptions store;
  store.port = static_cast<std::uint16_t>(port);
  store.waitWorkers = false;
  store.timeout = std::chrono::ceil<std::chrono::milliseconds>(options.limits.rendezvous);
  return store;
}

}  // namespace

std::unique_ptr<Transfer> C10dTransport::started(c10::intrusive_ptr<c10d::Work> work) {
  return std::make_unique<C10dTransfer>(std::move(work));
}

std::unique_ptr<Transfer> C10dTransport::all_reduce(const at::Tensor& tensor, ReduceOp op) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::AllreduceOptions options;
  options.reduceOp = to_c10d(op);
  return started(backend_->allreduce(tensors, options));
}

std::unique_ptr<Transfer> C10dTransport::broadcast(const at::Tensor& tensor, int root) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  return started(backend_->broadcast(tensors, options));
}

std::unique_ptr<Transfer> C10dTransport::all_gather(const at::Tensor& output,
                                                    const at::Tensor& input) {
  at::Tensor to = output;
  at::Tensor from = input;
  return started(backend_->_allgather_base(to, from));
}

PortDirectory launcher_directory(const WorldOptions& options) {
  const StorePtr store =
      c10::make_intrusive<c10d::TCPStore>(options.address, store_options(options, options.port));
  const std::string key = options.launcher_store_key.value_or("");
  return {.publish = [=](int port) { store->set(key, std::to_string(port)); },
          .look_up = [=] { return store->check({key}) ? std::stoi(store->get_to_str(key)) : 0; }};
}

Backends connect_backends(const WorldOptions& options, Meeting& meeting) {
  const NoSigpipe no_sigpipe;
  auto settings = store_options(options, meeting.store_port);
  if (options.rank == 0) {
    settings.isServer = true;
    // Left to itself, a TCPStore listens on every interface.
    settings.masterListenFd = meeting.store_listener.release();
    settings.useLibUV = libtorch::kLibuvTakesSockets;
  }
  const StorePtr store = c10::make_intrusive<c10d::TCPStore>(meeting.store_address, settings);
  const auto part = [&](const char* name) -> StorePtr {
    return c10::make_intrusive<c10d::PrefixStore>(name, store);
  };
  Backends backends;
  backends.control = connect_gloo(part("control"), options, meeting.own_address, Group::control);

  // A rank on Gloo and a rank on NCCL would wait for each other.
  const bool cuda = options.device.value_or(c10::kCPU).is_cuda();
  const at::Tensor on_gpu = at::full({1}, cuda ? 1 : 0, c10::kLong);
  backends.control->all_reduce(on_gpu, ReduceOp::sum)->wait();
  const auto count = on_gpu.item<std::int64_t>();
  require(count == 0 || count == options.size, count, " of ", options.size,
          " ranks have a GPU and the others do not; give every rank one, or set "
          "LOCKSTEP_DEVICE=cpu on all");

  backends.data = cuda ? connect_nccl(part("data"), options, meeting.own_address)
                       : connect_gloo(part("data"), options, meeting.own_address, Group::data);
  // NCCL connects its ranks only for their first transfer.
  const at::Tensor first =
      at::full({1}, 1, at::dtype(c10::kFloat).device(options.device.value_or(c10::kCPU)));
  backends.data->all_reduce(first, ReduceOp::sum)->wait();
  TORCH_CHECK(first.item<int>() == options.size, "the first transfer gave a wrong sum");
  return backends;
}

}  // namespace lockstep::detail
