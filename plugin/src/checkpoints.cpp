// Saving and loading across ranks. Rank 0 alone touches files; src/storage has their format.

#include <ATen/ops/tensor.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/kernels/detail/prefixes.h>
#include <lockstep/kernels/detail/text.h>
#include <lockstep/plugin/detail/checkpoint_files.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>

#include <algorithm>

#include "plugin_impl.h"
#include "state_transfer.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using detail::insert_under;
using detail::with_prefix;

/// Runs `work`, as slow work, on each rank that `takes_part`. All ranks get the first failure.
std::optional<std::string> attempt(const World& world, const std::string& what, bool takes_part,
                                   const std::function<void()>& work, const CallSite& site) {
  std::optional<std::string> problem;
  if (takes_part) {
    const Scope section = world.long_section(what);
    try {
      work();
    } catch (const DistributedError&) {
      throw;
    } catch (const c10::Error& error) {
      problem = error.what_without_backtrace();
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }
  return detail::first_problem(world, what, problem, site);
}

void throw_if(const std::optional<std::string>& problem) {
  if (problem) throw CheckpointError(*problem);
}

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

}  // namespace

StateDict Plugin::Impl::collect_state() {
  // As the resumed run will lay it out.
  store.refresh();
  const at::Tensor schedules = replica.schedules({});
  StateDict state = engine.state(world.is_main());
  state.tensors["ddp/schedules"] = schedules;
  state.tensors["steps"] = at::tensor(replica.steps(), c10::kLong);
  states.for_each([&](const NamedState& named) {
    insert_under(state, state_prefix(named.name), named.hooks.save());
    // Tells state that is empty from state that was not saved.
    state.values["states/" + named.name] = "";
  });
  return state;
}

void Plugin::Impl::check_state(const StateDict& state) {
  engine.check_state(state);
  amp::detail::stored_steps(state);
  states.for_each([&](const NamedState& named) {
    if (!state.values.contains("states/" + named.name)) {
      throw CheckpointError("it has no state '" + named.name +
                            "'; to start that afresh, add it after loading");
    }
    if (named.hooks.check) named.hooks.check(with_prefix(state, state_prefix(named.name)));
  });
}

void Plugin::Impl::load_state(const StateDict& state) {
  ++loads;
  engine.load_state(state);
  replica.set_steps(amp::detail::stored_steps(state));
  if (const auto found = state.tensors.find("ddp/schedules"); found != state.tensors.end()) {
    replica.set_schedules(found->second);
  }
  share_options();
  auto unclaimed = with_prefix(state, "states/").values;
  states.for_each([&](const NamedState& named) {
    named.hooks.load(with_prefix(state, state_prefix(named.name)));
    unclaimed.erase(named.name);
  });
  share_options();
  for (const auto& [name, nothing] : unclaimed) {
    if (!world.is_main()) break;
    detail::log(world, "the checkpoint's state '" + name +
                           "' was not loaded; to load it, add it to the plugin first");
  }
}

std::optional<std::string> Plugin::Impl::try_load(const fs::path& one, const CallSite& site) {
  StateDict state;
  auto problem = attempt(
      world, "reading a checkpoint", world.is_main(),
      [&] { state = detail::read_checkpoint(one).state; }, site);
  if (problem) return problem;
  detail::broadcast_state(world, state, site);
  problem = attempt(
      world, "checking a checkpoint", true,
      [&] {
        check_state(state);
        detail::load_random_state(world, with_prefix(state, "random/"), true);
      },
      site);
  if (problem) return one.string() + " cannot be loaded: " + *problem;
  load_state(state);
  detail::load_random_state(world, with_prefix(state, "random/"), false);
  return std::nullopt;
}

void Plugin::Impl::prepare_save(const CallSite& site) {
  synchronize();
  replica.compare("save()", site);
  const auto early = detail::first_problem(
      world, "save()",
      store.accumulating()
          ? std::optional("save() was called between the micro-batches of a step, whose gradients "
                          "a checkpoint cannot hold; save after a step, or call flush() first")
          : std::nullopt,
      site);
  detail::require(!early, early.value_or(""));
  states.for_each([&](const NamedState& named) {
    if (named.plugin != nullptr) named.plugin->impl().prepare_save(site);
  });
}

bool Plugin::Impl::saves(const Impl& other) {
  bool found = this == &other;
  states.for_each([&](const NamedState& named) {
    found = found || (named.plugin != nullptr && named.plugin->impl().saves(other));
  });
  return found;
}

