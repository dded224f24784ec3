#pragma once

#include <lockstep/checkpoint/detail/rescuer.h>

#include "hooks/host_hooks.h"
#include "hooks/rates.h"
#include "shares.h"

namespace lockstep {

/// For the plugin's own parts.
struct detail::PluginAccess {
  using Impl = Plugin::Impl;
  static Impl& impl(const Plugin& plugin) { return plugin.impl(); }
};

/// A Step over replicas and mixed precision.
struct Plugin::Impl final : detail::Run::Front, detail::StepHooks {
  Impl(const World& of_world, const Models& models, const Optimizers& optimizers,
       const PluginOptions& options, const CallSite& site);

  /// Runs the last step's hooks. With other ranks, what they throw waits for a collective call.
  void read_result() { world.size() == 1 ? step.synchronize() : step.read_result(); }
  Scope meet_between_steps(const std::string& call, const CallSite& site) override {
    Scope trained = swaps.suspend();
    if (shares) shares->rest();
    step.host_code().run([&] { hooks.share_options(); });
    step.meet_between_steps(call, site);
    return trained;
  }
  Scope with_trained_weights() override { return swaps.suspend(); }
  void share_options() override { hooks.share_options(); }
  void before_load() override { swaps.forget_buffers(); }
  void after_load() override {
    hooks.share_options();
    rates.apply();
  }
  /// Before a forward, a backward or a step: gives new groups their saved state.
  void follow_groups(bool after_forward) {
    hooks.share_options();
    if (run.training.follow_groups(after_forward)) hooks.share_options();
  }
  void begin_step(detail::HostCode& host) override {
    host.run([&] { follow_groups(true); });
  }
  void describe(detail::Occasion /*occasion*/, detail::Report& /*report*/) override {
    run.require_whole();
    run.training.require_all_groups();
  }
  /// For a call that reads the weights, which is collective only with sharded masters.
  void before_reading(const CallSite& site);
  /// What `read` gives after that, unless a fault may have spoilt it.
  StateDict read_weights(const std::function<StateDict()>& read, const CallSite& site);
  std::int64_t steps() const { return step.progress().steps; }
  /// Whether reading the masters takes all ranks.
  bool shards_masters() const { return engine.weights.shards_masters(); }

  World world;
  detail::Workspace work;
  const detail::Config& config = work.config;
  detail::Parameters& parameters = work.parameters;
  // Ranks are compared, and given rank 0's fp32 weights, before the engine casts them.
  std::unique_ptr<detail::Replicas> replicas;
  amp::detail::Engine engine{work};
  detail::WeightSwaps swaps{parameters, work.cleanups};
  detail::HostHooks hooks{swaps, config.deferred};
  detail::Rates rates{parameters, hooks};
  detail::Step step{work, *replicas, engine, &hooks};
  detail::Run run{world, work, engine, step, *replicas, *this};
  detail::Saver saver{run};
  detail::Rescuer rescuer{run, saver};
  std::optional<detail::Shares> shares;
  /// Lets a Capture notice that the plugin is gone.
  std::shared_ptr<void> alive = std::make_shared<bool>();
};

}  // namespace lockstep
