#pragma once

// Ready-made hooks. Each works until it is destroyed, which is before its plugin.

#include <lockstep/plugin/plugin.h>

#include <cstdint>
#include <functional>
#include <map>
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

/// An exponential moving average of the parameters, kept in at least fp32 and checkpointed. It
/// starts as the weights after the first update, and ignores skipped steps. It follows
/// Plugin::resize(), and starts afresh for a parameter that the host has replaced. It takes one
/// launch a step, and waits for the device only until the first update.
class WeightAverage {
 public:
  /// Throws UsageError unless 0 <= decay < 1.
  WeightAverage(Plugin& plugin, double decay, const std::string& name = "weight_average");

  /// Puts the average into the model until the scope ends, or the plugin does. One rank may do this
  /// alone, between steps; a step inside throws UsageError. Saving, loading, joining and detaching
  /// work on the trained weights meanwhile. Waits for the device.
  Scope swap_in();
  /// A CPU copy of the average, by parameter name; empty before the first update. Waits for the
  /// device.
  StateDict weights();

 private:
  void update(const double* skip);
  void forget_replaced();

  Plugin& plugin_;
  double decay_;
  std::map<std::string, at::Tensor> average_;
  /// The same tensors, in the order of the parameters. Undefined for one without an average.
  std::vector<at::Tensor> ordered_;
  /// For each name, the tensor's place among the parameters and how often it had changed.
  std::map<std::string, std::pair<std::size_t, std::int64_t>> sources_;
  std::int64_t revision_ = 0;
  /// The step that was averaged before its result was known.
  std::int64_t early_step_ = 0;
  detail::OwnedHooks hooks_;
};

/// Sets each group's learning rate to its initial one times `factor(updates applied so far)`.
/// The initial rates are checkpointed, so a resumed run changes its rate through `factor`. It is a
/// late hook: read a step's rate in before_step(), or after synchronize().
class LrSchedule {
 public:
  /// A factor that is negative or not finite throws UsageError, from the call that asked for it.
  LrSchedule(Plugin& plugin, std::function<double(std::int64_t)> factor,
             const std::string& name = "lr_schedule");

 private:
  void apply();

  Plugin& plugin_;
  std::function<double(std::int64_t)> factor_;
  /// For each optimizer and group.
  std::vector<std::vector<double>> initial_;
  detail::OwnedHooks hooks_;
};

/// Hands rank 0's sink one JSON object a step: `step`, the recorded means, `grad_norm`,
/// `loss_scale` and `skipped`. Non-finite numbers become null. All ranks have one, since it adds a
/// collective to each step.
///
/// A prompt log waits for the device in each step. On a GPU, a late one gives each line in the next
/// step instead, so the host calls flush() before it saves and at the end.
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
  void write_finished();

  Plugin& plugin_;
  std::vector<std::string> names_;
  std::function<void(const std::string&)> sink_;
  Timing timing_;
  std::shared_ptr<Line> current_, finished_;
  detail::OwnedHooks hooks_;
};

}  // namespace lockstep::hooks
