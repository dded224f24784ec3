// The moments in and out: for checkpoints, for resizing and for detaching.

#include <lockstep/amp/detail/compact.h>
#include <lockstep/amp/detail/fused_state.h>

namespace lockstep::amp::detail {

using kernels::kMostMoments;

Indices FusedState::with_entries() const {
  Indices indices;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (registry_->entries[i] != nullptr) indices.push_back(i);
  }
  return indices;
}

/// Passes `use` each moment of these parameters, whole.
void FusedState::gather(Peers* peers, const Indices& indices,
                        const std::function<void(std::size_t, int, const at::Tensor&)>& use) const {
  for (int m = 0; m < kMostMoments; ++m) {
    Indices having = indices;
    std::erase_if(having, [&](std::size_t i) { return !entries_[i].moments[m].defined(); });
    gather_parts(
        work_, peers, having, [&](std::size_t i) { return own_moment(i, m); },
        [&](std::size_t i, const at::Tensor& whole) { use(i, m, whole); });
  }
}

std::vector<FusedState::Held> FusedState::held() {
  adopt();
  std::vector<Held> all;
  for (const std::size_t i : with_entries()) {
    all.push_back(
        {i, *rule_of(i), registry_->entries[i]->count(0), entries_[i].moments, entries_[i].coded});
  }
  return all;
}

void FusedState::clear() {
  awaited_.clear();
  for (Entry& entry : entries_) entry.awaited_by = -1;
  for (const NamedTensor& parameter : parameters_.parameters()) {
    if (parameter.optimizer >= 0 && is_fused(parameter.optimizer))
      parameters_.optimizers()[parameter.optimizer].get().state().erase(
          parameter.tensor.unsafeGetTensorImpl());
  }
  outline_.reset();
  adopt();
}

void FusedState::start(const std::vector<Start>& starts) {
  entries_.resize(parameters_.size());
  for (const Start& one : starts) {
    entries_[one.index].awaited_by = one.optimizer;
    entries_[one.index].started = one.moments;
  }
  read_groups();
  rebuild();
  for (const Start& one : starts) install(one.index, {one.step});
}

void FusedState::write(std::size_t index, std::int64_t first, const MomentTensors& runs) {
  const Entry& entry = entries_[index];
  const std::int64_t count = runs[0].numel();
  MomentTensors values;
  for (int m = 0; m < kMostMoments; ++m) {
    const at::Tensor& own = entry.moments[m];
    if (entry.coded && own.defined()) {
      values[m] = runs[m].defined() ? runs[m].to(own.device(), c10::kFloat)
                                    : own.new_zeros({count}, c10::kFloat);
    } else if (runs[m].defined()) {
      own.narrow(0, first, runs[m].numel()).copy_(runs[m]);
    }
  }
  if (entry.coded) encode_moments(values, first, entry.moments);
}

void FusedState::restore(Peers& peers, std::optional<std::size_t> only) {
  adopt();
  Indices indices = with_entries();
  std::erase_if(indices, [&](std::size_t i) { return only.value_or(i) != i; });
  std::map<std::size_t, MomentTensors> wholes;
  gather(&peers, indices, [&](std::size_t i, int m, const at::Tensor& whole) {
    const auto dtype =
        only || weights_.was_cast(i) ? state_type(i) : parameters_[i].tensor.scalar_type();
    wholes[i][m] = whole.to(dtype, /*non_blocking=*/false, /*copy=*/true);
  });
  for (const std::size_t i : indices) {
    (*entries_[i].states)[entries_[i].key] =
        make_plain(*rule_of(i), {registry_->entries[i]->count(0), wholes[i]});
  }
  if (only) return;
  entries_.clear();
  outline_.reset();
}

}  // namespace lockstep::amp::detail
