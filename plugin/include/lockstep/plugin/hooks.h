#pragma once

// Ready-made hooks, built on Plugin's public calls. Each works until it is destroyed, which is
// before its plugin.

#include <lockstep/plugin/plugin.h>

#include <cstdint>
#include <functional>
#include <map>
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
/// starts as the weights after the first update, and ignores skipped steps.
class WeightAverage {
 public:
  /// Throws UsageError unless 0 <= decay < 1.
  WeightAverage(Plugin& plugin, double decay, const std::string& name = "weight_average");

  /// Puts the average into the model until the scope ends. One rank may do this alone, between
  /// steps. The masters lose nothing, unless master_params() is called meanwhile. Waits for the
  /// device.
  Scope swap_in();
  /// A CPU copy of the average, by parameter name; empty before the first update. Waits for the
  /// device.
  StateDict weights();

 private:
  void update();

  Plugin& plugin_;
  double decay_;
  std::map<std::string, at::Tensor> average_;
  detail::OwnedHooks hooks_;
};

/// Sets each group's learning rate to its initial one times `factor(updates applied so far)`.
/// The initial rates are checkpointed, so a resumed run changes its rate through `factor`.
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
/// collective to each step. That waits for the device.
class MetricsLog {
 public:
  /// `names` lists what record() may be given, in the same order on all ranks. Throws UsageError
  /// for a name that is taken or that JSON would have to escape.
  MetricsLog(Plugin& plugin, std::vector<std::string> names,
             std::function<void(const std::string&)> sink);

  /// Adds this rank's mean `value` over `count` samples to the current step. Does not communicate.
  /// Throws UsageError for an unknown name, or a value that has not one element.
  void record(const std::string& name, const at::Tensor& value, std::int64_t count = 1);

 private:
  struct Sum {
    at::Tensor total;
    std::int64_t count = 0;
  };
  void write(const StepResult& result);

  Plugin& plugin_;
  std::vector<std::string> names_;
  std::function<void(const std::string&)> sink_;
  std::vector<Sum> sums_;
  detail::OwnedHooks hooks_;
};

}  // namespace lockstep::hooks
