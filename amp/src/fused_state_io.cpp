// Whole copies of the moments, for checkpoints and for detaching.

#include <ATen/ops/scalar_tensor.h>
#include <lockstep/amp/detail/fused_state.h>

namespace lockstep::amp::detail {
namespace {

using kernels::Rule;

const char* moment_name(Rule rule, std::size_t moment) {
  constexpr std::array kAdam{"/exp_avg", "/exp_avg_sq", "/max_exp_avg_sq"};
  return rule == Rule::sgd ? "/momentum_buffer" : kAdam.at(moment);
}

std::size_t most_moments(Rule rule) {
  return rule == Rule::sgd ? 1 : 3;
}

}  // namespace

/// What `keep` makes of each parameter's whole moments, where it has any.
std::vector<std::optional<Moments>> FusedState::gather(
    Peers& peers, const std::function<at::Tensor(std::size_t, int, const at::Tensor&)>& keep,
    std::optional<std::size_t> only) {
  adopt();
  std::vector<Moments> all(entries_.size());
  std::vector<std::optional<Moments>> result(entries_.size());
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (only.value_or(i) == i) result[i] = host_moments(i);
  }
  for (int m = 0; m < 3; ++m) {
    std::vector<std::size_t> indices;
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      if (result[i] && entries_[i].moments[m].defined()) indices.push_back(i);
    }
    weights_.gather(
        peers, indices, [&](std::size_t i) { return entries_[i].moments[m]; },
        [&](std::size_t i, const at::Tensor& whole) { all[i].tensors[m] = keep(i, m, whole); });
  }
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (auto& moments = result[i]) moments->tensors = all[i].tensors;
  }
  return result;
}

StateDict FusedState::read(Peers& peers, const Keep& keep) {
  StateDict state;
  const auto all = gather(peers, [&](std::size_t i, int m, const at::Tensor& whole) {
    return keep(parameters_[i].name + moment_name(rule_of(i).value_or(Rule::sgd), m), whole);
  });
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto rule = rule_of(i);
    const auto& moments = all[i];
    if (!moments || !rule) continue;
    const std::string& name = parameters_[i].name;
    state.tensors[name + "/step"] = at::scalar_tensor(moments->step, c10::kLong);
    for (std::size_t m = 0; m < most_moments(*rule); ++m) {
      if (moments->tensors[m].defined())
        state.tensors[name + moment_name(*rule, m)] = moments->tensors[m];
    }
  }
  return state;
}

void FusedState::check(const StateDict& state, const StateDict& weights) const {
  std::size_t used = 0;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const auto rule = rule_of(i);
    const std::string& name = parameters_[i].name;
    const auto step = state.tensors.find(name + "/step");
    if (!rule || step == state.tensors.end()) continue;
    ++used;
    bool fits = step->second.dim() == 0 && step->second.scalar_type() == c10::kLong &&
                step->second.item<std::int64_t>() >= 0;
    for (std::size_t m = 0; m < most_moments(*rule); ++m) {
      const auto found = state.tensors.find(name + moment_name(*rule, m));
      if (found == state.tensors.end()) {
        fits = fits && m == 2;
        continue;
      }
      ++used;
      fits = fits && found->second.is_floating_point() &&
             found->second.sizes() == parameters_[i].stored_in(weights).sizes();
    }
    if (!fits) throw CheckpointError("its optimizer state for '" + name + "' does not fit");
  }
  if (used != state.tensors.size()) {
    throw CheckpointError(
        "it has optimizer state for parameters that are in no optimizer here; "
        "build the same groups before loading");
  }
}

void FusedState::load(const StateDict& state) {
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const auto rule = rule_of(i);
    if (!rule) continue;
    states_of(i).erase(key_of(i));
    const std::string& name = parameters_[i].name;
    const auto step = state.tensors.find(name + "/step");
    if (step == state.tensors.end()) continue;
    Moments moments{.step = step->second.item<std::int64_t>()};
    for (std::size_t m = 0; m < most_moments(*rule); ++m) {
      const auto found = state.tensors.find(name + moment_name(*rule, m));
      if (found != state.tensors.end()) moments.tensors[m] = found->second;
    }
    put_plain(i, *rule, moments);
  }
  adopt();
}

void FusedState::put_plain(std::size_t index, Rule rule, const Moments& moments) {
  with_state_type(rule, [&]<typename State>(State*) {
    auto plain = std::make_unique<State>();
    write_moments(*plain, moments);
    states_of(index)[key_of(index)] = std::move(plain);
  });
}

void FusedState::restore(Peers& peers, std::optional<std::size_t> only) {
  auto all = gather(
      peers, [](std::size_t, int, const at::Tensor& whole) { return whole.clone(); }, only);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto rule = rule_of(i);
    auto& moments = all[i];
    if (!moments || !rule) continue;
    const auto dtype =
        only || weights_.was_cast(i) ? state_type(i) : parameters_[i].tensor.scalar_type();
    for (at::Tensor& tensor : moments->tensors) {
      if (tensor.defined()) tensor = tensor.to(dtype);
    }
    put_plain(i, *rule, *moments);
  }
  if (!only) entries_.clear();
}

}  // namespace lockstep::amp::detail
