#pragma once

#include <lockstep/ddp/detail/transport.h>

#include <deque>
#include <functional>
#include <memory>

namespace lockstep::test {

/// Holds a transport to NCCL's rules, which the CPU's does not need. A collective runs as late as
/// it can, when it or a later one is awaited, and strictly in order. Until then its tensors hold
/// NaN, so an early read shows in the result. It throws if they are written to, or if the ranks
/// start different collectives.
class StrictTransport : public detail::Transport {
 public:
  explicit StrictTransport(std::shared_ptr<detail::Transport> inner) : inner_(std::move(inner)) {}

  std::unique_ptr<detail::Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override;
  std::unique_ptr<detail::Transfer> broadcast(const at::Tensor& tensor, int root) override;
  std::unique_ptr<detail::Transfer> all_gather(const at::Tensor& output,
                                               const at::Tensor& input) override;
  std::unique_ptr<detail::Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                               const std::vector<std::int64_t>& sizes) override;
  void abort() override { inner_->abort(); }

  /// Runs the first `count` collectives that were started.
  void complete(std::int64_t count);
  bool idle() const { return queue_.empty(); }

  /// The bytes of all floating-point reductions started so far.
  std::int64_t reduced_bytes = 0;

 private:
  using Copies = std::vector<at::Tensor>;
  struct Queued {
    std::int64_t signature;
    std::vector<at::Tensor> tensors;
    Copies copies;
    std::function<std::unique_ptr<detail::Transfer>(const Copies&)> start;
  };
  std::unique_ptr<detail::Transfer> enqueue(Queued queued);

  std::shared_ptr<detail::Transport> inner_;
  std::deque<Queued> queue_;
  std::int64_t started_ = 0;
};

/// Puts a StrictTransport around the world's data transport while it lives.
class StrictScope {
 public:
  explicit StrictScope(const World& world);
  ~StrictScope();
  StrictScope(const StrictScope&) = delete;
  StrictScope& operator=(const StrictScope&) = delete;

  StrictTransport& transport() const { return *strict_; }

 private:
  const World& world_;
  std::shared_ptr<detail::Transport> inner_;
  std::shared_ptr<StrictTransport> strict_;
};

}  // namespace lockstep::test
