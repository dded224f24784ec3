// From a folder to a state that is sound and fits.

#include <lockstep/checkpoint/detail/loading.h>
#include <lockstep/core/detail/message.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/ddp/detail/world_access.h>
#include <lockstep/plugin/saved.h>

#include <algorithm>

#include "loading/shared_files.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using Past = decltype(Descent::earlier);

fs::path newest(const fs::path& path) {
  const auto found = list_saved(path);
  if (found.empty()) {
    throw CheckpointError(path.string() +
                          " holds no checkpoint; give a folder that save() wrote to");
  }
  return found.front();
}

/// Formats 1 and 2 were written whatever had become of the weights.
void refuse_ruined(Run& run, SavedFiles& files, const fs::path& one) {
  if (Roster::is_in(files.state)) return;
  for (const auto& [member, prefix] : run.family()) {
    for (const NamedTensor& parameter : member->work.parameters.parameters()) {
      const auto found = files.state.tensors.find(prefix + "model/" + parameter.name);
      if (found == files.state.tensors.end() || !member->training.is_guarded(parameter)) continue;
      const std::int64_t size = found->second.numel();
      for (std::int64_t first = 0; first < size; first += kWindow) {
        if (!is_ruined(files.read(found->second, first, std::min(kWindow, size - first), true)))
          continue;
        throw DamageError("the weight '" + parameter.name + "' in " + one.string() +
                          " is not finite; load() takes it all the same");
      }
    }
  }
}

/// Fetches all that this rank needs whole. Returns its own state, and after that, if another number
/// of ranks saved it, each one's.
std::vector<StateDict> fetch_states(Run& run, SharedFiles& files) {
  StateDict& all = files.state;
  int saved_ranks = 0;
  while (all.tensors.contains(c10::str("random/", saved_ranks, "/cpu"))) ++saved_ranks;
  const bool has_parts =
      saved_ranks != run.world.size() &&
      std::ranges::any_of(all.values, [](const auto& one) { return one.second == Run::kByRank; });
  // What nothing has claimed may yet get a load_parts hook.
  std::set<std::string> shared_out;
  for (const auto& [marker, value] : all.values) {
    const std::size_t cut = marker.rfind("states/");
    if (has_parts && value == Run::kByRank && cut != std::string::npos)
      shared_out.insert(std::string(marker).replace(cut, 6, "state") + '/');
  }
  for (const Run::Entry& entry : run.entries(false)) {
    if (!entry.hooks.load_parts) shared_out.erase(entry.prefix);
  }
  const auto states = [&] {
    std::vector<StateDict> list{as_saved_by(all, run.world.rank())};
    for (int r = 0; has_parts && r < saved_ranks; ++r) {
      StateDict& part = list.emplace_back();
      if (shared_out.empty()) continue;
      const StateDict theirs = as_saved_by(all, r);
      for (const std::string& prefix : shared_out)
        insert_under(part, prefix, with_prefix(theirs, prefix));
    }
    return list;
  };
  std::unordered_set<const void*> wanted, streamed;
  for (const StateDict& state : states()) {
    for (const auto& [name, tensor] : state.tensors) wanted.insert(tensor.unsafeGetTensorImpl());
  }
  for (const auto& [member, prefix] : run.family()) {
    const auto is_streamed = member->training.streamed();
    for (const auto& [name, tensor] : with_prefix(all, prefix).tensors) {
      if (is_streamed(name, tensor)) streamed.insert(tensor.unsafeGetTensorImpl());
    }
  }
  for (auto& [name, tensor] : all.tensors) {
    const void* key = tensor.unsafeGetTensorImpl();
    if (!streamed.contains(key)) tensor = files.whole(tensor, wanted.contains(key));
  }
  return states();
}

/// Returns how the checkpoint is damaged, if it is. Until the last stage a failure changes nothing.
Problem try_load(Run& run, const fs::path& one, bool resumes, const CallSite& site) {
  const World& world = run.world;
  HostCode& host = run.step.host_code();
  SharedFiles files(run, site);
  if (Problem damage = files.open([&](SavedFiles& saved) { saved.open_checkpoint(one); }))
    return damage;
  Past past;
  std::vector<StateDict> parts;
  if (Problem damage = files.finding_damage([&] { parts = fetch_states(run, files); }))
    return damage;
  if (Problem damage = files.finding_damage([&] {
        if (!world.is_main()) return;
        if (resumes) refuse_ruined(run, files.files(), one);
        past = past_of(one);
      })) {
    return damage;
  }
  past = from_message<Past>(world.broadcast(to_message(past), 0, site));
  StateDict state = std::move(parts.front());
  parts.erase(parts.begin());
  if (const Problem problem = run.attempt(
          "checking a checkpoint", true, [&] { state = run.check(state, host); }, site))
    throw CheckpointError(one.string() + " cannot be loaded: " + *problem);

  const Scope unless_loaded([&] {
    for (const Run::Member& member : run.family()) member.run->training.drop_early_moments();
  });
  if (Problem damage = files.finding_damage([&] {
        if (!files.reads_own_parts()) return;
        for (const auto& [member, prefix] : run.family())
          member->training.load_moments_early(with_prefix(state, prefix), files);
      })) {
    return damage;
  }
  if (Problem damage = files.check_parts()) return damage;

  run.start_line(std::move(past));
  Problem problem = files.reading("loading a checkpoint", [&] { run.load_training(state, files); });
  if (!problem)
    problem = run.attempt(
        "loading added state", true, [&] { run.load_entries(state, parts, host); }, site);
  for (const Run::Member& member : run.family()) member.run->half_loaded = problem.has_value();
  if (!problem) return std::nullopt;
  throw CheckpointError(one.string() +
                        " was loaded only in part, so load it again before training: " + *problem);
}

}  // namespace

void load(Run& run, Saver& saver, const fs::path& path, const CallSite& site) {
  const auto between_steps = run.meet_between_steps("load()", site);
  saver.wait(site);
  fs::path one;
  throw_if(run.attempt(
      "load()", run.world.is_main(), [&] { one = newest(path); }, site));
  throw_if(try_load(run, run.world.broadcast(one.string(), 0, site), false, site));
}

std::optional<fs::path> resume(Run& run, Saver& saver, const fs::path& root, const CallSite& site) {
  const World& world = run.world;
  const auto between_steps = run.meet_between_steps("resume()", site);
  saver.wait(site);
  std::vector<fs::path> found;
  throw_if(run.attempt(
      "resume()", world.is_main(), [&] { found = list_saved(root); }, site));
  Problem first;
  for (std::size_t i = 0;; ++i) {
    std::string one = world.broadcast(i < found.size() ? found[i].string() : "", 0, site);
    if (one.empty()) break;
    const auto problem = try_load(run, one, true, site);
    if (!problem) return one;
    if (world.is_main()) log(world, "passing over a checkpoint: " + *problem);
    if (!first) first = problem;
  }
  if (!first) return std::nullopt;
  throw CheckpointError("no checkpoint under " + root.string() +
                        " can be used; move them away to start afresh. The newest: " + *first);
}

}  // namespace lockstep::detail
