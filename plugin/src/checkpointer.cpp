#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/plugin/detail/checkpoint_files.h>
#include <lockstep/plugin/saved.h>

#include <algorithm>

#include "plugin_impl.h"
#include "state_transfer.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;

fs::path newest(const fs::path& path) {
  const auto found = list_saved(path);
  if (found.empty()) {
    throw CheckpointError(path.string() +
                          " holds no checkpoint; give a folder that save() wrote to");
  }
  return found.front();
}

std::string state_prefix(const std::string& name) {
  return "state/" + name + "/";
}

Checkpointer& checkpointer_of(const Plugin& plugin) {
  return PluginAccess::impl(plugin).checkpointer;
}

}  // namespace

HookHandle Checkpointer::add(Added added) {
  const std::string& name = added.name;
  require(!name.empty() && name.find('/') == std::string::npos, "the state name '", name,
          "' is empty or has a slash; choose another");
  added_.for_each([&](const Added& known) {
    require(known.name != name, "state '", name, "' was already added; choose another name");
  });
  return added_.add(std::move(added));
}

HookHandle Checkpointer::add_state(const std::string& name, StateHooks hooks, WeightsCheck check) {
  require(hooks.save && hooks.load, "state '", name, "' needs both a save and a load hook");
  return add({name, std::move(hooks), std::move(check)});
}

HookHandle Checkpointer::add_plugin(const std::string& name, Plugin& other) {
  require(std::ranges::count(checkpointer_of(other).family(), &plugin_) == 0, "plugin '", name,
          "' is this one, or already saves it; add one plugin to the other, and call save() and "
          "resume() on that one");
  return add({.name = name, .plugin = &other});
}

std::vector<PluginAccess::Impl*> Checkpointer::family() const {
  std::vector all{&plugin_};
  added_.for_each([&](const Added& added) {
    if (added.plugin == nullptr) return;
    std::ranges::copy(checkpointer_of(*added.plugin).family(), std::back_inserter(all));
  });
  return all;
}

std::vector<Scope> Checkpointer::rest(const std::string& call, const CallSite& site) {
  std::vector<Scope> scopes;
  for (auto* plugin : family()) scopes.push_back(plugin->rest(call, site));
  return scopes;
}

/// Runs `work`, as slow work, on each rank that `takes_part`. All ranks get the first failure.
Checkpointer::Problem Checkpointer::attempt(const std::string& what, bool takes_part,
                                            const std::function<void()>& work,
                                            const CallSite& site) {
  HostCode& host = plugin_.step.host_code();
  const Scope reported([&] { host.clear(); });
  if (takes_part) {
    const Scope section = plugin_.world.long_section(what);
    host.run(work);
  }
  return first_problem(plugin_.world, what,
                       host.failure() ? Problem(message_of(host.failure())) : std::nullopt, site);
}

StateDict Checkpointer::collect(HostCode& host) {
  StateDict state;
  host.run([&] {
    const at::Tensor schedules = plugin_.replicas->schedules({});
    state =
        plugin_.engine.state(*plugin_.replicas, plugin_.step.progress(), plugin_.world.is_main());
    state.tensors["ddp/schedules"] = schedules;
  });
  added_.for_each([&](const Added& added) {
    host.run([&] {
      insert_under(
          state, state_prefix(added.name),
          added.plugin ? checkpointer_of(*added.plugin).collect(host) : added.hooks.save());
    });
    // Tells state that is empty from state that was not saved.
    state.values["states/" + added.name] = "";
  });
  return state;
}

void Checkpointer::check(const StateDict& stored, HostCode& host) {
  const StateDict state = plugin_.engine.with_present_names(stored);
  plugin_.engine.check_state(state, plugin_.steps());
  added_.for_each([&](const Added& added) {
    if (!state.values.contains("states/" + added.name)) {
      throw CheckpointError("it has no state '" + added.name +
                            "'; to start that afresh, add it after loading");
    }
    const StateDict part = with_prefix(state, state_prefix(added.name));
    if (added.plugin) checkpointer_of(*added.plugin).check(part, host);
    if (added.hooks.check) host.run([&] { added.hooks.check(part); });
    if (added.check_weights) added.check_weights(part, with_prefix(state, "model/"));
  });
}

