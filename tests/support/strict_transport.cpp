#include "support/strict_transport.h"

#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>

namespace lockstep::test {
namespace {

/// NaN in every floating-point type.
constexpr int kPoison = 0xff;

class LateTransfer : public detail::Transfer {
 public:
  LateTransfer(StrictTransport& transport, std::int64_t number)
      : transport_(transport), number_(number) {}
  void wait() override { transport_.complete(number_); }

 private:
  StrictTransport& transport_;
  std::int64_t number_;
};

std::int64_t signature_of(const char* kind, const at::Tensor& tensor, int argument) {
  detail::Hash hash;
  hash.add(kind).add(tensor.numel()).add(static_cast<int>(tensor.scalar_type())).add(argument);
  return static_cast<std::int64_t>(hash.value());
}

}  // namespace

std::unique_ptr<detail::Transfer> StrictTransport::enqueue(Queued queued) {
  for (const auto& tensor : queued.tensors) {
    if (!tensor.is_contiguous()) throw std::logic_error("a tensor is not contiguous");
    queued.copies.push_back(tensor.clone());
    detail::bytes_of(tensor).fill_(kPoison);
  }
  queue_.push_back(std::move(queued));
  return std::make_unique<LateTransfer>(*this, ++started_);
}

void StrictTransport::complete(std::int64_t count) {
  while (started_ - std::ssize(queue_) < count) {
    const Queued queued = std::move(queue_.front());
    queue_.pop_front();
    const at::Tensor bounds = at::tensor({queued.signature, ~queued.signature}, c10::kLong)
                                  .to(queued.tensors[0].device());
    inner_->all_reduce(bounds, ReduceOp::max)->wait();
    if (bounds[0].item<std::int64_t>() != ~bounds[1].item<std::int64_t>()) {
      throw std::logic_error("the ranks started different collectives");
    }
    queued.start(queued.copies)->wait();
    for (std::size_t i = 0; i < queued.tensors.size(); ++i) {
      if (!(detail::bytes_of(queued.tensors[i]) == kPoison).all().item<bool>()) {
        throw std::logic_error("a tensor was written to while in flight");
      }
      queued.tensors[i].variable_data().copy_(queued.copies[i]);
    }
  }
}

std::unique_ptr<detail::Transfer> StrictTransport::all_reduce(const at::Tensor& tensor,
                                                              ReduceOp op) {
  // The check for aborts on a GPU is no gradient.
  if (tensor.is_floating_point()) reduced_bytes += static_cast<std::int64_t>(tensor.nbytes());
  return enqueue({signature_of("all_reduce", tensor, static_cast<int>(op)),
                  {tensor},
                  {},
                  [this, op](const Copies& copies) { return inner_->all_reduce(copies[0], op); }});
}

std::unique_ptr<detail::Transfer> StrictTransport::broadcast(const at::Tensor& tensor, int root) {
  return enqueue(
      {signature_of("broadcast", tensor, root), {tensor}, {}, [this, root](const Copies& copies) {
         return inner_->broadcast(copies[0], root);
       }});
}

std::unique_ptr<detail::Transfer> StrictTransport::all_gather(const at::Tensor& output,
                                                              const at::Tensor& input) {
  return enqueue(
      {signature_of("all_gather", input, 0), {output, input}, {}, [this](const Copies& copies) {
         return inner_->all_gather(copies[0], copies[1]);
       }});
}

std::unique_ptr<detail::Transfer> StrictTransport::all_to_all(
    const at::Tensor& output, const at::Tensor& input, const std::vector<std::int64_t>& sizes) {
  return enqueue({signature_of("all_to_all", input, 0),
                  {output, input},
                  {},
                  [this, sizes](const Copies& copies) {
                    return inner_->all_to_all(copies[0], copies[1], sizes);
                  }});
}

StrictScope::StrictScope(const World& world) : world_(world) {
  detail::wrap_transport(world, [this](std::shared_ptr<detail::Transport> inner) {
    inner_ = std::move(inner);
    return strict_ = std::make_shared<StrictTransport>(inner_);
  });
}

StrictScope::~StrictScope() {
  EXPECT_TRUE(!strict_ || strict_->idle()) << "a collective was never awaited";
  detail::wrap_transport(world_, [this](const auto&) { return inner_; });
}

}  // namespace lockstep::test
