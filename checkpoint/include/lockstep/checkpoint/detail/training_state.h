#pragma once

// Note [Waiting groups]
//
// A program that adds a group in mid-run cannot know that it must do so before resume() has told it
// the step. So the saved groups that the optimizers lack wait until the host adds them, and later
// saves hold them meanwhile. Their moments go straight to where they belong. Only the weights and
// moments of tensors that do not exist yet, and the archive of an optimizer that is not fused, are
// kept aside.

#include <lockstep/amp/detail/engine.h>
#include <lockstep/checkpoint/detail/roster.h>
#include <lockstep/checkpoint/detail/snapshot.h>
#include <lockstep/plugin/options.h>

namespace lockstep::detail {

/// The weights, the optimizers and the loss scale under the names that they have in a checkpoint,
/// which docs/contributing/checkpoint-format.md lists.
class TrainingState {
 public:
  /// For each optimizer and group.
  using GroupOptions = std::vector<std::vector<std::vector<double>>>;
  /// What may have moved on since the step that a rescue saves.
  struct Earlier {
    std::vector<NamedTensor> buffers;
    GroupOptions options;
    double reference = 1;
  };

  TrainingState(Workspace& work, amp::detail::Engine& engine);

  /// Does not communicate. Any rank but 0 adds only its shards.
  void save(Snapshot& snapshot, const std::string& prefix, const Progress& progress,
            const Earlier* earlier = nullptr);
  /// Parameters and buffers by name, on the CPU. With sharded masters it is collective.
  StateDict weights(Peers& peers);
  /// The same as a weights file holds them. Throws UsageError or CheckpointError.
  StateDict exported(Peers& peers, const ExportOptions& options);
  GroupOptions options() const;

  /// Whether load() takes a placeholder for this tensor of a state.
  std::function<bool(const std::string& name, const at::Tensor& stored)> streamed() const;
  /// For a run that has taken that many steps. Returns `state` as load() takes it, or throws
  /// CheckpointError. It changes nothing.
  StateDict check(const StateDict& state, std::int64_t steps, bool may_wait);
  /// Loads the moments ahead of the rest, if there are none that this would overwrite. So their
  /// files can be checked as they are read. The second call takes them out again.
  void load_moments_early(const StateDict& state, Source& source);
  void drop_early_moments();
  Progress load(const StateDict& state, Source& source);
  /// Once any schedules have been loaded too.
  void end_load() { loaded_options_ = options(); }
  /// Leaves alone what is missing.
  void load_weights(const StateDict& weights, Source& source);

  /// Gives new tensors and groups any state that waits for them, and returns whether there were
  /// such groups. Throws UsageError if that includes weights which a forward has already used.
  bool follow_groups(bool after_forward);
  /// Throws UsageError while any wait.
  void require_all_groups() const;

  /// Of the parameters, or those among `loaded`, the ones that are ruined now may stay so. Any
  /// other keeps a save from being written once it is_ruined(). Waits for the device.
  void accept_weights(const StateDict* loaded = nullptr);
  bool is_guarded(const NamedTensor& parameter) const {
    return parameter.optimizer >= 0 && accepted_ && !accepted_->contains(parameter.name);
  }

 private:
  struct Waiting {
    std::size_t optimizer;
    Roster::Group group;
  };

  void for_each_weight(Peers& peers,
                       const std::function<void(const NamedTensor&, const at::Tensor&)>& visit);
  void save_weights(Snapshot& snapshot, const std::string& prefix, const Earlier* earlier) const;
  void save_moments(Snapshot& snapshot, const std::string& prefix);
  StateDict describe(const Progress& progress, const Earlier* earlier) const;
  void check_moments(const Roster& roster, const StateDict& state) const;
  void load_moments(const Roster& roster, const StateDict& state, Source& source);
  void claim_weights(bool after_forward);
  void claim(std::size_t optimizer, std::size_t group);

  Workspace& work_;
  Parameters& parameters_;
  amp::detail::Engine& engine_;
  GroupOptions first_options_;
  GroupOptions loaded_options_;
  std::vector<Waiting> waiting_;
  StateDict kept_;
  bool has_early_moments_ = false;
  std::optional<std::set<std::string>> accepted_;
};

/// Throws CheckpointError unless `weights` are those of `all`. The parameters for which `any_shape`
/// holds may have another.
void check_weights(const Parameters& all, const StateDict& weights,
                   const std::function<bool(const NamedTensor&)>& any_shape = {});

/// The run that saved `state` may have found displaced tensors still in use, and so stored both.
/// This gives those their names back.
void reinstate_as_stored(Parameters& parameters, const StateDict& state);

/// `state`, of any format, under the names that `all` has. To be resumed, it also gets the present
/// format. Throws CheckpointError.
StateDict migrated(StateDict state, const Parameters& all, bool to_resume);
/// What would be under "moments/", for an optimizer that was not fused when it was saved.
StateDict moments_in_archive(const at::Tensor& bytes, const FusedRule& rule, const Parameters& all,
                             std::size_t optimizer);

}  // namespace lockstep::detail
