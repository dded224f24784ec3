#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/hook_list.h>
#include <lockstep/ddp/detail/replicas.h>
#include <lockstep/plugin/state_hooks.h>

namespace lockstep::detail {

using Problem = std::optional<std::string>;

inline void throw_if(const Problem& problem) {
  if (problem) throw CheckpointError(*problem);
}

/// A plugin as checkpoints see it: the list of its things with state, and where they came from.
class Run {
 public:
  /// What the plugin does for its checkpoints.
  class Front {
   public:
    virtual ~Front() = default;
    /// Collective. Runs the last step's hooks, and then does what the next call does.
    virtual Scope meet_between_steps(const std::string& call, const CallSite& site) = 0;
    /// Leaves the trained weights in the models until the scope ends.
    virtual Scope with_trained_weights() = 0;
    /// Makes the real optimizers' options and any stand-in's agree.
    virtual void share_options() = 0;
    /// Other weights are about to be loaded; and all of a checkpoint has been.
    virtual void before_load() = 0;
    virtual void after_load() = 0;
  };
  /// This run, or one that is part of its checkpoints, and what its names start with there.
  struct Member {
    Run* run;
    std::string prefix;
  };
  /// A thing with state, other than a member's TrainingState.
  struct Entry {
    /// Its place in family().
    std::size_t member;
    std::string prefix;
    StateHooks hooks;
    /// For what the host has added: its name, and the value that says that it was saved.
    std::string name{};
    std::string marker{};
    /// For a rescue, if `hooks.save` is collective.
    std::function<StateDict()> save_alone{};
    /// It stands for another member, and has only its marker.
    bool is_member = false;
  };
  /// The value of a marker whose state is not the same on all ranks.
  static constexpr const char* kByRank = "by rank";

  Run(World of_world, Workspace& of_work, amp::detail::Engine& of_engine, Step& of_step,
      Replicas& of_replicas, Front& of_front);

  /// Plugin::add_state(), or with `other`, Plugin::add_plugin().
  HookHandle add(const std::string& name, StateHooks hooks, Run* other = nullptr);
  std::vector<Member> family();
  /// Of the whole family. What was loaded, and has not been added since, only needs saving.
  std::vector<Entry> entries(bool with_unclaimed = true);
  /// The run that this one was last added to, if it still is, and its prefix there.
  std::optional<Member> parent() const;

  /// Collective. Front::meet_between_steps() for the whole family.
  std::vector<Scope> meet_between_steps(const std::string& call, const CallSite& site);
  /// Collective. Runs `action`, as slow work, on each rank that `takes_part`. All ranks get the
  /// first failure.
  Problem attempt(const std::string& what, bool takes_part, const std::function<void()>& action,
                  const CallSite& site);

  /// The three stages of loading a state, for the whole family. The first returns it as the others
  /// take it, and changes nothing. `parts` has each saved rank's, if their number was another.
  StateDict check(StateDict state, HostCode& host);
  void load_training(const StateDict& state, Source& source);
  void load_entries(const StateDict& state, const std::vector<StateDict>& parts, HostCode& host);
  /// Before any weight is overwritten. Until `half_loaded` is cleared, require_whole() throws.
  void begin_load();
  void require_whole() const;

  /// Collective. Gives the run a mark that all ranks know, unless it has one.
  void take_mark(const CallSite& site);
  const std::string& mark() const { return mark_; }
  Descent descent() const { return {c10::str(mark_, '.', lines_), earlier_}; }
  /// A checkpoint has been loaded, with that past_of().
  void start_line(std::map<std::string, std::int64_t> earlier);

  std::int64_t steps() const { return step.progress().steps; }

  World world;
  Workspace& work;
  amp::detail::Engine& engine;
  Step& step;
  Replicas& replicas;
  Front& front;
  TrainingState training{work, engine};
  /// Of a plugin that has shares.
  std::optional<StateHooks> shares;
  /// Plugin::set_metadata().
  std::map<std::string, std::string> metadata;
  /// How often weights were loaded.
  std::int64_t loads = 0;
  bool half_loaded = false;
  /// Set while rescues are on. The first throws for an entry that cannot be rescued. The second
  /// hears that an epoch's closing work begins, with its sampler's prefix and position, or that it
  /// ends.
  std::function<void(const Entry&)> admit;
  std::function<void(const std::string& prefix, const std::optional<StateDict>& position)>
      on_closing;

 private:
  struct Added {
    std::string name;
    StateHooks hooks;
    Run* other;
  };

  /// What was loaded under a name that nothing has.
  struct Unclaimed {
    StateDict own;
    bool is_by_rank = false;
    /// Each saved rank's, if it is by rank, and their number was another.
    std::vector<StateDict> parts{};
  };

  void load_entry(const Entry& entry, const StateDict& own,
                  const std::vector<StateDict>& parts) const;
  void load_unclaimed(const Added& added, const Unclaimed& kept);

  HookList<Added> added_;
  std::map<std::string, Unclaimed> unclaimed_;
  HookHandle in_parent_;
  Member parent_{};
  std::string mark_;
  std::int64_t lines_ = 0;
  std::map<std::string, std::int64_t> earlier_;
};

}  // namespace lockstep::detail