HookHandle Plugin::add_plugin(Plugin& other, const std::string& name) {
  detail::require(!other.impl().saves(impl()), "plugin '", name,
                  "' is this one, or already saves it; add one plugin to the other, and call "
                  "save() and resume() on that one");
  return impl().add_state(
      {name,
       {.save = [&other] { return other.impl().collect_state(); },
        .check = [&other](const StateDict& state) { other.impl().check_state(state); },
        .load =
            [&other](const StateDict& state) {
              other.synchronize();
              other.impl().load_state(state);
            }},
       &other});
}

fs::path Plugin::save(const fs::path& root, const SaveOptions& options, const CallSite& site) {
  Impl& self = impl();
  detail::require(options.keep_last >= 0, "keep_last is ", options.keep_last,
                  "; it must be 0 (all) or more");
  self.prepare_save(site);

  StateDict state;
  throw_if(attempt(
      self.world, "collecting a checkpoint", true, [&] { state = self.collect_state(); }, site));
  insert_under(state, "random/", detail::gather_random_state(self.world, site));
  fs::path path;
  throw_if(attempt(
      self.world, "writing a checkpoint", self.world.is_main(),
      [&] {
        // A fault while the device was being read may have left garbage in the copies.
        detail::check_world(self.world);
        path = detail::write_checkpoint(root, steps(), state,
                                        {.keep_last = options.keep_last, .metric = options.metric});
      },
      site));
  return self.world.broadcast(path.string(), 0, site);
}

void Plugin::load(const fs::path& path, const CallSite& site) {
  Impl& self = impl();
  self.synchronize();
  fs::path one;
  throw_if(attempt(
      self.world, "load()", self.world.is_main(), [&] { one = newest(path); }, site));
  throw_if(self.try_load(self.world.broadcast(one.string(), 0, site), site));
}

std::optional<fs::path> Plugin::resume(const fs::path& root, const CallSite& site) {
  Impl& self = impl();
  self.synchronize();
  std::vector<fs::path> found;
  throw_if(attempt(
      self.world, "resume()", self.world.is_main(), [&] { found = list_saved(root); }, site));
  std::optional<std::string> first_problem;
  for (std::size_t i = 0;; ++i) {
    std::string one = self.world.broadcast(i < found.size() ? found[i].string() : "", 0, site);
    if (one.empty()) break;
    const auto problem = self.try_load(one, site);
    if (!problem) return one;
    if (self.world.is_main()) detail::log(self.world, "passing over a checkpoint: " + *problem);
    if (!first_problem) first_problem = problem;
  }
  if (!first_problem) return std::nullopt;
  throw CheckpointError(
      "no checkpoint under " + root.string() +
      " can be used; move them away to start afresh. The newest: " + *first_problem);
}

StateDict Plugin::weights(const CallSite& site) {
  Impl& self = impl();
  if (self.sharded && self.config.masters) {
    detail::agree(self.world, "reading sharded weights (all ranks must)", site);
  }
  StateDict state = self.engine.weights(true);
  detail::check_world(self.world);
  return state;
}

void Plugin::export_weights(const fs::path& file, const CallSite& site) {
  Impl& self = impl();
  const StateDict state = weights(site);
  if (self.sharded && self.config.masters) {
    throw_if(attempt(
        self.world, "export_weights()", self.world.is_main(),
        [&] { write_safetensors(file, state); }, site));
  } else {
    const Scope section = self.world.long_section("export_weights()");
    write_safetensors(file, state);
  }
}

void Plugin::load_weights(const fs::path& path, const CallSite& site) {
  Impl& self = impl();
  self.synchronize();
  StateDict state;
  throw_if(attempt(
      self.world, "load_weights()", self.world.is_main(),
      [&] {
        state = fs::is_directory(path)
                    ? with_prefix(detail::read_checkpoint(newest(path)).state, "model/")
                    : read_safetensors(path);
        // Python's DistributedDataParallel puts this before every name.
        const StateDict unwrapped = with_prefix(state, "module.");
        if (unwrapped.tensors.size() == state.tensors.size() &&
            !self.parameters[0].name.starts_with("module.")) {
          state = unwrapped;
        }
      },
      site));
  detail::broadcast_state(self.world, state, site);
  const auto problem = attempt(
      self.world, "checking weights", true, [&] { self.engine.check_weights(state); }, site);
  if (problem) throw CheckpointError(path.string() + " cannot be loaded: " + *problem);
  ++self.loads;
  self.engine.load_weights(state);
}

}  // namespace lockstep
