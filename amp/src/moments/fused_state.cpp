// The moments' memory, and the host's entries for it. The tables are in step_counts_and_tables.cpp.

#include <c10/util/ScopeExit.h>
#include <lockstep/amp/detail/fused_state.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/flat_buffer.h>

#include <algorithm>

#include <lockstep/amp/detail/compact.h>

namespace lockstep::amp::detail {
namespace {

using kernels::kMostMoments;
using lockstep::detail::flat;
using lockstep::detail::laid_out;

/// Smaller tensors, such as biases and norm layers, hold little of the memory and keep fp32.
constexpr std::int64_t kFewestCoded = 1024;

}  // namespace

FusedState::FusedState(Workspace& work, Weights& weights)
    : work_(work),
      config_(work.config),
      parameters_(work.parameters),
      layout_(work.layout),
      gradients_(work.gradients),
      weights_(weights),
      registry_(std::make_shared<Registry>()) {
  registry_->sharded = layout_.sharded();
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    rules_.push_back(lockstep::detail::fused_rule(optimizer));
  }
}

FusedState::~FusedState() {
  if (layout_.sharded()) return;
  for (AttachedState* entry : registry_->entries) {
    if (entry != nullptr) lockstep::detail::ignoring_errors([&] { entry->decode(); });
  }
}

FusedState::Outline FusedState::outline() const {
  return {layout_.hash(), parameters_.grouping_hash(), parameters_.size()};
}

void FusedState::follow_replaced(const std::set<std::size_t>& indices) {
  for (const std::size_t i : indices) {
    if (i < entries_.size()) entries_[i] = {};
    outline_.reset();
  }
}

void FusedState::read_groups() {
  first_groups_.clear();
  std::size_t next = 0;
  for (std::size_t o = 0; o < rules_.size(); ++o) {
    first_groups_.push_back(next);
    if (rules_[o] == nullptr) continue;
    for (const auto& group : parameters_.optimizers()[o].get().param_groups()) {
      if (next == groups_.size()) groups_.emplace_back();
      const unsigned moments = rules_[o]->used(group.options());
      if (groups_[next].moments != moments) outline_.reset();
      groups_[next++] = {rules_[o], &group.options(), moments};
    }
  }
}

int FusedState::optimizer_of(std::size_t index) const {
  const int optimizer = parameters_[index].optimizer;
  return optimizer < 0 && index < entries_.size() ? entries_[index].awaited_by : optimizer;
}

const FusedRule* FusedState::rule_of(std::size_t index) const {
  const int optimizer = optimizer_of(index);
  return optimizer < 0 ? nullptr : rules_[optimizer];
}

OptimizerEntry* FusedState::host_entry(std::size_t index) const {
  const Entry& entry = entries_[index];
  if (entry.states == nullptr) return nullptr;
  const auto found = entry.states->find(entry.key);
  return found == entry.states->end() ? nullptr : found->second.get();
}

c10::ScalarType FusedState::state_type(std::size_t index) const {
  return c10::promoteTypes(parameters_[index].tensor.scalar_type(), c10::kFloat);
}

/// For its groups' options, and for what its entry holds.
unsigned FusedState::moments_needed(std::size_t index) const {
  const NamedTensor& parameter = parameters_[index];
  const FusedRule* rule = rule_of(index);
  if (rule == nullptr) return 0;
  unsigned needed = entries_[index].started;
  for (const std::size_t g : parameter.groups) {
    if (layout_.manages(index)) needed |= groups_[first_groups_[parameter.optimizer] + g].moments;
  }
  OptimizerEntry* state = host_entry(index);
  const MomentTensors held = state != nullptr ? read_moments(*state).tensors : MomentTensors();
  for (int m = 0; m < kMostMoments; ++m) {
    if (held[m].defined()) needed |= rule->required | 1U << m;
  }
  return needed;
}

/// Everything that is missing comes from one new slab for each dtype. Old slabs never move.
void FusedState::allocate() {
  std::vector<std::pair<std::size_t, int>> missing;
  std::vector<kernels::FlatRun> runs;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    const unsigned needed = moments_needed(i);
    const std::int64_t size = layout_.own(i).size;
    for (int m = 0; m < kMostMoments; ++m) {
      if ((needed >> m & 1U) == 0 || entry.moments[m].defined()) continue;
      missing.emplace_back(i, m);
      runs.push_back(entry.coded ? kernels::FlatRun{c10::kByte, kernels::coded_bytes(size)}
                                 : kernels::FlatRun{state_type(i), size});
    }
  }
  const auto zeros = kernels::flat_runs(runs, parameters_.device());
  for (auto next = zeros.begin(); const auto& [i, m] : missing) {
    entries_[i].moments[m] = *next++;
    show(i, m);
  }
}

void FusedState::show(std::size_t index, int moment) {
  Entry& entry = entries_[index];
  const at::Tensor& run = entry.moments[moment];
  entry.shown[moment] = layout_.sharded() || entry.coded
                            ? run.variable_data()
                            : lockstep::detail::shaped(run, parameters_[index].tensor);
}

