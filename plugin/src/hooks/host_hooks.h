#pragma once

#include <lockstep/plugin/plugin.h>
#include <lockstep/training/detail/step/step.h>

#include <lockstep/core/detail/hook_list.h>
#include "stand_in.h"
#include "weight_swaps.h"

namespace lockstep::detail {

/// What the host has registered with a plugin, and its place in the Step.
class HostHooks final : public StepHooks {
 public:
  struct ResultHook {
    std::function<void(const StepResult&)> call;
    Timing timing;
    void operator()(const StepResult& result) const { call(result); }
    explicit operator bool() const { return static_cast<bool>(call); }
  };

  HostHooks(const WeightSwaps& swaps, bool deferred) : swaps_(swaps), deferred_(deferred) {}

  void describe(Occasion occasion, Report& report) override;
  void begin_backward() override;
  void end_share(std::int64_t turn) override;
  void reset() override;
  void begin_step(HostCode& host) override;
  void gradients_final(HostCode& host) override;
  void begin_update() override;
  void before_result() override;
  void result_known(HostCode& host, const StepResult& result) override;
  void end_step(HostCode& host, const StepResult& result) override;
  void recover(Peers& peers, bool failed) override;
  void throw_failed_save(const CallSite& site) override;

  /// Makes the real optimizers' options and the stand-in's agree.
  void share_options() const {
    if (stand_in != nullptr) stand_in->synchronize();
  }
  /// Whether a hook must hear of a step's result before the next forward.
  bool has_prompt_hook() const;
  /// The Plugin's own. The observers see a step begin before the host's hooks, and the rest after.
  std::vector<StepHooks*> observers;
  StandIn* stand_in = nullptr;
  HookList<std::function<void()>> before_forward;
  HookList<std::function<void()>> after_forward;
  HookList<std::function<void()>> before_step;
  HookList<std::function<void()>> on_gradients;
  HookList<ResultHook> on_update;
  HookList<ResultHook> on_overflow;
  HookList<std::function<void(const StepResult&)>> on_step;
  HookList<std::function<void(const at::Tensor&, const Plugin::Carry&)>> on_resize;

  /// Steps refuse ranks that give `name` another value.
  struct Setting {
    std::string name;
    std::function<std::string()> value;
    /// Or only the plugin's first step does.
    bool lasts = true;
  };
  HookList<Setting> settings;

 private:
  /// Hooks see the options that either side has set, and so does the trainer afterwards.
  template <typename List, typename... Arguments>
  void run(HostCode& host, const List& list, const Arguments&... arguments) {
    if (list.empty()) return;
    host.run([&] { share_options(); });
    list.for_each([&](const auto& hook) { host.run([&] { hook(arguments...); }); });
    host.run([&] { share_options(); });
  }

  const WeightSwaps& swaps_;
  bool deferred_;
  bool started_ = false;
};

}  // namespace lockstep::detail
