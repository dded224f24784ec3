#pragma once

#include <lockstep/ddp/world.h>
#include <lockstep/reference_models/flowavenet.h>
#include <torch/optim/optimizer.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

namespace lockstep::benchmarks {

/// What run.py asks of this process. Each workload reads the members that concern it.
struct Job {
  c10::Device device = at::kCPU;
  /// Stock LibTorch rather than Lockstep.
  bool stock = false;
  reference_models::ModelConfig model{};
  bool half = false;
  /// For the transformer: under a loss scale, with all the checks of an fp16 step.
  bool scaled = false;
  bool sharded = false;
  bool shard_gradients = false;
  bool recompute = false;
  bool compact_masters = false;
  bool compact_moments = false;
  /// "adam", "rmsprop" or "lamb".
  std::string optimizer{};
  /// Time the GPU alone, behind other work.
  bool queued = false;
  /// For a step: replay it; note how much of its reduction overlaps; count its launches.
  bool capture = false;
  bool overlap = false;
  bool count = false;
  /// For a captured step: show gpu_counts.py where one replay and its tail start and end.
  bool marked = false;
  /// For a save: not in the background.
  bool blocking = false;
  /// For a save: beside so many others, all of which stay.
  std::int64_t kept = 0;
  /// For a restart.
  std::string folder{};
  /// For a step: with rescue checkpoints on, which would go to this folder.
  std::string rescue{};
  double lr = 0;
  /// For a step: these two options of the plugin.
  std::int64_t shares = 0;
  std::int64_t accumulation_steps = 1;
  std::int64_t clips = 1;
  std::int64_t frames = 0;
  /// Of the transformer.
  std::int64_t width = 0;
  std::int64_t tensors = 0;
  std::int64_t elements = 0;
  /// A file through which the ranks of stock LibTorch meet.
  std::string store{};
};

/// Has `seconds`, and whatever else the workload reports.
using Sample = std::map<std::string, double>;

class Workload {
 public:
  virtual ~Workload() = default;
  virtual Sample sample() = 0;
};

/// From gradients to new weights, on one rank.
std::unique_ptr<Workload> make_tail(const Job& job);
/// A whole training step.
std::unique_ptr<Workload> make_step(const Job& job);
std::unique_ptr<Workload> make_stock_step(const Job& job);
/// The same for a transformer of stock layers: at O2 if `half`, and else at O1.
std::unique_ptr<Workload> make_stock_layers(const Job& job);
/// Backward and step on `tensors` tiny parameters, where arithmetic costs nothing.
std::unique_ptr<Workload> make_bookkeeping(const Job& job);
/// The growth of the CPU's heap from making the model and training it at O2.
std::unique_ptr<Workload> make_state(const Job& job);
/// The bytes that such a step sends, and that an all-reduce of its gradients does.
std::unique_ptr<Workload> make_traffic(const Job& job);
/// How long a save keeps the loop waiting. The model is `tensors` tiny ones, if any.
std::unique_ptr<Workload> make_saves(const Job& job);
/// The peaks of a process that resumes, steps, saves and destroys its plugin.
std::unique_ptr<Workload> make_restart(const Job& job);
/// The bytes a second of LibTorch's simplest loops, over `elements` floats.
std::unique_ptr<Workload> make_bandwidth(const Job& job);
/// The floating-point operations a second of a plain product of two `elements`-sized matrices.
std::unique_ptr<Workload> make_products(const Job& job);
/// The checksums that compare replicas.
std::unique_ptr<Workload> make_checksums(const Job& job);

/// The time in seconds, after waiting for `device`.
double now(c10::Device device = at::kCPU);

/// A number of this process's, from /proc.
double own_count(const char* file, const std::string& key);

/// The most bytes that are resident during `action`.
double peak_in(const std::function<void()>& action);

World make_world(const Job& job);

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Job& job,
                                                        const torch::nn::Module& model);

/// `tensors` parameters of 16 elements.
std::shared_ptr<torch::nn::Module> make_tiny_tensors(const Job& job);

/// On the job's device. ActNorm stays the identity, as in the PyTorch peer.
std::shared_ptr<reference_models::Vocoder> make_model(const Job& job);

}  // namespace lockstep::benchmarks
