#pragma once

// Note [Rescue]
//
// Without sharding every rank holds the whole state, and weights and moments change only in a
// step's update. So after a fault a survivor can save the last completed step by itself. What moves
// before the next update is noted as a step ends: positions, buffers, generators, options and some
// added state. The note before it is kept too, since the device may yet abort that step.
//
// Survivors may be one step apart, and either state is sound. They take turns at a lock, lowest
// rank first, and each writes only if its step is not there yet.
//
// An epoch's closing work, such as validation and a schedule's step, lies between two loops over
// the sampler. A rescue has all of it or none: the note holds everything as the first loop ends,
// with a position at that epoch's end, and is taken anew as the second begins.

#include <lockstep/checkpoint/detail/saver.h>

namespace lockstep::detail {

class Rescuer final : public StepHooks {
 public:
  Rescuer(Run& run, Saver& saver) : run_(run), saver_(saver) {}

  /// Plugin::rescue_to().
  void enable(const std::filesystem::path& root, const CallSite& site);
  /// The weights are about to change outside a step.
  void forget() { notes_ = {}; }

  void begin_forward();
  void begin_backward() override;
  void begin_step(HostCode& host) override;
  void begin_update() override;
  void before_result() override;
  void result_known(HostCode& host, const StepResult& result) override;
  void end_step(HostCode& host, const StepResult& result) override;

 private:
  enum class Stage : std::uint8_t { between_steps, forward, backward };
  struct Note {
    /// Of the family, as outline() gives it. Empty while there is no note.
    std::vector<std::int64_t> outline;
    /// Why it cannot be used.
    std::string flaw;
    /// The abort check of the transfers before it.
    std::function<bool()> aborted;
    /// For each member of the family.
    std::vector<TrainingState::Earlier> members;
    /// By their entries' prefix.
    std::map<std::string, StateDict> parts;
    /// It is from before an epoch's closing work.
    bool held = false;
  };

  bool notes() const;
  std::vector<std::int64_t> outline() const;
  std::uint64_t host_writes() const;
  bool has_live_state() const;
  void noting(const std::function<void()>& action);
  void note_all();
  void follow_closing(const std::string& prefix, const std::optional<StateDict>& position);
  void hold();
  void hold_small_states();
  const Note& sound_note();
  void write(const Note& note);
  void rescue();

  Run& run_;
  Saver& saver_;
  std::filesystem::path root_;
  bool saw_root_ = false;
  /// The last step's, and the one before.
  std::array<Note, 2> notes_;
  Stage stage_ = Stage::between_steps;
  /// While an epoch's last micro-batches wait for a flush: its samplers' positions, by prefix.
  std::map<std::string, StateDict> ended_;
  TrainingState::GroupOptions options_before_result_;
  /// The host's writes, when the weights were last known to be the trained ones.
  std::uint64_t writes_ = 0;
  /// The same as of the last step's backward.
  std::uint64_t writes_if_aborted_ = 0;
  /// This loop writes to them between backward and step, as to take noise out again. So what it
  /// writes before a backward may not be meant to last either.
  bool writes_within_step_ = false;
  bool tried_ = false;
  std::optional<Scope> enrolled_;
};

/// What an entry holds now, without communicating.
inline StateDict save_alone(const Run::Entry& entry) {
  return entry.save_alone ? entry.save_alone() : entry.hooks.save();
}

/// Throws UsageError.
void require_rescuable(const Run::Entry& entry);

}  // namespace lockstep::detail
