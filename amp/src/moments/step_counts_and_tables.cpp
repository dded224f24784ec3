// The tables for pass 2, and the step counts that go with them.

#include <lockstep/amp/detail/fused_state.h>
#include <lockstep/kernels/detail/passes.h>

namespace lockstep::amp::detail {
namespace {

void* element(void* data, kernels::Type type, std::int64_t index) {
  const int bytes = type == kernels::Type::f64 ? 8 : type == kernels::Type::f32 ? 4 : 2;
  return static_cast<char*>(data) + index * bytes;
}

}  // namespace

void FusedState::list_updates() {
  listings_.clear();
  for (const std::size_t i : layout_.managed()) {
    if (rule_of(i) == nullptr) continue;
    const Entry& entry = entries_[i];
    const auto [begin, size] = layout_.own(i);
    kernels::Segment segment{.size = size,
                             .before = begin,
                             .after = layout_[i].size - begin - size,
                             .weight_type = kernels::type_of(layout_[i].dtype),
                             .coded = entry.coded};
    for (int m = 0; m < kernels::kMostMoments; ++m) {
      if (entry.moments[m].defined()) segment.state[m] = entry.moments[m].data_ptr();
    }
    const NamedTensor& parameter = parameters_[i];
    for (std::uint32_t repeat = 0; repeat < parameter.groups.size(); ++repeat) {
      const std::size_t group = first_groups_[parameter.optimizer] + parameter.groups[repeat];
      listings_.push_back({i, repeat, static_cast<std::uint32_t>(group), segment});
      if (tables_.segments.size() == repeat) tables_.segments.emplace_back();
    }
  }
}

/// Parameters that sometimes get no gradient have counts of their own.
std::int32_t FusedState::recipe_for(Group& group, std::int64_t step) {
  if (group.latest.first != step) {
    const auto [place, is_new] = group.recipes.try_emplace(step, tables_.recipes.size());
    if (is_new) tables_.recipes.push_back(group.rule->recipe(*group.options, step));
    group.latest = *place;
  }
  return group.latest.second;
}

const FusedState::Tables& FusedState::plan(std::int64_t number) {
  // A joined rank has taken the others' options and layout since.
  read_groups();
  if (outline_ != outline()) adopt();
  const auto& gradients = gradients_.table();
  planned_.clear();
  tables_.recipes.clear();
  for (auto& table : tables_.segments) table.clear();
  for (const auto& [i, repeat, g, listed] : listings_) {
    if (!gradients_.slot(i).present()) continue;
    const Master* master = weights_.master_to_update(i);
    const at::Tensor& weight = parameters_[i].tensor;
    if (repeat == 0) {
      planned_.push_back(i);
      // The kernels bypass autograd, which must still notice a graph that saved the old weights.
      weight.unsafeGetTensorImpl()->bump_version();
      parameters_.note_own_write(i);
    }
    Group& group = groups_[g];
    std::int64_t step = 1;
    if (group.moments != 0) {
      AttachedState* state = registry_->entries[i];
      const bool fresh = state == nullptr;
      if (fresh) {
        state = &install(i, {});
        const double initial = group.rule->initial_value(*group.options);
        if (initial != 0) entries_[i].moments[0].fill_(initial);
      }
      if (std::exchange(state->last_step, number) != number) {
        state->last_counts = 0;
        state->fresh = fresh;
      }
      step = state->count(1);
      ++state->last_counts;
    }
    if (listed.size == 0 && !group.rule->needs_norms) continue;
    kernels::Segment& segment = tables_.segments[repeat].emplace_back(listed);
    segment.recipe = recipe_for(group, step);
    segment.grad_type = gradients[i].grad_type;
    segment.grad =
        element(gradients[i].grad, gradients[i].grad_type, listed.before - gradients[i].before);
    // The host may give a weight other memory at any time.
    segment.weight = element(weight.data_ptr(), listed.weight_type, listed.before);
    if (master == nullptr) continue;
    segment.remainder = master->is_remainder();
    segment.master = element(master->rest.data_ptr(),
                             segment.remainder ? kernels::Type::bf16 : kernels::Type::f32,
                             listed.before - master->begin);
  }
  return tables_;
}

void FusedState::take_result(bool overflowed) {
  const auto outcome = std::exchange(registry_->unread, nullptr);
  if (!overflowed) return;
  for (const std::size_t i : planned_) {
    AttachedState* state = registry_->entries[i];
    if (state == nullptr || state->last_step != outcome->step) continue;
    state->count(-state->last_counts);
    // A parameter that has never been updated has no entry, as in torch::optim.
    const Entry& entry = entries_[i];
    if (state->fresh && state->is(host_entry(i))) entry.states->erase(entry.key);
  }
}

}  // namespace lockstep::amp::detail
