// The list of things with state. How a state gets into them is in loading/restore.cpp.

#include <lockstep/checkpoint/detail/locks.h>
#include <lockstep/checkpoint/detail/run.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>

#include <algorithm>

#include "generators.h"

namespace lockstep::detail {
namespace {

Run::Entry added_entry(std::size_t member, const std::string& prefix, const std::string& name,
                       StateHooks hooks) {
  return {member, prefix + "state/" + name + "/", std::move(hooks), name,
          prefix + "states/" + name};
}

Run::Entry bucket_orders(std::size_t member, const std::string& prefix, Run& run) {
  const auto save = [&run] {
    return StateDict{
        {{"schedules", together(run.world, [&] { return run.replicas.bucket_orders({}); })}}};
  };
  const auto load = [&run](const StateDict& state) {
    if (state.tensors.contains("schedules"))
      run.replicas.set_bucket_orders(state.tensors.at("schedules"));
  };
  return {.member = member,
          .prefix = prefix + "ddp/",
          .hooks = {save, {}, load, Rescue::settled},
          .save_alone = [&run] {
            return StateDict{{{"schedules", run.replicas.own_bucket_orders()}}};
          }};
}

Run::Entry generators(const Run& run) {
  const World& world = run.world;
  return {.member = 0,
          .prefix = "random/",
          .hooks = {[&run] {
                      return together(run.world, [&] {
                        return gather_random_state(run.world, run.shares.has_value());
                      });
                    },
                    [&world](const StateDict& state) { check_random_state(world, state); },
                    [&run](const StateDict& state) {
                      together(run.world,
                               [&] { load_random_state(run.world, state, run.steps()); });
                    },
                    Rescue::noted},
          .save_alone = [&world] { return own_random_state(world); }};
}

}  // namespace

Run::Run(World of_world, Workspace& of_work, amp::detail::Engine& of_engine, Step& of_step,
         Replicas& of_replicas, Front& of_front)
    : world(std::move(of_world)),
      work(of_work),
      engine(of_engine),
      step(of_step),
      replicas(of_replicas),
      front(of_front) {
  training.accept_weights();
}

HookHandle Run::add(const std::string& name, StateHooks hooks, Run* other) {
  require(!name.empty() && name.find('/') == std::string::npos, "the state name '", name,
          "' is empty or has a slash; choose another");
  added_.for_each([&](const Added& known) {
    require(known.name != name, "state '", name, "' was already added; choose another name");
  });
  if (other == nullptr) {
    require(hooks.save && hooks.load, "state '", name, "' needs both a save and a load hook");
    if (admit) admit(added_entry(0, "", name, hooks));
  } else {
    require(std::ranges::count(other->family(), this, &Member::run) == 0, "plugin '", name,
            "' is this one, or already saves it; add one plugin to the other, and call save() and "
            "resume() on that one");
    if (admit) std::ranges::for_each(other->entries(), admit);
  }
  Added added{name, std::move(hooks), other};
  if (unclaimed_.contains(name)) load_unclaimed(added, unclaimed_.at(name));
  unclaimed_.erase(name);
  HookHandle handle = added_.add(std::move(added));
  if (other != nullptr) {
    other->in_parent_ = handle;
    other->parent_ = {this, "state/" + name + "/"};
  }
  return handle;
}

std::vector<Run::Member> Run::family() {
  std::vector<Member> all{{this, ""}};
  added_.for_each([&](const Added& added) {
    if (added.other == nullptr) return;
    for (const auto& [run, prefix] : added.other->family())
      all.push_back({run, "state/" + added.name + "/" + prefix});
  });
  return all;
}

std::vector<Run::Entry> Run::entries(bool with_unclaimed) {
  std::vector<Entry> all;
  const std::vector<Member> members = family();
  for (std::size_t k = 0; k < members.size(); ++k) {
    const std::string& prefix = members[k].prefix;
    Run& run = *members[k].run;
    all.push_back(run.shares ? Entry{k, prefix + "shares/", *run.shares}
                             : bucket_orders(k, prefix, run));
    // Another plugin's tensors are its own business, but it is marked like any state.
    const StateHooks only_marked{
        [] { return StateDict(); }, {}, [](const StateDict&) {}, Rescue::settled};
    run.added_.for_each([&](const Added& added) {
      all.push_back(
          added_entry(k, prefix, added.name, added.other != nullptr ? only_marked : added.hooks));
      all.back().is_member = added.other != nullptr;
    });
    for (const auto& kept : run.unclaimed_) {
      const auto save = [&kept] {
        if (kept.second.parts.empty()) return kept.second.own;
        throw CheckpointError("the loaded state '" + kept.first +
                              "' is of another number of ranks, and a save would lose parts of it; "
                              "call add_state() with that name first");
      };
      const Rescue rescue = kept.second.is_by_rank ? Rescue::impossible : Rescue::settled;
      if (with_unclaimed) all.push_back(added_entry(k, prefix, kept.first, {save, {}, {}, rescue}));
    }
  }
  // Last, since a load hook may draw from them.
  all.push_back(generators(*this));
  return all;
}

std::optional<Run::Member> Run::parent() const {
  return in_parent_.active() ? std::optional(parent_) : std::nullopt;
}

std::vector<Scope> Run::meet_between_steps(const std::string& call, const CallSite& site) {
  std::vector<Scope> scopes;
  for (const Member& member : family())
    scopes.push_back(member.run->front.meet_between_steps(call, site));
  return scopes;
}

Problem Run::attempt(const std::string& what, bool takes_part, const std::function<void()>& action,
                     const CallSite& site) {
  HostCode& host = step.host_code();
  const Scope reported([&] { host.clear(); });
  if (takes_part) {
    const Scope section = world.long_section(what);
    host.run(action);
  }
  return first_problem(world, what,
                       host.failure() ? Problem(message_of(host.failure())) : std::nullopt, site);
}

void Run::take_mark(const CallSite& site) {
  if (mark_.empty()) mark_ = world.broadcast(unique_mark(), 0, site);
}

void Run::start_line(std::map<std::string, std::int64_t> earlier) {
  ++lines_;
  earlier_ = std::move(earlier);
}

}  // namespace lockstep::detail
