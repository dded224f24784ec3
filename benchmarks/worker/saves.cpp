// What saving and resuming cost a training loop.

#include <ATen/Functions.h>
#include <lockstep/plugin/plugin.h>
#include <unistd.h>

#include <cstring>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

namespace fs = std::filesystem;

struct Trainer {
  explicit Trainer(const Job& job)
      : world(make_world(job)),
        model(job.tensors > 0 ? make_tiny_tensors(job) : make_model(job)),
        optimizer(make_optimizer(job, *model)),
        plugin(std::make_unique<Plugin>(
            world, *model, *optimizer,
            PluginOptions{.opt_level = job.half ? OptLevel::O2 : OptLevel::O0,
                          .shard_optimizer = job.sharded,
                          .compact_masters = job.compact_masters,
                          .compact_moments = job.compact_moments})) {
    for (const auto& parameter : model->parameters())
      weight_bytes += sizeof(float) * parameter.numel();
  }

  /// It has no activations, so it is the smallest step that there can be.
  void step() const {
    std::vector<at::Tensor> sums;
    for (const auto& parameter : model->parameters()) sums.push_back(parameter.sum(at::kFloat));
    plugin->backward(at::stack(sums).sum());
    TORCH_CHECK(plugin->step().applied(), "the step was skipped, so it may have made no state");
  }
  /// A weight and two moments.
  std::size_t state_bytes() const { return 3 * weight_bytes; }

  World world;
  std::shared_ptr<torch::nn::Module> model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::unique_ptr<Plugin> plugin;
  std::size_t weight_bytes = 0;
};

/// Takes one sample. The first run in a folder resumes nothing.
class Restart final : public Workload, Trainer {
 public:
  explicit Restart(const Job& job) : Trainer(job), root_(job.folder) {}

  Sample sample() override {
    const double start = now();
    const double read_before = own_count("io", "rchar:");
    Sample result{{"resume_bytes", peak_in([&] { plugin->resume(root_); })}};
    result["seconds"] = now() - start;
    result["read_bytes"] = own_count("io", "rchar:") - read_before;
    result["step_bytes"] = peak_in([&] {
      for (int k = 0; k < 3; ++k) step();
    });
    result["save_bytes"] = peak_in([&] { plugin->save(root_, {.keep_last = 1}); });
    result["end_bytes"] = peak_in([&] { plugin.reset(); });
    result["weight_bytes"] = static_cast<double>(weight_bytes);
    result["state_bytes"] = static_cast<double>(state_bytes());
    return result;
  }

 private:
  fs::path root_;
};

class Saves final : public Workload, Trainer {
 public:
  explicit Saves(const Job& job)
      : Trainer(job),
        options_{.keep_last = job.kept > 0 ? 0 : 1, .background = !job.blocking},
        root_(world.broadcast(fs::temp_directory_path() / c10::str("lockstep-bench-", getpid()))) {
    for (std::int64_t k = 0; k < job.kept; ++k) {
      step();
      plugin->save(root_, options_);
    }
    step();
  }
  ~Saves() override {
    std::error_code ignored;
    if (world.is_main()) fs::remove_all(root_, ignored);
  }

  Sample sample() override {
    // The slowest rank's sample counts, so all need rank 0's time.
    const double copy =
        options_.background ? world.mean(copy_seconds(), world.is_main() ? 1 : 0) : 0;
    world.barrier();
    const double start = now(world.device());
    plugin->save(root_, options_);
    const double seconds = now() - start;
    plugin->wait_for_save();
    return {{"seconds", seconds},
            {"copy_seconds", copy},
            {"state_bytes", static_cast<double>(state_bytes())}};
  }

 private:
  /// One memcpy of the state's size on rank 0, between memory that has been touched.
  double copy_seconds() {
    if (!world.is_main()) return 0;
    from_.resize(state_bytes(), 1);
    to_.resize(state_bytes(), 2);
    const double start = now();
    std::memcpy(to_.data(), from_.data(), state_bytes());
    return now() - start;
  }

  SaveOptions options_;
  fs::path root_;
  std::vector<char> from_, to_;
};

}  // namespace

std::unique_ptr<Workload> make_saves(const Job& job) {
  return std::make_unique<Saves>(job);
}

std::unique_ptr<Workload> make_restart(const Job& job) {
  return std::make_unique<Restart>(job);
}

}  // namespace lockstep::benchmarks
