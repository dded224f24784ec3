#pragma once

// Holds a kind of trainer to stock LibTorch in one process.

#include <lockstep/lockstep.h>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {

using OptimizerPtr = std::unique_ptr<torch::optim::Optimizer>;

/// A host's model and optimizer. The same code runs with a plugin and without one.
struct Loop {
  virtual ~Loop() = default;
  virtual Models models() = 0;
  /// The tensors that it uses now.
  virtual std::vector<at::Tensor> tensors() = 0;
  virtual at::Tensor loss(const at::Tensor& rows) = 0;
  virtual void before_step(int /*step*/) {}

  OptimizerPtr optimizer;
  /// Null in one process.
  Plugin* plugin = nullptr;
};

struct Trial {
  std::function<std::unique_ptr<Loop>()> make;
  PluginOptions options{};
  /// Steps through a closure.
  bool closure = false;
  /// Ranks get unequal shares, and say how large.
  bool uneven = false;
  /// What a resumed program does before it resumes.
  std::function<void(Loop&)> rebuild{};
  std::vector<OptLevel> levels{OptLevel::O0, OptLevel::O2};
  /// If not, a resumed run is held to the tolerances.
  bool same_bits = true;
  /// At O0 and at O2, as a share of how far training moves the weights.
  std::array<double, 2> tolerances{1e-4, 0.05};
};

template <typename Kind, typename... Arguments>
std::function<std::unique_ptr<Loop>()> making(Arguments... arguments) {
  return [=] { return std::make_unique<Kind>(arguments...); };
}

/// At O0 and O2, eight steps end where one process does, with equal replicas. A new start from a
/// checkpoint after any of three of them ends with the same bits.
void expect_like_one_process(Rank& rank, const Trial& trial);

/// This rank's part of the twelve rows of a step.
at::Tensor share(const World& world, int step, bool uneven = false);
/// With an eps that keeps the rounding of a tiny gradient from becoming a whole update.
OptimizerPtr adam(const std::vector<at::Tensor>& parameters, double rate = 1e-2);
OptimizerPtr momentum(const std::vector<at::Tensor>& parameters);

/// Fits `points` to the rows, as a scene is fitted to views.
at::Tensor scene_loss(const at::Tensor& points, const at::Tensor& rows);
/// Puts `fresh` in the place of `old`, with the moments that `reshape` makes of the old ones.
void swap_tensor(torch::optim::Optimizer& optimizer, at::Tensor& old, const at::Tensor& fresh,
                 const std::function<at::Tensor(const at::Tensor&)>& reshape);

}  // namespace lockstep::test
