// The weights alone, from a checkpoint or from a model's files.

#include <lockstep/checkpoint/detail/loading.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/plugin/saved.h>

#include <algorithm>

#include "files/json_formats.h"
#include "loading/shared_files.h"

namespace lockstep::detail {
namespace {

/// What a file and a model have in common, and what they do not.
struct Selection {
  Selection(const Parameters& parameters, StateDict stored, const LoadOptions& options)
      : whole(stored) {
    std::set<std::string> idle(options.skip.begin(), options.skip.end());
    const auto is_skipped = [&](const NamedTensor& entry) {
      return std::ranges::count_if(options.skip, [&](const std::string& pattern) {
               if (entry.matches(pattern)) idle.erase(pattern);
               return entry.matches(pattern);
             }) > 0;
    };
    std::vector<NamedTensor> entries = parameters.buffers();
    for (const std::size_t i : parameters.present()) {
      if (!parameters.is_orphan(i) || parameters[i].stored_in(stored).defined())
        entries.push_back(parameters[i]);
    }
    for (std::size_t k = 0; k < entries.size(); ++k) {
      const NamedTensor& entry = entries[k];
      // In a partial load, a buffer of another shape is that of a layer which does not fit.
      const bool any_shape = k < parameters.buffers().size() && !options.partial;
      const at::Tensor value = entry.stored_in(stored);
      stored.tensors.erase(entry.name);
      for (const auto& alias : entry.aliases) stored.tensors.erase(alias);
      const bool skipped = is_skipped(entry);
      if (!skipped && value.defined() && entry.takes(value, any_shape)) {
        chosen.tensors[entry.name] = value;
        continue;
      }
      (skipped           ? report.skipped
       : value.defined() ? report.mismatched
                         : report.missing)
          .push_back(entry.name);
      if (skipped || options.partial) whole.tensors[entry.name] = entry.tensor;
    }
    for (const auto& [name, value] : stored.tensors) {
      const bool skipped = is_skipped({name, value});
      (skipped ? report.skipped : report.unexpected).push_back(name);
      if (skipped || options.partial) whole.tensors.erase(name);
    }
    for (auto* names : {&report.missing, &report.mismatched, &report.skipped})
      std::ranges::sort(*names);
    if (!idle.empty()) {
      throw CheckpointError("skip has '" + *idle.begin() +
                            "', which names nothing in it or in the model; names look like '" +
                            entries.back().name + "'");
    }
    if (chosen.tensors.empty() &&
        (options.partial || !options.skip.empty() || report.mismatched.empty())) {
      throw CheckpointError("none of its tensors would be loaded. Its own names are " +
                            list_names(report.unexpected, 3) + ", and the model's " +
                            list_names(report.missing, 3) + "; map them with the option rename");
    }
  }

