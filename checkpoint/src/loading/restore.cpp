// How a state gets into a run, once it has been read.

#include <lockstep/checkpoint/detail/run.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>

namespace lockstep::detail {
namespace {

std::vector<StateDict> each_with_prefix(const std::vector<StateDict>& parts,
                                        const std::string& prefix) {
  std::vector<StateDict> own;
  own.reserve(parts.size());
  for (const StateDict& part : parts) own.push_back(with_prefix(part, prefix));
  return own;
}

}  // namespace

StateDict Run::check(StateDict state, HostCode& host) {
  const std::vector<Member> members = family();
  const std::vector<Entry> all = entries(false);
  for (std::size_t k = 0; k < members.size(); ++k) {
    const std::string& prefix = members[k].prefix;
    Run& run = *members[k].run;
    const StateDict own =
        run.training.check(with_prefix(state, prefix), run.steps(), /*may_wait=*/true);
    const auto is_own = [&](const auto& entry) { return entry.first.starts_with(prefix); };
    std::erase_if(state.tensors, is_own);
    std::erase_if(state.values, is_own);
    insert_under(state, prefix, own);
    for (const Entry& entry : all) {
      if (entry.member != k) continue;
      if (!entry.marker.empty() && !state.values.contains(entry.marker))
        throw CheckpointError("it has no state '" + entry.name +
                              "'; to start that afresh, add it after loading");
      const StateHooks& hooks = entry.hooks;
      if (hooks.check) host.run([&] { hooks.check(with_prefix(state, entry.prefix)); });
      if (hooks.check_weights)
        host.run([&] {
          hooks.check_weights(with_prefix(state, entry.prefix), with_prefix(own, "model/"));
        });
    }
  }
  return state;
}

void Run::begin_load() {
  half_loaded = true;
  ++loads;
  front.before_load();
  step.abandon();
}

void Run::require_whole() const {
  require(!half_loaded,
          "the last load failed halfway, so this run is a mix of two; mend the cause, and call "
          "load() or resume() again");
}

void Run::load_training(const StateDict& state, Source& source) {
  for (const Member& member : family()) {
    Run& run = *member.run;
    run.begin_load();
    run.step.restore(run.training.load(with_prefix(state, member.prefix), source));
    run.training.accept_weights();
    run.front.share_options();
  }
}

void Run::load_entries(const StateDict& state, const std::vector<StateDict>& parts,
                       HostCode& host) {
  for (const Member& member : family()) {
    auto& unclaimed = member.run->unclaimed_ = {};
    auto names = with_prefix(state, member.prefix + "states/").values;
    member.run->added_.for_each([&](const Added& added) { names.erase(added.name); });
    for (const auto& [name, marker] : names) {
      const std::string prefix = member.prefix + "state/" + name + "/";
      Unclaimed& kept = unclaimed[name] = {with_prefix(state, prefix)};
      // It may be a whole plugin's.
      kept.is_by_rank =
          marker == kByRank || std::ranges::any_of(kept.own.values, [](const auto& value) {
            return value.second == kByRank;
          });
      if (kept.is_by_rank) kept.parts = each_with_prefix(parts, prefix);
      if (world.is_main())
        log(world, "the checkpoint's state '" + name +
                       "' is kept, and will be loaded when it is added to the plugin");
    }
  }
  for (const Entry& entry : entries(false)) {
    const bool is_by_rank = !entry.marker.empty() && state.values.at(entry.marker) == kByRank;
    host.run([&] {
      load_entry(entry, with_prefix(state, entry.prefix),
                 is_by_rank ? each_with_prefix(parts, entry.prefix) : std::vector<StateDict>());
    });
  }
  for (const Member& member : family()) {
    member.run->front.after_load();
    member.run->training.end_load();
  }
}

void Run::load_entry(const Entry& entry, const StateDict& own,
                     const std::vector<StateDict>& parts) const {
  if (!parts.empty() && entry.hooks.load_parts) return entry.hooks.load_parts(parts);
  if (!parts.empty() && entry.hooks.rescue == Rescue::impossible && world.is_main()) {
    log(world,
        c10::str("the state '", entry.name, "' differed between the ", parts.size(),
                 " ranks that saved it. Each rank has that of its number, or else rank 0's; to "
                 "share it out anew, give it a load_parts hook"));
  }
  entry.hooks.load(own);
}

void Run::load_unclaimed(const Added& added, const Unclaimed& kept) {
  const StateDict& state = kept.own;
  HostCode host;
  StateDict checked;
  host.run([&] {
    if (added.hooks.check) added.hooks.check(state);
    if (added.other != nullptr) checked = added.other->check(state, host);
  });
  if (host.failure()) {
    throw CheckpointError("the loaded checkpoint's state '" + added.name +
                          "' does not fit: " + message_of(host.failure()) +
                          ". To start afresh, add it under another name");
  }
  const bool was_half_loaded = std::exchange(half_loaded, true);
  if (added.other == nullptr) {
    load_entry({0, "", added.hooks, added.name}, state, kept.parts);
  } else {
    Source in_memory;
    added.other->load_training(checked, in_memory);
    added.other->load_entries(checked, kept.parts, host);
    host.rethrow();
    for (const Member& member : added.other->family()) member.run->half_loaded = false;
  }
  half_loaded = was_half_loaded;
}

}  // namespace lockstep::detail
