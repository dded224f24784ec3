#pragma once

#include <lockstep/amp/detail/engine.h>
#include <lockstep/ddp/detail/replica.h>
#include <lockstep/plugin/plugin.h>

#include "hook_list.h"
#include "stand_in.h"

namespace lockstep {

struct Plugin::Impl {
  Impl(const World& of_world, const Models& models, const Optimizers& optimizers,
       const PluginOptions& options, const CallSite& site);

  void finalize(const CallSite& site);
  StepResult step(const CallSite& site);
  void synchronize();
  /// Makes the real optimizers' options and the stand-in's agree.
  void share_options();
  /// Whether a hook must hear of a step's result before the next forward.
  bool has_prompt_hook() const;
  bool in_hook() const {
    return before_step.running() || before_forward.running() || after_forward.running() ||
           on_gradients.running() || on_update.running() || on_overflow.running() ||
           on_step.running() || states.running();
  }

  /// Collective. Throws unless the replicas agree and are between steps.
  void prepare_save(const CallSite& site);
  StateDict collect_state();
  void check_state(const StateDict& state);
  void load_state(const StateDict& state);
  /// Collective. Returns why the checkpoint cannot be used, if it cannot.
  std::optional<std::string> try_load(const std::filesystem::path& one, const CallSite& site);

  struct ResultHook {
    std::function<void(const StepResult&)> call;
    Timing timing;
    void operator()(const StepResult& result) const { call(result); }
    explicit operator bool() const { return static_cast<bool>(call); }
  };

  struct NamedState {
    std::string name;
    StateHooks hooks;
    /// Set by add_plugin().
    Plugin* plugin = nullptr;
  };
  HookHandle add_state(NamedState state);
  /// Whether `other` is part of this plugin's checkpoints.
  bool saves(const Impl& other);

  World world;
  bool sharded;
  detail::ParameterSet parameters;
  amp::detail::Config config;
  detail::GradientStore store;
  // Ranks are compared, and given rank 0's fp32 weights, before the engine casts them.
  detail::Replica replica;
  amp::detail::Engine engine;
  /// The Plugin's own.
  detail::StandIn* stand_in = nullptr;
  /// Whether the last step ended before its result was known. All ranks have the same value.
  bool result_is_late = false;
  /// How often weights were loaded.
  std::int64_t loads = 0;
  /// Lets a Capture notice that the plugin is gone.
  std::shared_ptr<void> alive = std::make_shared<bool>();

  detail::HookList<std::function<void()>> before_forward;
  detail::HookList<std::function<void()>> after_forward;
  detail::HookList<std::function<void()>> before_step;
  detail::HookList<std::function<void()>> on_gradients;
  detail::HookList<ResultHook> on_update;
  detail::HookList<ResultHook> on_overflow;
  detail::HookList<std::function<void(const StepResult&)>> on_step;
  detail::HookList<NamedState> states;
};

/// For the ready-made hooks and Capture.
struct detail::PluginAccess {
  using Impl = Plugin::Impl;
  static Impl& impl(const Plugin& plugin) { return plugin.impl(); }
};

}  // namespace lockstep
