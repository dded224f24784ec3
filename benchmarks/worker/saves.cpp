// What saving costs a training loop.

#include <ATen/Functions.h>
#include <lockstep/plugin/plugin.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

namespace fs = std::filesystem;

class Saves final : public Workload {
 public:
  explicit Saves(const Job& job)
      : blocking_(job.blocking),
        world_(make_world(job)),
        model_(job.tensors > 0 ? make_tiny_tensors(job) : make_model(job)),
        optimizer_(make_optimizer(job, *model_)),
        plugin_(world_, *model_, *optimizer_,
                {.opt_level = job.half ? OptLevel::O2 : OptLevel::O0,
                 .shard_optimizer = job.sharded,
                 .compact_masters = job.compact_masters,
                 .compact_moments = job.compact_moments}),
        root_(world_.broadcast(fs::temp_directory_path() / c10::str("lockstep-bench-", getpid()))) {
    std::vector<at::Tensor> sums;
    for (const auto& parameter : model_->parameters()) {
      sums.push_back(parameter.sum(at::kFloat));
      // A weight and two moments.
      bytes_ += 3 * sizeof(float) * parameter.numel();
    }
    plugin_.backward(at::stack(sums).sum());
    TORCH_CHECK(plugin_.step().applied(), "the step was skipped, so it may have made no state");
  }
  ~Saves() override {
    std::error_code ignored;
    if (world_.is_main()) fs::remove_all(root_, ignored);
  }

  Sample sample() override {
    // The slowest rank's sample counts, so all need rank 0's time.
    const double copy = blocking_ ? 0 : world_.mean(copy_seconds(), world_.is_main() ? 1 : 0);
    world_.barrier();
    const double resident = resident_bytes("VmRSS:");
    // Starts the peak afresh.
    std::ofstream("/proc/self/clear_refs") << 5;
    const double start = now(world_.device());
    plugin_.save(root_, {.keep_last = 1, .background = !blocking_});
    const double seconds = now() - start;
    plugin_.wait_for_save();
    return {{"seconds", seconds},
            {"copy_seconds", copy},
            {"growth_bytes", resident_bytes("VmHWM:") - resident},
            {"state_bytes", static_cast<double>(bytes_)}};
  }

 private:
  static double resident_bytes(const std::string& key) {
    std::ifstream status("/proc/self/status");
    double kilobytes = 0;
    for (std::string word; status >> word && word != key;) {
    }
    status >> kilobytes;
    return 1024 * kilobytes;
  }

  /// One memcpy of the state's size on rank 0, between memory that has been touched.
  double copy_seconds() {
    if (!world_.is_main()) return 0;
    from_.resize(bytes_, 1);
    to_.resize(bytes_, 2);
    const double start = now();
    std::memcpy(to_.data(), from_.data(), bytes_);
    return now() - start;
  }

  bool blocking_;
  World world_;
  std::shared_ptr<torch::nn::Module> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  Plugin plugin_;
  fs::path root_;
  std::size_t bytes_ = 0;
  std::vector<char> from_, to_;
};

}  // namespace

std::unique_ptr<Workload> make_saves(const Job& job) {
  return std::make_unique<Saves>(job);
}

}  // namespace lockstep::benchmarks
