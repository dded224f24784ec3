// What a rescue would need, noted as the steps go by. See Note [Rescue].

#include <c10/core/InferenceMode.h>
#include <lockstep/checkpoint/detail/rescuer.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>
#include <lockstep/training/detail/model/buffer_copies.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

constexpr const char* kInterrupted = "a hook was interrupted, or threw";

void note_buffers(const Run& run, TrainingState::Earlier& earlier) {
  copy_buffers_into(earlier.buffers, run.work.parameters.buffers(), run.work.parameters.device());
}

StateDict cloned(StateDict state) {
  for (auto& [name, tensor] : state.tensors) tensor = tensor.detach().clone();
  return state;
}

}  // namespace

bool Rescuer::notes() const {
  return enrolled_ && !run_.work.layout.sharded();
}

/// Changes with anything but a forward or a backward.
std::vector<std::int64_t> Rescuer::outline() const {
  std::vector<std::int64_t> numbers;
  for (const auto& [member, prefix] : run_.family()) {
    const Parameters& parameters = member->work.parameters;
    numbers.insert(numbers.end(), {member->steps(), member->loads, parameters.revision(),
                                   std::ssize(parameters.parameters())});
  }
  return numbers;
}

std::uint64_t Rescuer::host_writes() const {
  std::uint64_t sum = 0;
  for (const auto& [member, prefix] : run_.family()) {
    member->work.parameters.scan(Look::tensors);
    sum += member->work.parameters.host_writes();
  }
  return sum;
}

bool Rescuer::has_live_state() const {
  return std::ranges::any_of(
      run_.entries(), [](const Run::Entry& entry) { return entry.hooks.rescue == Rescue::live; });
}

/// A note that fails is no reason to end the step.
void Rescuer::noting(const std::function<void()>& action) {
  if (!notes() || notes_[0].outline.empty()) return;
  try {
    const c10::InferenceMode writable_later(false);
    action();
  } catch (const std::exception&) {
    notes_[0].flaw = message_of(std::current_exception());
  }
}

void Rescuer::note_all() {
  Note& note = notes_[0];
  note.parts.clear();
  note.held = false;
  note.aborted = latest_abort_check(run_.world);
  const auto family = run_.family();
  note.members.resize(family.size());
  for (std::size_t k = 0; k < family.size(); ++k) {
    note_buffers(*family[k].run, note.members[k]);
    note.members[k].options.clear();
    note.members[k].reference = family[k].run->step.progress().reference;
  }
  for (const Run::Entry& entry : run_.entries()) {
    require_rescuable(entry);
    if (entry.hooks.rescue == Rescue::noted || entry.hooks.rescue == Rescue::position)
      note.parts[entry.prefix] = cloned(save_alone(entry));
  }
  stage_ = Stage::between_steps;
}

void Rescuer::end_step(HostCode& host, const StepResult& result) {
  if (!notes()) return;
  std::swap(notes_[0], notes_[1]);
  Note& note = notes_[0];
  note.outline = outline();
  // The step may have been aborted already.
  note.outline[0] = result.step();
  note.flaw = host.failed() ? kInterrupted : has_joined(run_.world) ? "this rank had joined" : "";
  stage_ = Stage::between_steps;
  noting([&] {
    note_all();
    if (!ended_.empty()) hold();
    for (const auto& [prefix, position] : ended_) note.parts[prefix] = position;
  });
  ended_.clear();
  writes_ = host_writes();
  tried_ = false;
}

/// What the host has done between the steps belongs to the last one.
void Rescuer::begin_forward() {
  if (stage_ != Stage::between_steps) return;
  stage_ = Stage::forward;
  noting([&] {
    for (const Run::Entry& entry : run_.entries()) {
      if (entry.member == 0 && entry.hooks.rescue == Rescue::noted)
        notes_[0].parts[entry.prefix] = cloned(save_alone(entry));
    }
    note_buffers(run_, notes_[0].members.at(0));
    notes_[0].aborted = latest_abort_check(run_.world);
  });
}

void Rescuer::begin_backward() {
  if (notes() && std::exchange(stage_, Stage::backward) != Stage::backward && !writes_within_step_)
    writes_ = host_writes();
}

void Rescuer::begin_step(HostCode& /*host*/) {
  if (!notes()) return;
  const std::uint64_t before = std::exchange(writes_, host_writes());
  if (std::exchange(stage_, Stage::backward) == Stage::backward && writes_ != before) {
    writes_within_step_ = true;
  }
  writes_if_aborted_ = before;
  noting([&] {
    run_.front.share_options();
    if (!notes_[0].held) notes_[0].members.at(0).options = run_.training.options();
  });
}

void Rescuer::begin_update() {
  // The host may change such state as soon as step() returns, and nothing could take that back.
  if (notes() && has_live_state()) run_.replicas.await_abort_check();
}

void Rescuer::before_result() {
  if (notes_[0].held) options_before_result_ = run_.training.options();
}

void Rescuer::result_known(HostCode& host, const StepResult& /*result*/) {
  if (notes() && host.failed()) notes_[0].flaw = kInterrupted;
  // Unless it is a later step's, which is about to get a note of its own.
  if (!notes_[0].held || notes_[0].outline != outline()) return;
  noting([&] {
    const auto now = run_.training.options();
    auto& held = notes_[0].members.at(0).options;
    for (std::size_t o = 0; o < held.size(); ++o) {
      for (std::size_t g = 0; g < std::min(held[o].size(), now[o].size()); ++g) {
        if (now[o][g] != options_before_result_[o].at(g)) held[o][g] = now[o][g];
      }
    }
    hold_small_states();
  });
}

void Rescuer::follow_closing(const std::string& prefix, const std::optional<StateDict>& position) {
  if (!notes() || has_failed(run_.world)) return;
  const bool in_step = run_.step.accumulating() || stage_ == Stage::backward;
  if (position) {
    begin_forward();
    noting([&] {
      if (!notes_[0].held) hold();
    });
    // The note is then of an earlier batch, from which the epoch would be finished again.
    (in_step ? ended_ : notes_[0].parts)[prefix] = *position;
  } else {
    ended_.erase(prefix);
    if (notes_[0].held && !in_step) noting([&] { note_all(); });
  }
}

/// Settled state changes only once the last step's result is known, so this need not wait for it.
void Rescuer::hold() {
  const auto family = run_.family();
  for (std::size_t k = 0; k < family.size(); ++k) {
    Run& member = *family[k].run;
    if (k > 0 || has_live_state()) member.step.read_result();
    member.front.share_options();
    notes_[0].members.at(k).options = member.training.options();
  }
  if (!run_.step.has_unread_result()) hold_small_states();
  notes_[0].held = true;
  if (stage_ == Stage::between_steps) stage_ = Stage::forward;
}

/// A large one, such as a weight average, is taken not to change in closing work.
void Rescuer::hold_small_states() {
  constexpr std::size_t kMostBytes = std::size_t{16} << 20;
  for (const Run::Entry& entry : run_.entries()) {
    if (notes_[0].parts.contains(entry.prefix)) continue;
    const StateDict state = save_alone(entry);
    std::size_t bytes = 0;
    for (const auto& [name, tensor] : state.tensors)
      bytes += tensor.numel() * tensor.element_size();
    if (bytes <= kMostBytes) notes_[0].parts[entry.prefix] = cloned(state);
  }
}

}  // namespace lockstep::detail
