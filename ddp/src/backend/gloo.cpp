#include <lockstep/core/detail/libtorch.h>
#include <sched.h>

#include <algorithm>
#include <bit>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "backend/c10d_transport.h"
#include "backend/no_sigpipe.h"

namespace lockstep::detail {
namespace {

/// An all-reduce of integers by recursive doubling, run by the thread that waits for it. Gloo's
/// ring takes 2(N - 1) hops, which for a header is all latency; this takes about log2(N).
class Doubling : public Transfer {
 public:
  Doubling(c10d::Backend& backend, at::Tensor values, ReduceOp op)
      : backend_(backend), own_{std::move(values)}, theirs_{at::empty_like(own_[0])}, op_(op) {}

  void wait() override {
    const NoSigpipe no_sigpipe;
    const int rank = backend_.getRank();
    const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(backend_.getSize())));
    // Ranks beyond the largest power of two hand their values to a partner, and get the result.
    if (rank >= core) {
      backend_.send(own_, rank - core, kTag)->wait(kNoBackendTimeout);
      backend_.recv(own_, rank - core, kTag)->wait(kNoBackendTimeout);
      return;
    }
    const bool has_partner = rank + core < backend_.getSize();
    if (has_partner) {
      backend_.recv(theirs_, rank + core, kTag)->wait(kNoBackendTimeout);
      combine();
    }
    for (int bit = 1; bit < core; bit *= 2) {
      const auto receiving = backend_.recv(theirs_, rank ^ bit, kTag);
      backend_.send(own_, rank ^ bit, kTag)->wait(kNoBackendTimeout);
      receiving->wait(kNoBackendTimeout);
      combine();
    }
    if (has_partner) backend_.send(own_, rank + core, kTag)->wait(kNoBackendTimeout);
  }

 private:
  static constexpr int kTag = 1;

  void combine() {
    auto* own = own_[0].data_ptr<std::int64_t>();
    const auto* theirs = theirs_[0].const_data_ptr<std::int64_t>();
    std::transform(own, own + own_[0].numel(), theirs, own, [this](std::int64_t a, std::int64_t b) {
      return op_ == ReduceOp::sum ? a + b : op_ == ReduceOp::min ? std::min(a, b) : std::max(a, b);
    });
  }

  c10d::Backend& backend_;
  std::vector<at::Tensor> own_;
  std::vector<at::Tensor> theirs_;
  ReduceOp op_;
};

class GlooTransport : public C10dTransport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> backend, Group group)
      : C10dTransport(std::move(backend)), group_(group) {}

  std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    // Control messages are awaited as soon as they start.
    if (group_ == Group::control && tensor.scalar_type() == c10::kLong && op != ReduceOp::product) {
      return std::make_unique<Doubling>(backend(), tensor, op);
    }
    return C10dTransport::all_reduce(tensor, op);
  }

  /// Gloo has no abort, but a receive that times out fails all pending work and closes every
  /// connection. One from a peer that is already gone throws earlier, so each peer is tried.
  void abort() override {
    constexpr int kUnusedTag = 0x10c57e9;
    const NoSigpipe no_sigpipe;
    for (int peer = 0; peer < backend().getSize(); ++peer) {
      if (peer == backend().getRank()) continue;
      try {
        std::vector<at::Tensor> nothing{at::empty({1})};
        backend().recv(nothing, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failing is the point
      }
    }
  }

 private:
  Group group_;
};

/// Threads that start in this scope do not preempt others on waking. Gloo's event loop spins while
/// a sender holds its connection's lock, so on busy cores preempting one costs a whole time slice.
Scope start_threads_as_batch() {
  static constexpr sched_param kNoPriority{};
  const bool changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &kNoPriority) == 0;
  return Scope([changed] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &kNoPriority);
  });
}

}  // namespace

std::shared_ptr<Transport> connect_gloo(const StorePtr& store, const WorldOptions& options,
                                        const std::string& own_address, Group group) {
  using Gloo = c10d::ProcessGroupGloo;
  const Scope batch = start_threads_as_batch();
  auto settings = Gloo::Options::create();
  settings->threads = group == Group::control ? 1 : 2;
  settings->devices.push_back(options.network_interface.empty()
                                  ? Gloo::createDeviceForHostname(own_address)
                                  : Gloo::createDeviceForInterface(options.network_interface));
  auto backend = libtorch::connect<Gloo>(
      std::chrono::ceil<std::chrono::milliseconds>(options.limits.rendezvous), kNoBackendTimeout,
      settings, store, options.rank, options.size);
  return std::make_shared<GlooTransport>(std::move(backend), group);
}

}  // namespace lockstep::detail
