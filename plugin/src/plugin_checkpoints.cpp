#include <lockstep/checkpoint/detail/loading.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>
#include <lockstep/plugin/safetensors.h>

#include "plugin_impl.h"

namespace lockstep {

using detail::together;
using Path = std::filesystem::path;

Path Plugin::save(const Path& root, const SaveOptions& options, const CallSite& site) {
  return together(world(), [&] { return impl().saver.save(root, options, site); });
}

void Plugin::wait_for_save(const CallSite& site) {
  together(world(), [&] { impl().saver.wait(site); });
}

void Plugin::rescue_to(const Path& root, const CallSite& site) {
  impl().rescuer.enable(root, site);
}

void Plugin::load(const Path& path, const CallSite& site) {
  together(world(), [&] { detail::load(impl().run, impl().saver, path, site); });
}

std::optional<Path> Plugin::resume(const Path& root, const CallSite& site) {
  return together(world(), [&] { return detail::resume(impl().run, impl().saver, root, site); });
}

void Plugin::load_weights(const Path& path, const CallSite& site) {
  load_weights(path, LoadOptions(), site);
}

LoadReport Plugin::load_weights(const Path& path, const LoadOptions& options,
                                const CallSite& site) {
  return together(
      world(), [&] { return detail::load_weights(impl().run, impl().saver, path, options, site); });
}

void Plugin::Impl::before_reading(const CallSite& site) {
  if (shards_masters()) {
    const double swapped = swaps.active() ? 1 : 0;
    const Scope between_steps =
        meet_between_steps("reading sharded weights (all ranks must)", site);
    detail::require(
        world.mean(swapped, 1, "swap_in()") == swapped,
        "only some ranks are inside swap_in(), so sharded weights would be partly swapped; "
        "swap on all ranks");
  } else {
    read_result();
    step.has_final_gradients();
    hooks.share_options();
  }
  replicas->await_abort_check();
}

StateDict Plugin::weights(const CallSite& site) {
  Impl& self = impl();
  const auto read = [&] {
    self.before_reading(site);
    StateDict state = self.run.training.weights(*self.replicas);
    detail::check_world(self.world);
    return state;
  };
  return together(world(), read, self.shards_masters());
}

void Plugin::export_weights(const Path& file, const CallSite& site) {
  export_weights(file, ExportOptions(), site);
}

void Plugin::export_weights(const Path& file, const ExportOptions& options, const CallSite& site) {
  Impl& self = impl();
  self.run.require_whole();
  const auto read = [&] {
    self.before_reading(site);
    StateDict state = self.run.training.exported(*self.replicas, options);
    detail::check_world(self.world);
    return state;
  };
  const StateDict state = together(world(), read, self.shards_masters());
  const auto write = [&] { write_safetensors(file, state); };
  if (self.shards_masters())
    return detail::throw_if(self.run.attempt("export_weights()", world().is_main(), write, site));
  const Scope section = world().long_section("export_weights()");
  write();
}

}  // namespace lockstep
