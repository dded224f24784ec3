#include "backend/tcp.h"

#include <c10/core/thread_pool.h>

#include <future>

#include "backend/collectives.h"

namespace lockstep::detail {
namespace {

class Pending : public Transfer {
 public:
  explicit Pending(std::future<void> done) : done_(std::move(done)) {}
  void wait() override { done_.get(); }

 private:
  std::future<void> done_;
};

class TcpTransport : public Transport {
 public:
  TcpTransport(std::vector<std::shared_ptr<Lane>> lanes, bool threaded) : lanes_(std::move(lanes)) {
    while (threaded && threads_.size() < lanes_.size()) {
      threads_.push_back(std::make_unique<c10::ThreadPool>(1));
    }
  }
  /// A thread may be in a transfer that nobody awaits.
  ~TcpTransport() override { TcpTransport::abort(); }

  std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) override {
    return start([=](Lane& lane) { collectives::all_reduce(lane, tensor, op); });
  }
  std::unique_ptr<Transfer> broadcast(const at::Tensor& tensor, int root) override {
    return start([=](Lane& lane) { collectives::broadcast(lane, tensor, root); });
  }
  std::unique_ptr<Transfer> all_gather(const at::Tensor& output, const at::Tensor& input) override {
    return start([=](Lane& lane) { collectives::all_gather(lane, output, input); });
  }
  std::unique_ptr<Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                       const std::vector<std::int64_t>& sizes) override {
    return start([=](Lane& lane) { collectives::all_to_all(lane, output, input, sizes); });
  }
  void abort() override {
    for (const auto& lane : lanes_) lane->abort();
  }

 private:
  std::unique_ptr<Transfer> start(std::function<void(Lane&)> collective) {
    const std::size_t turn = started_++ % lanes_.size();
    // The tensors are let go before wait() returns, so that the host frees them, and at once.
    auto work = [lane = lanes_[turn], held = std::move(collective)]() mutable {
      std::exchange(held, nullptr)(*lane);
    };
    if (threads_.empty()) {
      return std::make_unique<Pending>(std::async(std::launch::deferred, std::move(work)));
    }
    auto task = std::make_shared<std::packaged_task<void()>>(std::move(work));
    auto pending = std::make_unique<Pending>(task->get_future());
    threads_[turn]->run([task] { (*task)(); });
    return pending;
  }

  std::vector<std::shared_ptr<Lane>> lanes_;
  std::vector<std::unique_ptr<c10::ThreadPool>> threads_;
  std::size_t started_ = 0;
};

}  // namespace

std::shared_ptr<Transport> transport_in_place(std::shared_ptr<Lane> lane) {
  return std::make_shared<TcpTransport>(std::vector{std::move(lane)}, false);
}

std::shared_ptr<Transport> transport_in_background(
    const std::vector<std::shared_ptr<Lane>>& lanes) {
  return std::make_shared<TcpTransport>(lanes, true);
}

}  // namespace lockstep::detail
