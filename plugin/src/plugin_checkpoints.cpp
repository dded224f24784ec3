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

StateDict Plugin::Impl::read_weights(const std::function<StateDict()>& read, const CallSite& site) {
  const auto checked = [&] {
    before_reading(site);
    StateDict state = read();
    detail::check_world(world);
    return state;
  };
  return together(world, checked, shards_masters());
}

StateDict Plugin::weights(const CallSite& site) {
  Impl& self = impl();
  return self.read_weights([&] { return self.run.training.weights(*self.replicas); }, site);
}

void Plugin::set_metadata(std::map<std::string, std::string> text) {
  impl().run.metadata = std::move(text);
}

void Plugin::export_weights(const Path& file, const CallSite& site) {
  export_weights(file, ExportOptions(), site);
}

void Plugin::export_weights(const Path& file, const ExportOptions& options, const CallSite& site) {
  Impl& self = impl();
  self.run.require_whole();
  StateDict state =
      self.read_weights([&] { return self.run.training.exported(*self.replicas, options); }, site);
  state.values.insert(self.run.metadata.begin(), self.run.metadata.end());
  const auto write = [&] { write_safetensors(file, state); };
  if (self.shards_masters())
    return detail::throw_if(self.run.attempt("export_weights()", world().is_main(), write, site));
  const Scope section = world().long_section("export_weights()");
  write();
}

}  // namespace lockstep
