#pragma once

#include <lockstep/ddp/detail/transport.h>

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace lockstep::detail {

/// The monitor's limits replace the back ends' own.
constexpr std::chrono::milliseconds kNoBackendTimeout = std::chrono::hours(24 * 365);

class C10dTransport : public Transport {
 public:
  explicit C10dTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  std::unique_ptr<Transfer> broadcast(const at::Tensor& tensor, int root) override;
  std::unique_ptr<Transfer> all_gather(const at::Tensor& output, const at::Tensor& input) override;

 protected:
  c10d::Backend& backend() const { return *backend_; }

  virtual std::unique_ptr<Transfer> started(c10::intrusive_ptr<c10d::Work> work);

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

enum class Group : std::uint8_t { control, data };

using StorePtr = c10::intrusive_ptr<c10d::Store>;

std::shared_ptr<Transport> connect_gloo(const StorePtr& store, const WorldOptions& options,
                                        const std::string& own_address, Group group);
std::shared_ptr<Transport> connect_nccl(const StorePtr& store, const WorldOptions& options,
                                        const std::string& own_address);

}  // namespace lockstep::detail
