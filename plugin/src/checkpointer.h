#pragma once

#include <lockstep/plugin/plugin.h>
#include <lockstep/training/detail/host_code.h>

#include "hook_list.h"

namespace lockstep::detail {

/// For the plugin's parts, the ready-made hooks and Capture.
struct PluginAccess {
  using Impl = Plugin::Impl;
  static Impl& impl(const Plugin& plugin) { return plugin.impl(); }
};

/// Saves and loads a plugin and the state that was added to it. Rank 0 alone touches files, whose
/// format is in src/storage. The calls that take a site are collective, and mean what Plugin's do.
class Checkpointer {
 public:
  using Path = std::filesystem::path;

  explicit Checkpointer(PluginAccess::Impl& plugin) : plugin_(plugin) {}

  /// Like StateHooks::check, for state that must fit the checkpoint's own weights.
  using WeightsCheck = std::function<void(const StateDict& state, const StateDict& weights)>;

  HookHandle add_state(const std::string& name, StateHooks hooks, WeightsCheck check = {});
  HookHandle add_plugin(const std::string& name, Plugin& other);

  Path save(const Path& root, const SaveOptions& options, const CallSite& site);
  void load(const Path& path, const CallSite& site);
  std::optional<Path> resume(const Path& root, const CallSite& site);
  StateDict weights(const CallSite& site);
  void export_weights(const Path& file, const CallSite& site);
  LoadReport load_weights(const Path& path, const LoadOptions& options, const CallSite& site);
  /// For a call that reads the weights, which is collective only with sharded masters.
  void before_reading(const CallSite& site);

  /// How often weights were loaded.
  std::int64_t loads() const { return loads_; }

 private:
  /// Either hooks or another plugin.
  struct Added {
    std::string name;
    StateHooks hooks{};
    WeightsCheck check_weights{};
    Plugin* plugin = nullptr;
  };
  using Problem = std::optional<std::string>;

  static void throw_if(const Problem& problem) {
    if (problem) throw CheckpointError(*problem);
  }
  HookHandle add(Added added);
  /// This plugin, and all that are part of its checkpoints.
  std::vector<PluginAccess::Impl*> family() const;
  std::vector<Scope> rest(const std::string& call, const CallSite& site);
  Problem attempt(const std::string& what, bool takes_part, const std::function<void()>& work,
                  const CallSite& site);
  Problem try_load(const Path& one, const CallSite& site);
  StateDict read_weights(const Path& path) const;
  StateDict collect(HostCode& host);
  void check(const StateDict& stored, HostCode& host);
  void restore(const StateDict& stored, HostCode& host);

  PluginAccess::Impl& plugin_;
  HookList<Added> added_;
  std::int64_t loads_ = 0;
};

}  // namespace lockstep::detail