void FusedState::rebuild() {
  entries_.resize(parameters_.size());
  registry_->entries.resize(entries_.size());
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const NamedTensor& parameter = parameters_[i];
    Entry& entry = entries_[i];
    lockstep::detail::require(
        rule_of(i) == nullptr || !parameter.tensor.is_complex(), "'", parameter.name,
        "' is complex, and was added to an optimizer that is fused; add it before attaching");
    entry.key = parameter.tensor.unsafeGetTensorImpl();
    entry.states = rule_of(i) == nullptr ? nullptr
                   : parameter.optimizer < 0
                       ? &awaited_
                       : &parameters_.optimizers()[parameter.optimizer].get().state();
    if (const auto found = awaited_.find(entry.key); parameter.optimizer >= 0) {
      if (found != awaited_.end() && entry.awaited_by == parameter.optimizer)
        (*entry.states)[entry.key] = std::move(found->second);
      awaited_.erase(entry.key);
      entry.awaited_by = -1;
    }
    entry.coded = config_.options.compact_moments && state_type(i) == c10::kFloat &&
                  parameter.tensor.numel() >= kFewestCoded;
  }
  allocate();
  list_updates();
  outline_ = outline();
  forget_places();
}

void FusedState::adopt() {
  read_groups();
  if (outline_ != outline()) rebuild();
  const auto& attached = registry_->entries;
  const bool moved = entries_moved();
  // If bind() throws, the next call must look at all again.
  auto forget = c10::make_scope_exit([&] { forget_places(); });
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const AttachedState* own = attached[i];
    if (own == nullptr || !own->holds(entries_[i].shown) || (moved && !own->is(host_entry(i))))
      bind(i);
  }
  forget.release();
}

/// Whether any entry has come, gone or changed its key since the last call. Going through the maps
/// is faster than looking each one up.
bool FusedState::entries_moved() {
  std::size_t next = 0;
  bool moved = false;
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    for (const auto& [key, state] : optimizer.state()) {
      if (next == places_.size()) places_.emplace_back();
      const std::pair<const void*, const void*> place(key, state.get());
      moved |= std::exchange(places_[next++], place) != place;
    }
  }
  moved |= next != places_.size();
  places_.resize(next);
  return moved;
}

/// Not after set_data(), which leaves the tensor and replaces its memory.
bool FusedState::is_ours(std::size_t index, int moment, const at::Tensor& value) const {
  const Entry& entry = entries_[index];
  return value.is_same(entry.shown[moment]) &&
         value.const_data_ptr() == entry.moments[moment].const_data_ptr();
}

/// Replaces the host's entry, if it has one, by ours.
void FusedState::bind(std::size_t index) {
  registry_->entries[index] = nullptr;
  OptimizerEntry* state = host_entry(index);
  if (state == nullptr) return;
  const Entry& entry = entries_[index];
  // It may have come from the tensor that this one replaces.
  auto* attached = dynamic_cast<AttachedState*>(state);
  if (attached != nullptr && !layout_.sharded()) attached->decode();
  const Moments values = read_moments(*state);
  for (int m = 0; m < kMostMoments; ++m) {
    const at::Tensor& value = values.tensors[m];
    if (!value.defined() || is_ours(index, m, value)) continue;
    lockstep::detail::require(
        value.sizes() == parameters_[index].tensor.sizes() && value.scalar_type() != c10::kByte,
        "the optimizer's state for '", parameters_[index].name, "' has shape ", value.sizes(),
        value.scalar_type() == c10::kByte ? " in bytes" : "", " and the parameter ",
        parameters_[index].tensor.sizes(),
        "; give the moments the parameter's new shape, erase that state, or use the plugin's "
        "resize(). Sharded or compact moments need resize(), and are whole again only after "
        "detach()");
    if (!entry.moments[m].defined()) rebuild();
  }
  install(index, values);
}

/// As fp32 or fp64, which for a coded one is a copy.
at::Tensor FusedState::own_moment(std::size_t index, int moment) const {
  const Entry& entry = entries_[index];
  return entry.coded ? decode_moment(entry.moments, moment, 0, layout_.own(index).size)
                     : entry.moments[moment];
}

AttachedState& FusedState::install(std::size_t index, const Moments& values) {
  Entry& entry = entries_[index];
  // Slabs start as zeros, which are also the codes of zeros.
  const bool blank = std::ranges::none_of(values.tensors, &at::Tensor::defined);
  MomentTensors parts;
  for (int m = 0; m < kMostMoments; ++m) {
    const at::Tensor& value = values.tensors[m];
    if (entry.moments[m].defined() && blank && !entry.zero) entry.moments[m].zero_();
    if (!entry.moments[m].defined() || blank) continue;
    parts[m] = value.defined() && !is_ours(index, m, value)
                   ? flat(laid_out(value, parameters_[index].tensor, state_type(index)))
                         .narrow(0, layout_.own(index).begin, layout_.own(index).size)
                   : own_moment(index, m);
    if (!value.defined()) parts[m].zero_();
    if (!entry.coded) entry.moments[m].copy_(std::exchange(parts[m], {}));
  }
  if (parts[0].defined()) encode_moments(parts, 0, entry.moments);
  entry.zero = false;
  for (int m = 0; m < kMostMoments; ++m) {
    if (entry.shown[m].defined() && !is_ours(index, m, entry.shown[m])) show(index, m);
  }
  forget_places();
  (*entry.states)[entry.key] =
      AttachedState::make(*rule_of(index), {values.step, entry.shown}, registry_, index,
                          entry.coded ? parameters_[index].tensor : at::Tensor());
  return *registry_->entries[index];
}

}  // namespace lockstep::amp::detail