void Checkpointer::restore(const StateDict& stored, HostCode& host) {
  const StateDict state = plugin_.engine.with_present_names(stored);
  ++loads_;
  plugin_.swaps.forget_buffers();
  plugin_.step.abandon();
  plugin_.step.restore(plugin_.engine.load_state(state));
  if (const auto found = state.tensors.find("ddp/schedules"); found != state.tensors.end()) {
    plugin_.replicas->set_schedules(found->second);
  }
  plugin_.hooks.share_options();
  auto unclaimed = with_prefix(state, "states/").values;
  added_.for_each([&](const Added& added) {
    const StateDict part = with_prefix(state, state_prefix(added.name));
    host.run([&] {
      added.plugin ? checkpointer_of(*added.plugin).restore(part, host) : added.hooks.load(part);
    });
    unclaimed.erase(added.name);
  });
  plugin_.hooks.share_options();
  plugin_.rates.apply();
  for (const auto& [name, nothing] : unclaimed) {
    if (!plugin_.world.is_main()) break;
    log(plugin_.world, "the checkpoint's state '" + name +
                           "' was not loaded; to load it, add it to the plugin first");
  }
}

/// Returns why the checkpoint cannot be used, if it cannot, and has then changed nothing.
Checkpointer::Problem Checkpointer::try_load(const Path& one, const CallSite& site) {
  const World& world = plugin_.world;
  HostCode& host = plugin_.step.host_code();
  StateDict state;
  auto problem = attempt(
      "reading a checkpoint", world.is_main(), [&] { state = read_checkpoint(one).state; }, site);
  if (problem) return problem;
  broadcast_state(world, state, site);
  const StateDict random = with_prefix(state, "random/");
  problem = attempt(
      "checking a checkpoint", true,
      [&] {
        check(state, host);
        load_random_state(world, random, true);
      },
      site);
  if (problem) return one.string() + " cannot be loaded: " + *problem;
  problem = attempt(
      "loading a checkpoint", true,
      [&] {
        restore(state, host);
        load_random_state(world, random, false);
      },
      site);
  if (!problem) return std::nullopt;
  throw CheckpointError(one.string() +
                        " was loaded only in part, so load it again before training: " + *problem);
}

fs::path Checkpointer::save(const Path& root, const SaveOptions& options, const CallSite& site) {
  const World& world = plugin_.world;
  require(options.keep_last >= 0, "keep_last is ", options.keep_last,
          "; it must be 0 (all) or more");
  const auto at_rest = rest("save()", site);
  for (auto* plugin : family()) {
    const auto early = first_problem(world, "save()", plugin->step.why_unfinished("save()"), site);
    require(!early, early.value_or(""));
    plugin->replicas->compare("save()", plugin->steps(), site);
  }

  StateDict state;
  throw_if(attempt(
      "collecting a checkpoint", true, [&] { state = collect(plugin_.step.host_code()); }, site));
  insert_under(state, "random/", gather_random_state(world, site));
  Path path;
  throw_if(attempt(
      "writing a checkpoint", world.is_main(),
      [&] {
        // A fault while the device was being read may have left garbage in the copies.
        check_world(world);
        path = write_checkpoint(root, plugin_.steps(), state,
                                {.keep_last = options.keep_last, .metric = options.metric});
      },
      site));
  return world.broadcast(path.string(), 0, site);
}

void Checkpointer::load(const Path& path, const CallSite& site) {
  const auto at_rest = rest("load()", site);
  Path one;
  throw_if(attempt(
      "load()", plugin_.world.is_main(), [&] { one = newest(path); }, site));
  throw_if(try_load(plugin_.world.broadcast(one.string(), 0, site), site));
}

std::optional<fs::path> Checkpointer::resume(const Path& root, const CallSite& site) {
  const World& world = plugin_.world;
  const auto at_rest = rest("resume()", site);
  std::vector<Path> found;
  throw_if(attempt(
      "resume()", world.is_main(), [&] { found = list_saved(root); }, site));
  Problem first;
  for (std::size_t i = 0;; ++i) {
    std::string one = world.broadcast(i < found.size() ? found[i].string() : "", 0, site);
    if (one.empty()) break;
    const auto problem = try_load(one, site);
    if (!problem) return one;
    if (world.is_main()) log(world, "passing over a checkpoint: " + *problem);
    if (!first) first = problem;
  }
  if (!first) return std::nullopt;
  throw CheckpointError("no checkpoint under " + root.string() +
                        " can be used; move them away to start afresh. The newest: " + *first);
}

}  // namespace lockstep::detail
