#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "backend/c10d_transport.h"

namespace lockstep::detail {
namespace {

class GlooTransport : public C10dTransport {
 public:
  using C10dTransport::C10dTransport;

  /// Gloo has no abort, but a receive that times out fails all pending work and closes every
  /// connection. One from a peer that is already gone throws earlier, so each peer is tried.
  void abort() override {
    constexpr int kUnusedTag = 0x10c57e9;
    for (int peer = 0; peer < backend().getSize(); ++peer) {
      if (peer == backend().getRank()) continue;
      try {
        std::vector<at::Tensor> nothing{at::empty({1})};
        backend().recv(nothing, peer, kUnusedTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): failing is the point
      }
    }
  }
};

}  // namespace

std::shared_ptr<Transport> connect_gloo(const StorePtr& store, const WorldOptions& options,
                                        const std::string& own_address, int threads) {
  using Gloo = c10d::ProcessGroupGloo;
  auto settings = Gloo::Options::create(
      std::chrono::ceil<std::chrono::milliseconds>(options.limits.rendezvous));
  settings->threads = threads;
  settings->devices.push_back(options.interface.empty()
                                  ? Gloo::createDeviceForHostname(own_address)
                                  : Gloo::createDeviceForInterface(options.interface));
  c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Gloo>(store, options.rank, options.size, settings);
  backend->setTimeout(kNoBackendTimeout);
  return std::make_shared<GlooTransport>(std::move(backend));
}

}  // namespace lockstep::detail