  StateDict chosen;
  /// The file, with the model's own tensors for those that are excused. It must fit.
  StateDict whole;
  LoadReport report;
};

StateDict renamed(const StateDict& weights, const Rename& rename) {
  StateDict result{.values = weights.values};
  for (const auto& [name, tensor] : weights.tensors) {
    if (!result.tensors.emplace(rename(name), tensor).second)
      throw CheckpointError("rename gives '" + rename(name) + "' for two of the file's tensors");
  }
  return result;
}

/// Puts the files' weights under "model/" and the names that they have here.
StateDict under_own_names(Run& run, const StateDict& stored, bool is_checkpoint,
                          const Rename& rename) {
  StateDict state;
  insert_under(state, is_checkpoint ? "" : "model/", stored);
  const StateDict weights = with_prefix(state, "model/"),
                  unwrapped = with_prefix(weights, "module.");
  // Python's DistributedDataParallel puts this before every name.
  const bool is_wrapped = unwrapped.tensors.size() == weights.tensors.size() &&
                          !run.work.parameters[0].name.starts_with("module.");
  if (rename || is_wrapped) {
    state = {};
    insert_under(state, "model/", rename ? renamed(weights, rename) : unwrapped);
  }
  return state;
}

/// Collective. Ranks that rename differently would load different weights.
void require_same_names(const World& world, const StateDict& state, const CallSite& site) {
  Hash names;
  for (const auto& [name, tensor] : state.tensors) names.add(name);
  const auto all = world.all_gather(c10::str(names.value()), site);
  require(std::ranges::count(all, all[0]) == world.size(),
          "rename gives other names on some ranks; pass the same function on all");
}

std::string remedy_for(const LoadReport& report, const std::filesystem::path& path) {
  std::error_code unreadable;
  if (path.filename() == storage::kModelFile &&
      exists(path.parent_path() / storage::kFrozenFile, unreadable))
    return "; this checkpoint has its frozen weights in another file, so give its folder";
  const bool only_lacks = report.mismatched.empty() && report.unexpected.empty();
  return (only_lacks
              ? "; if it lacks " + list_names(report.missing, 5) +
                    " on purpose, as with buffers that Python does not save, name them in skip"
              : "") +
         "; to load the tensors that do fit, pass {.partial = true}";
}

/// Reads what is not loaded a window at a time.
void fetch_small(Run& run, SharedFiles& files, StateDict& state) {
  const auto is_streamed = run.training.streamed();
  files.fetch(state, [&](const std::string& name) {
    return name.starts_with("model/") ? !is_streamed(name, state.tensors.at(name))
                                      : name == "amp/managed";
  });
  std::erase_if(state.tensors,
                [](const auto& entry) { return entry.first.starts_with("optimizers/"); });
}

}  // namespace

LoadReport load_weights(Run& run, Saver& saver, const std::filesystem::path& path,
                        const LoadOptions& options, const CallSite& site) {
  const World& world = run.world;
  // Ranks with other options are in another call.
  const std::string call =
      c10::str("load_weights(", options.partial ? "partial" : "",
               options.skip.empty() ? "" : " without ", c10::Join(", ", options.skip), ")");
  const Scope between_steps = run.front.meet_between_steps(call, site);
  saver.wait(site);
  std::string checkpoint;
  const auto find = [&] {
    const auto saved = std::filesystem::is_directory(path) ? list_saved(path)
                                                           : std::vector<std::filesystem::path>();
    if (!saved.empty()) checkpoint = saved.front();
  };
  throw_if(run.attempt("load_weights()", world.is_main(), find, site));
  checkpoint = world.broadcast(checkpoint, 0, site);
  SharedFiles files(run, site);
  throw_if(files.open([&](SavedFiles& saved) {
    checkpoint.empty() ? saved.open_model(path) : saved.open_checkpoint(checkpoint);
  }));
  StateDict state;
  const auto name = [&] {
    state = under_own_names(run, files.state, !checkpoint.empty(), options.rename);
  };
  throw_if(run.attempt("naming weights", true, name, site));
  require_same_names(world, state, site);
  throw_if(files.reading("reading weights", [&] { fetch_small(run, files, state); }));

  std::optional<Selection> selection;
  const auto check = [&] {
    run.work.refresh();
    Parameters all = run.work.parameters.rescanned();
    reinstate_as_stored(all, state);
    state = migrated(state, all, false);
    check_weights(all, selection.emplace(all, with_prefix(state, "model/"), options).whole);
  };
  if (const Problem problem = run.attempt("checking weights", true, check, site);
      problem || !selection) {
    throw CheckpointError(path.string() + " cannot be loaded: " + problem.value_or("") +
                          (selection ? remedy_for(selection->report, path) : ""));
  }
  const bool was_half_loaded = run.half_loaded;
  const Problem problem = files.reading("loading weights", [&] {
    run.begin_load();
    reinstate_as_stored(run.work.parameters, state);
    run.training.load_weights(selection->chosen, files);
    run.training.accept_weights(&selection->chosen);
    run.step.accept_buffers();
  });
  if (problem)
    throw CheckpointError(path.string() +
                          " was loaded only in part, so attach anew before training: " + *problem);
  run.half_loaded = was_half_loaded;
  return selection->report;
}

}  // namespace lockstep::detail
