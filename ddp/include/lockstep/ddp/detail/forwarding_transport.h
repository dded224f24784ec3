#pragma once

#include <lockstep/ddp/detail/transport.h>

#include <utility>

namespace lockstep::detail {

/// A layer for wrap_transport() that passes on whatever its subclass does not override.
class ForwardingTransport : public Transport {
 public:
  void wrap(std::shared_ptr<Transport> inner) { inner_ = std::move(inner); }

  std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    return inner_->all_reduce(tensor, op);
  }
  std::unique_ptr<Transfer> broadcast(const at::Tensor& tensor, int root) override {
    return inner_->broadcast(tensor, root);
  }
  std::unique_ptr<Transfer> all_gather(const at::Tensor& output, const at::Tensor& input) override {
    return inner_->all_gather(output, input);
  }
  std::unique_ptr<Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                       const std::vector<std::int64_t>& sizes) override {
    return inner_->all_to_all(output, input, sizes);
  }
  void abort() override { inner_->abort(); }
  std::optional<std::string> failure() override { return inner_->failure(); }

 private:
  std::shared_ptr<Transport> inner_;
};

}  // namespace lockstep::detail
