// What a survivor does after a fault. The notes that it goes by are taken in rescue_notes.cpp.

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <lockstep/checkpoint/detail/rescuer.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>

#include <algorithm>
#include <thread>

namespace lockstep::detail {

void require_rescuable(const Run::Entry& entry) {
  require(entry.hooks.rescue != Rescue::impossible, "the state '", entry.name,
          "' cannot be rescued; if its save hook makes no collective call and gives the same on "
          "all ranks, set its `rescue` to Rescue::noted");
}

void Rescuer::enable(const std::filesystem::path& root, const CallSite& site) {
  const World& world = run_.world;
  require(!root.empty(), "the checkpoint folder's name is empty");
  std::ranges::for_each(run_.entries(false), require_rescuable);
  root_ = std::filesystem::absolute(root);
  run_.take_mark(site);
  saver_.wait(site);
  // That also shuts out a survivor of an earlier run that wakes up late.
  throw_if(run_.attempt(
      "rescue_to()", world.is_main(), [&] { saver_.claim(root_, true); }, site));
  if (world.size() == 1) return;
  saw_root_ = last_claimant(root_) == run_.mark();
  if (!saw_root_) {
    log(world, "this rank does not see rank 0's " + root_.string() +
                   ", so it cannot write a rescue checkpoint");
  }
  run_.admit = require_rescuable;
  run_.on_closing = std::bind_front(&Rescuer::follow_closing, this);
  enrolled_.emplace(add_rescue(world, [this] { rescue(); }));
}

/// Throws why there is none that can be trusted.
const Rescuer::Note& Rescuer::sound_note() {
  const auto family = run_.family();
  const std::uint64_t found = host_writes();
  for (const auto& [member, prefix] : family) {
    require(!member->work.layout.sharded(), "the optimizer's state is sharded");
    // This waits until the device has finished the last step, or has aborted it.
    member->step.read_result();
    member->front.share_options();
  }
  const auto note = std::ranges::find(notes_, outline(), &Note::outline);
  require(
      note != notes_.end(),
      "no step has been completed since a load, an update or another change of the weights began");
  // What the host did for a later step, which was then aborted, is not taken back.
  for (const Note& one : std::span(notes_.begin(), note + 1)) require(one.flaw.empty(), one.flaw);
  require(found == (note == notes_.begin() ? writes_ : writes_if_aborted_),
          "the host has written to the weights, and may not have finished");
  require(!note->aborted(),
          "a collective call after the last step was aborted, and may have left garbage");
  require(family.size() == 1 || !has_live_state() || !latest_abort_check(run_.world)(),
          "an added plugin's step may have been taken back, and live state cannot be");
  require(!weights_in_doubt(run_.world), "a broadcast of the weights was interrupted");
  return *note;
}

void Rescuer::write(const Note& note) {
  const auto require_root = [this] {
    // Nobody has it once the folder has been deleted.
    const std::string claimant = last_claimant(root_);
    require(saw_root_ && (claimant.empty() || claimant == run_.mark()),
            "this rank does not see rank 0's ", root_.string(),
            ", or another run has taken it over");
  };
  require_root();
  const Scope turn = wait_for_turn(root_, limits_of(run_.world).stall);
  saver_.finish_own();
  require_root();
  // It was never compared with the other replicas, so it takes no regular one's place.
  const Retention retention{.keep_last = 0, .descent = run_.descent()};
  if (has_reached(root_, run_.steps(), retention.descent)) return;

  Snapshot snapshot;
  snapshot.metadata = run_.metadata;
  snapshot.values[kRescuer] = retention.descent.line;
  for (const Run::Entry& entry : run_.entries()) {
    snapshot.add(entry.prefix, note.parts.contains(entry.prefix) ? note.parts.at(entry.prefix)
                                                                 : save_alone(entry));
    if (!entry.marker.empty()) snapshot.values[entry.marker] = "";
  }
  for (std::size_t k = 0; const auto& [member, prefix] : run_.family())
    member->training.save(snapshot, prefix, member->step.progress(), &note.members.at(k++));
  // Rank 0 may be alive, and in the middle of a save.
  const Draft draft(root_, run_.steps(), /*only_writer=*/false);
  const std::filesystem::path path = draft.publish(snapshot, retention, {}, [&] {
    // This rank may have been frozen meanwhile, and passed over.
    require_root();
    require(!has_reached(root_, run_.steps(), retention.descent), "another rank has written one");
  });
  log(run_.world, "wrote the rescue checkpoint " + path.string());
}

void Rescuer::rescue() {
  const auto family = run_.family();
  // The call that runs the hook throws again afterwards.
  if (std::ranges::any_of(family,
                          [](const auto& one) { return one.run->step.host_code().running(); }))
    return;
  if (std::exchange(tried_, true)) return;
  try {
    const c10::InferenceMode ordinary(false);
    const c10::AutoGradMode no_grad(false);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::vector<Scope> trained;
    trained.reserve(family.size());
    for (const auto& [member, prefix] : family)
      trained.push_back(member->front.with_trained_weights());
    const Note& note = sound_note();
    std::this_thread::sleep_for(std::chrono::milliseconds(10) * std::min(run_.world.rank(), 20));
    write(note);
  } catch (const std::exception&) {
    log(run_.world, "no rescue checkpoint was written here, so the last periodic save serves: " +
                        message_of(std::current_exception()));
  }
}

}  // namespace lockstep::detail
