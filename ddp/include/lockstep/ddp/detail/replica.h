#pragma once

#include <lockstep/ddp/options.h>
#include <lockstep/ddp/world.h>
#include <lockstep/kernels/detail/gradient_store.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Keeps one rank's copy of the models in step with the others, up to the optimizer's update.
/// Plugin and DistributedDataParallel are both built on it.
class Replica {
 public:
  struct Setup {
    ddp::Options options;
    /// Further "name = value" lines that all ranks must share.
    std::vector<std::string> settings;
    /// How a joined rank repeats the others' finalize_gradients() and step().
    std::function<void(const CallSite&)> finalize;
    std::function<void(const CallSite&)> step;
  };

  /// Collective. Compares the ranks, and copies rank 0's parameters and buffers.
  Replica(World world, ParameterSet& parameters, GradientStore& store, Setup setup,
          const CallSite& site);
  ~Replica();
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;

  void initialize(const std::function<void()>& work, const CallSite& site);
  void backward(BackwardPass pass, const CallSite& site);

  /// Collective. Reduces what is pending, and returns the factor that turns stored gradients into
  /// true ones; 0 if there is nothing to apply. The caller then makes the gradients final.
  double finalize(const CallSite& site);
  /// Collective. The same, or 1 after finalize(); also runs the guards and aligns the buffers.
  double begin_step(const CallSite& site);
  /// Collective, within a step. LibTorch's own operators round differently on unlike machines, so
  /// there all ranks take rank 0's values of `results`, or of the final gradients.
  void align(const std::vector<at::Tensor>& results);
  void align_gradients();
  /// Clears the gradients.
  void end_step();

  /// Collective. Throws DivergenceError if the replicas' weights differ.
  void compare(const std::string& call, const CallSite& site);
  /// Collective. World::join(), then compare().
  void join(const CallSite& site);

  /// Collective. What each rank's reducer has learnt, a row each. A gradient that comes late is
  /// rounded differently, so an exact resume needs this. Rows that do not fit are ignored.
  at::Tensor schedules(const CallSite& site);
  void set_schedules(const at::Tensor& all);

  std::int64_t steps() const;
  void set_steps(std::int64_t steps);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep::detail
