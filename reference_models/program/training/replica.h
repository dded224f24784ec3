#pragma once

#include <lockstep/lockstep.h>

#include "output/console.h"
#include "training/batches.h"

namespace lockstep::vocoder {

/// A new model on `device`, with the weights that the run's seed gives.
std::shared_ptr<reference_models::Vocoder> seeded_model(const Settings& settings,
                                                        c10::Device device);

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Settings& settings,
                                                        const std::vector<at::Tensor>& parameters);

/// Seconds on the host. On a GPU, work shows up in the phase that waits for it. A
/// captured pass counts as backward.
struct StepTimes {
  double data = 0, forward = 0, backward = 0, update = 0, output = 0;

  double training() const { return data + forward + backward + update; }
  /// Each phase by name, in milliseconds a step.
  std::vector<std::pair<std::string, double>> per_step(int64_t steps) const;
};

/// One rank's model, optimizer and plugin: the training step that `train` and `compare` share.
class Replica {
 public:
  /// Collective. With `quiet`, the parameters that get no gradient are not listed.
  /// Rank 0 may give a model to `start` from, in place of a new one.
  Replica(const World& world, const Settings& settings, bool quiet = false,
          std::shared_ptr<reference_models::Vocoder> start = nullptr);

  reference_models::Vocoder& model() { return *model_; }
  Plugin& plugin() { return plugin_; }
  std::int64_t replays() const { return captured_ ? captured_->replays() : 0; }

  /// Collective. Data-dependent initialisation, on a whole global batch.
  void initialize(const Batches& batches);

  /// Forward and backward over this rank's share, in micro-batches. Returns its mean loss, or 0
  /// for an empty share.
  at::Tensor backward(const Examples& share, StepTimes& times);

  /// Such as "flowavenet tiny, 151,000 parameters, O2 bf16, 2 ranks on cpu".
  std::string description() const;

 private:
  Settings settings_;
  std::shared_ptr<reference_models::Vocoder> model_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  Plugin plugin_;
  std::optional<Capture> captured_;
};

}  // namespace lockstep::vocoder
