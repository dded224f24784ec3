// How much memory training holds between steps, and how much a step sends.

#include <ATen/Functions.h>
#include <linux/tcp.h>
#include <lockstep/plugin/plugin.h>
#include <malloc.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <torch/optim/adam.h>

#include <filesystem>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

/// All that this process has allocated and not freed, whoever asked for it.
double heap_bytes() {
  const auto heap = mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

/// What the system has sent on all of this process's connections, without TCP's own headers.
double sent_bytes() {
  double bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    tcp_info info{};
    socklen_t size = sizeof(info);
    if (getsockopt(std::stoi(file.path().filename()), IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      bytes += static_cast<double>(info.tcpi_bytes_sent - info.tcpi_bytes_retrans);
  }
  return bytes;
}

class State : public Workload {
 public:
  explicit State(const Job& job)
      : world_(make_world(job)),
        heap_before_(heap_bytes()),
        resident_before_(1024 * own_count("status", "VmRSS:")),
        model_(make_model(job)),
        optimizer_(model_->parameters(), job.lr),
        plugin_(world_, *model_, optimizer_,
                {.opt_level = OptLevel::O2,
                 .half_dtype = at::kBFloat16,
                 .keep_fp32 = model_->fp32_parameters(),
                 .max_grad_norm = 1.0,
                 .shard_optimizer = job.sharded,
                 .shard_gradients = job.shard_gradients,
                 .compact_masters = job.compact_masters,
                 .compact_moments = job.compact_moments}) {}

  Sample sample() override {
    const double start = now();
    const double resident = peak_in([this] { step(); });
    std::int64_t elements = 0;
    for (const auto& parameter : model_->parameters()) elements += parameter.numel();
    return {{"seconds", now() - start},
            {"held_bytes", heap_bytes() - heap_before_},
            {"resident_bytes", resident - resident_before_},
            {"elements", static_cast<double>(elements)}};
  }

 protected:
  /// Not the model's own loss, which would leave oneDNN's compiled kernels on the heap.
  void step() {
    std::vector<at::Tensor> sums;
    for (const auto& parameter : model_->parameters()) sums.push_back(parameter.sum(at::kFloat));
    plugin_.backward(at::stack(sums).sum());
    TORCH_CHECK(plugin_.step().applied(), "the step was skipped, so it may have made no state");
  }

  World world_;
  double heap_before_;
  double resident_before_;
  std::shared_ptr<reference_models::Vocoder> model_;
  torch::optim::Adam optimizer_;
  Plugin plugin_;
};

class Traffic final : public State {
 public:
  using State::State;

  Sample sample() override {
    std::int64_t bytes = 0;
    for (const auto& parameter : model_->parameters())
      bytes += parameter.numel() * parameter.element_size();
    // As many bytes in fp32, since World::all_reduce would send half values at twice their size.
    const auto all_reduce = [&] { world_.all_reduce(at::zeros({bytes / 4}, at::kFloat)); };
    const double start = now();
    const double step_bytes = sent_in([this] { step(); });
    return {{"seconds", now() - start},
            {"step_bytes", step_bytes},
            {"all_reduce_bytes", sent_in(all_reduce)}};
  }

 private:
  double sent_in(const std::function<void()>& action) {
    const double before = sent_bytes();
    action();
    // Until the others have it, some may still lie in a socket's buffer.
    world_.barrier();
    return sent_bytes() - before;
  }
};

}  // namespace

std::unique_ptr<Workload> make_state(const Job& job) {
  return std::make_unique<State>(job);
}

std::unique_ptr<Workload> make_traffic(const Job& job) {
  return std::make_unique<Traffic>(job);
}

}  // namespace lockstep::benchmarks
