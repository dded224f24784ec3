// The fused optimizers' state, from "moments/PARAMETER/KEY".

#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/prefixes.h>

namespace lockstep::detail {
namespace {

using amp::detail::MomentTensors;
using kernels::kMostMoments;

/// Undefined if it is missing.
at::Tensor stored_part(const StateDict& state, const std::string& parameter, const char* part) {
  const auto found = part != nullptr ? state.tensors.find("moments/" + parameter + '/' + part)
                                     : state.tensors.end();
  return found != state.tensors.end() ? found->second : at::Tensor();
}

/// By the parameters' names.
std::map<std::string, std::size_t> fused_optimizers(const Roster& roster,
                                                    const amp::detail::FusedState& moments) {
  std::map<std::string, std::size_t> optimizers;
  for (std::size_t o = 0; o < roster.optimizers.size(); ++o) {
    for (const Roster::Group& group : roster.optimizers[o].groups) {
      for (const std::string& name : group.members) {
        if (moments.is_fused(o)) optimizers[name] = o;
      }
    }
  }
  return optimizers;
}

bool has_memory_order_of(const at::Tensor& stored, const at::Tensor& like) {
  for (std::int64_t d = 0; d < like.dim(); ++d) {
    if (like.size(d) > 1 && stored.stride(d) != like.stride(d)) return false;
  }
  return true;
}

/// Passes `use` the windows of this rank's part of a parameter's moments.
void read_own_part(MomentTensors stored, const Workspace& work, std::size_t index, Source& source,
                   const std::function<void(std::int64_t first, const MomentTensors& runs)>& use) {
  const at::Tensor& like = work.parameters[index].tensor;
  const Layout::Range own = work.layout.own(index);
  for (at::Tensor& moment : stored) {
    if (!moment.defined() || has_memory_order_of(moment, like)) continue;
    const at::Tensor whole = source.whole(moment);
    moment = at::empty_strided(like.sizes(), like.strides(), whole.options()).copy_(whole);
  }
  for (int shard = 0; shard < work.layout.options().shards; ++shard) {
    const auto [begin, size] = work.layout.part(index, shard);
    const bool wanted = begin == own.begin && size == own.size;
    for (std::int64_t first = 0; first < size; first += kWindow) {
      MomentTensors runs;
      for (int m = 0; m < kMostMoments; ++m) {
        if (stored[m].defined())
          runs[m] = source.read(stored[m], begin + first, std::min(kWindow, size - first), wanted);
      }
      if (wanted) use(first, runs);
    }
  }
}

}  // namespace

void TrainingState::check_moments(const Roster& roster, const StateDict& state) const {
  std::size_t used = 0;
  for (const auto& [name, optimizer] : fused_optimizers(roster, engine_.moments)) {
    const FusedRule& rule = *engine_.moments.rule_for(optimizer);
    const at::Tensor step = stored_part(state, name, "step");
    if (!step.defined()) continue;
    ++used;
    const auto weight = state.tensors.find("model/" + name);
    bool fits = weight != state.tensors.end() && step.dim() == 0 &&
                step.scalar_type() == c10::kLong && step.item<std::int64_t>() >= 0;
    for (int m = 0; m < kMostMoments && fits; ++m) {
      const at::Tensor moment = stored_part(state, name, rule.names[m]);
      used += moment.defined() ? 1 : 0;
      fits = moment.defined()
                 ? moment.is_floating_point() && moment.sizes() == weight->second.sizes()
                 : (rule.required >> m & 1U) == 0;
    }
    if (!fits) throw CheckpointError("its optimizer state for '" + name + "' does not fit");
  }
  if (used != with_prefix(state, "moments/").tensors.size()) {
    throw CheckpointError(
        "it has optimizer state for parameters that are in no optimizer here; "
        "build the same groups before loading");
  }
}

void TrainingState::load_moments(const Roster& roster, const StateDict& state, Source& source) {
  const auto optimizers = fused_optimizers(roster, engine_.moments);
  std::vector<amp::detail::FusedState::Start> starts;
  std::vector<MomentTensors> stored;
  for (const std::size_t i : parameters_.present()) {
    const std::string& name = parameters_[i].name;
    const at::Tensor step = stored_part(state, name, "step");
    if (!step.defined() || !optimizers.contains(name)) continue;
    const FusedRule& rule = *engine_.moments.rule_for(optimizers.at(name));
    starts.push_back({i, static_cast<int>(optimizers.at(name)), step.item<std::int64_t>(), 0});
    MomentTensors& moments = stored.emplace_back();
    for (int m = 0; m < kMostMoments; ++m) {
      moments[m] = stored_part(state, name, rule.names[m]);
      if (moments[m].defined()) starts.back().moments |= 1U << m;
    }
  }
  engine_.moments.start(starts);
  for (std::size_t k = 0; k < starts.size(); ++k) {
    if (starts[k].moments == 0) continue;
    read_own_part(stored[k], work_, starts[k].index, source,
                  [&](std::int64_t first, const MomentTensors& runs) {
                    engine_.moments.write(starts[k].index, first, runs);
                  });
  }
}

}  // namespace lockstep::detail
