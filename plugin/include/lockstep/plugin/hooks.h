#pragma once

// Ready-made hooks, built on Plugin's public calls. Each works until it is destroyed, which is
// before its plugin.

#include <lockstep/plugin/plugin.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Removes its hooks when destroyed.
class OwnedHooks {
 public:
  OwnedHooks() = default;
  ~OwnedHooks() {
    for (const auto& handle : handles_) handle.remove();
  }
  OwnedHooks(const OwnedHooks&) = delete;
  OwnedHooks& operator=(const OwnedHooks&) = delete;

  void add(const HookHandle& handle) { handles_.push_back(handle); }

 private:
  std::vector<HookHandle> handles_;
};

}  // namespace lockstep::detail

namespace lockstep::hooks {

/// An exponential moving average of the parameters and the floating-point buffers, kept in at least
/// fp32 and checkpointed. It starts as their values after the first update, and ignores skipped
/// steps. It follows Plugin::resize(), and starts afresh for a parameter that the program has
/// replaced or a buffer with a new shape. It takes one launch a step, and one more for each master
/// that is frozen or compact. It waits for the device only until the first update.
class WeightAverage {
 public:
  /// Throws UsageError unless 0 <= decay < 1. It calls Plugin::unshard_masters().
  WeightAverage(Plugin& plugin, double decay, const std::string& name = "weight_average");

  /// Plugin::swap_in() of the average. Waits for the device.
  Scope swap_in();
  /// A CPU copy of the parameters' average, by name; empty before the first update. Waits for the
  /// device.
  StateDict weights();

 private:
  struct Averages;

  Plugin& plugin_;
  std::shared_ptr<Averages> averages_;
  detail::OwnedHooks hooks_;
};

/// Multiplies each group's learning rate by `factor(updates applied so far)`. It composes with
/// other schedules and schedulers. A rate that the program sets holds, and moves with the factor
/// from there on. It is a late hook: read or set a step's rate in before_step(), or after
/// synchronize().
class LrSchedule {
 public:
  /// A factor that is negative or not finite throws UsageError, from the call that asked for it.
  LrSchedule(Plugin& plugin, std::function<double(std::int64_t)> factor,
             const std::string& name = "lr_schedule") {
    hooks_.add(plugin.add_schedule(std::move(factor), name));
  }

 private:
  detail::OwnedHooks hooks_;
};

/// A ReduceLROnPlateauScheduler that all ranks agree on, and that is checkpointed.
class PlateauSchedule {
 public:
  using Scheduler = torch::optim::ReduceLROnPlateauScheduler;

  /// Works on a copy of `scheduler`, which has not been stepped.
  PlateauSchedule(Plugin& plugin, const Scheduler& scheduler, const std::string& name = "plateau");

  /// Collective, and not for use while ranks have joined. Steps the scheduler with the mean of the
  /// ranks' metrics, each of which is over `count` samples, and returns that. A rank without one
  /// gives a count of 0; if all do, it throws UsageError. Waits for the last step's result.
  double step(double metric, std::int64_t count = 1, const CallSite& site = {});

 private:
  Plugin& plugin_;
  Scheduler initial_;
  std::unique_ptr<Scheduler> current_;
  std::vector<float> metrics_;
  detail::OwnedHooks hooks_;
};

/// Hands rank 0's sink one JSON object a step: `step`, the recorded means, the first group's `lr`
/// unless that is one of them, `grad_norm`, `loss_scale` and `skipped`. Non-finite numbers become
/// null. All ranks have one, since it adds a collective to each step.
///
/// A prompt log waits for the device in each step. On a GPU, a late one gives each line in the next
/// step instead, so the program calls flush() before it saves and at the end.
class MetricsLog {
 public:
  /// `names` lists what record() may be given, in the same order on all ranks. Throws UsageError
  /// for a name that is taken or that JSON would have to escape.
  MetricsLog(Plugin& plugin, std::vector<std::string> names,
             std::function<void(const std::string&)> sink, Timing timing = Timing::prompt);

  /// Adds this rank's mean `value` over `count` samples to the current step. Does not communicate.
  /// Throws UsageError for an unknown name, or a value that has not one element.
  void record(const std::string& name, const at::Tensor& value, std::int64_t count = 1);
  /// Collective, and not for use while ranks have joined. Gives the line that is still to come, if
  /// there is one, and then waits for the device.
  void flush(const CallSite& site = {});

 private:
  struct Line;
  void end_step(const StepResult& result);
  std::optional<std::string> take_finished();
  void write_finished();

  Plugin& plugin_;
  std::vector<std::string> names_;
  std::function<void(const std::string&)> sink_;
  Timing timing_;
  std::shared_ptr<Line> current_, finished_;
  detail::OwnedHooks hooks_;
};

}  // namespace lockstep::hooks
