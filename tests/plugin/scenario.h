#pragma once

// Runs one training program through each of Lockstep's fronts, and through stock LibTorch in one
// process, and compares gradients and weights.

#include <lockstep/lockstep.h>
#include <torch/csrc/autograd/autograd.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plugin/events.h"
#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {

using OptimizerPtr = std::unique_ptr<torch::optim::Optimizer>;

enum class Front : std::uint8_t { plugin, sharded_plugin, ddp, sharded_gradients };
/// Those that show whole gradients.
inline const std::vector<Front> kFronts{Front::plugin, Front::sharded_plugin, Front::ddp};
std::string to_string(Front front);

/// What Plugin and DistributedDataParallel have in common.
class Attachment {
 public:
  Attachment(Front front, const World& world, torch::nn::Module& model,
             torch::optim::Optimizer& optimizer, const ddp::Options& options = {},
             std::int64_t accumulation_steps = 1);

  void initialize(const std::function<void()>& work);
  void backward(const at::Tensor& loss, const BackwardOptions& options = {});
  bool finalize_gradients();
  /// Whether the weights were updated.
  bool step();
  bool flush();
  void end_accumulation();
  void join();
  std::int64_t steps() const;
  /// Null for the front that has none.
  Plugin* plugin() { return plugin_ ? &*plugin_ : nullptr; }

 private:
  std::optional<Plugin> plugin_;
  std::optional<ddp::DistributedDataParallel> ddp_;
};

/// One rank's share of one micro-batch. The oracle plays every rank in turn.
struct Turn {
  Net& net;
  torch::optim::Optimizer& optimizer;
  int rank;
  int size;
  int step;
  int micro_batch;
  /// Null in the oracle.
  const World* world;
  std::function<void(const at::Tensor&, const BackwardOptions&)> run_backward;

  void backward(const at::Tensor& loss, const BackwardOptions& options = {}) const {
    run_backward(loss, options);
  }
  at::Tensor data(int part = 0, std::int64_t rows = 4) const {
    return batch(rank, step, 32 * micro_batch + part, rows);
  }
};

/// With decay, so that stepping a parameter that has no gradient shows.
OptimizerPtr make_adam(const std::vector<at::Tensor>& parameters);

struct Scenario {
  std::function<std::shared_ptr<Net>()> net = [] { return std::make_shared<Net>(); };
  std::function<OptimizerPtr(Net&)> optimizer = [](Net& n) { return make_adam(n.parameters()); };
  /// Once before each step, on all ranks alike.
  std::function<void(Net&, torch::optim::Optimizer&, int step)> prepare{};
  std::function<void(const Turn&)> work;
  /// How many steps a rank takes before it joins. Default: all.
  std::function<int(int rank)> steps_of{};
  int steps = 5;
  std::int64_t accumulation_steps = 1;
  /// An on_update hook multiplies the parameters by this, so it is only for a plugin.
  double shrink = 1;
  bool needs_whole_gradients = false;
};

struct Variant {
  Front front = Front::plugin;
  bool strict = false;
  /// Finalizes explicitly and compares the gradients, which takes another path than step() alone.
  bool inspect = false;
  ddp::Options options{};
  Events events{};
};

void expect_equal_to_oracle(const World& world, const Scenario& scenario, const Variant& variant);
/// On every front and both back ends, with one bucket and with many.
void expect_equal_to_oracle(const World& world, const Scenario& scenario);

}  // namespace lockstep::test
