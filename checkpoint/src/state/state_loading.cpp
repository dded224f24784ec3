#include <ATen/ops/tensor.h>
#include <lockstep/amp/detail/resize.h>
#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>

#include <cmath>

namespace lockstep::detail {
namespace {

using History = NamedTensor::History;

/// What a checkpoint records of a parameter.
History stored_history(const StateDict& state, const NamedTensor& entry) {
  const auto found = state.values.find("changed/" + entry.name);
  if (found == state.values.end()) return History::original;
  return found->second == "replaced" ? History::replaced : History::resized;
}

/// The stored weights that the host is yet to make: any that it lacks, if it lacks a member of a
/// waiting group.
std::set<std::string> yet_to_be_made(const Roster& roster, const Parameters& all,
                                     const StateDict& weights) {
  std::set<std::string> known, names;
  bool lacks_member = false;
  for (const auto* list : {&all.parameters(), &all.buffers()}) {
    for (const NamedTensor& entry : *list) {
      known.insert(entry.name);
      known.insert(entry.aliases.begin(), entry.aliases.end());
    }
  }
  for (std::size_t o = 0; o < roster.optimizers.size(); ++o) {
    const std::span groups(roster.optimizers[o].groups);
    for (const Roster::Group& group :
         groups.subspan(all.optimizers()[o].get().param_groups().size())) {
      for (const std::string& name : group.members)
        lacks_member = lacks_member || !known.contains(name);
    }
  }
  for (const auto& [name, tensor] : weights.tensors) {
    if (lacks_member && !known.contains(name)) names.insert(name);
  }
  return names;
}

void check_counts(const StateDict& state) {
  const auto positive = [](const at::Tensor& value) {
    return std::isfinite(value.item<double>()) && value.item<double>() > 0;
  };
  if (stored_vector(state, "steps", c10::kLong, 1).item<std::int64_t>() < 0)
    throw CheckpointError("its step count is negative");
  if (!positive(stored_vector(state, "amp/sample_reference", c10::kDouble, 1)) ||
      stored_vector(state, "amp/counts", c10::kLong, 2).min().item<std::int64_t>() < 0 ||
      (state.tensors.contains("amp/scaler") &&
       !positive(stored_vector(state, "amp/scaler", c10::kDouble, 2)[0]))) {
    throw CheckpointError("its loss scale or its counts are out of range");
  }
}

/// Only the optimizer itself can read its archive, so it tries, and is then put back.
void try_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes, c10::Device device) {
  const at::Tensor before = save_archive(optimizer);
  try {
    load_archive(optimizer, bytes, device);
  } catch (const std::exception&) {
    load_archive(optimizer, before, device);
    throw;
  }
  load_archive(optimizer, before, device);
}

}  // namespace

std::function<bool(const std::string&, const at::Tensor&)> TrainingState::streamed() const {
  std::set<std::string> buffers;
  for (const NamedTensor& buffer : ModelScan(parameters_.models()).buffers) {
    buffers.insert("model/" + buffer.name);
    for (const std::string& alias : buffer.aliases) buffers.insert("model/" + alias);
  }
  // from_stored() may have to look at the values of the others.
  return [buffers](const std::string& name, const at::Tensor& stored) {
    const bool may_be_complex =
        stored.scalar_type() == c10::kDouble && stored.dim() > 0 && stored.size(-1) == 2;
    return (name.starts_with("model/") || name.starts_with("moments/")) &&
           stored.is_floating_point() && !may_be_complex && !buffers.contains(name);
  };
}

StateDict TrainingState::check(const StateDict& stored, std::int64_t steps, bool may_wait) {
  work_.refresh();
  Parameters all = parameters_.rescanned();
  reinstate_as_stored(all, stored);
  check_counts(stored);
  // A run may also go back to a checkpoint from before the change.
  const bool goes_back = steps > 0 && stored.tensors.at("steps").item<std::int64_t>() <= steps;
  const auto check_model = [&](const StateDict& state, const std::set<std::string>& excused) {
    StateDict weights = with_prefix(state, "model/");
    for (const std::string& name : excused) weights.tensors.erase(name);
    check_weights(all, weights, [&](const NamedTensor& entry) {
      return stored_history(state, entry) != History::original ||
             (goes_back && entry.history != History::original);
    });
  };
  StateDict state = migrated(stored, all, true);
  Roster roster;
  try {
    roster = put_in_order(state, Roster::of(all), may_wait);
  } catch (const CheckpointError&) {
    // Another model explains other groups.
    check_model(state, {});
    throw;
  }
  check_model(state, yet_to_be_made(roster, all, with_prefix(state, "model/")));

  for (std::size_t o = 0; o < roster.optimizers.size(); ++o) {
    torch::optim::Optimizer& optimizer = all.optimizers()[o];
    const FusedRule* rule = engine_.moments.rule_for(o);
    if (rule != nullptr && !state.tensors.contains(archive_name(o))) continue;
    const at::Tensor bytes = stored_vector(state, archive_name(o), c10::kByte);
    try {
      if (rule != nullptr) {
        insert_under(state, "moments/", moments_in_archive(bytes, *rule, all, o));
      } else if (optimizer.param_groups().size() == roster.optimizers[o].groups.size()) {
        try_archive(optimizer, bytes, all.device());
      }
    } catch (const std::exception&) {
      throw CheckpointError(c10::str(
          "optimizer ", o, " cannot read its state: ", message_of(std::current_exception())));
    }
  }
  check_moments(roster, state);
  return state;
}

void TrainingState::load_moments_early(const StateDict& state, Source& source) {
  const auto is_as_made = [&](const NamedTensor& entry) {
    return !entry.displaced.defined() &&
           std::max(entry.history, stored_history(state, entry)) == History::original;
  };
  if (!parameters_.is_current() || !std::ranges::all_of(parameters_.parameters(), is_as_made) ||
      !engine_.moments.held().empty()) {
    return;
  }
  has_early_moments_ = true;
  load_moments(Roster::read(state), state, source);
}

void TrainingState::drop_early_moments() {
  if (std::exchange(has_early_moments_, false)) engine_.moments.clear();
}

Progress TrainingState::load(const StateDict& state, Source& source) {
  const bool has_moments = std::exchange(has_early_moments_, false);
  const StateDict stored_weights = with_prefix(state, "model/");
  const Roster roster = Roster::read(state);
  reinstate_as_stored(parameters_, state);
  work_.refresh(Look::models);
  const std::set<std::string> managed_names(roster.managed.begin(), roster.managed.end());
  Indices managed;
  for (const std::size_t i : parameters_.present()) {
    const History history = stored_history(state, parameters_[i]);
    const at::Tensor stored = parameters_[i].stored_in(stored_weights);
    if (stored.defined() && std::max(history, parameters_[i].history) != History::original)
      amp::detail::reshape(parameters_, i, stored.sizes(), history);
    if (managed_names.contains(parameters_[i].name)) managed.push_back(i);
  }
  load_weights(stored_weights, source);
  work_.set_fp32_gradients(state.values.contains("amp/fp32_gradients"));
  work_.manage(managed);

  waiting_.clear();
  kept_ = {};
  for (const std::string& name : yet_to_be_made(roster, parameters_, stored_weights)) {
    kept_.tensors["model/" + name] = stored_weights.tensors.at(name);
    insert_under(kept_, "moments/" + name + '/', with_prefix(state, "moments/" + name + '/'));
  }
  source.fetch(kept_, [](const std::string&) { return true; });
  for (std::size_t o = 0; o < roster.optimizers.size(); ++o) {
    torch::optim::Optimizer& optimizer = parameters_.optimizers()[o];
    auto& groups = optimizer.param_groups();
    const auto& saved = roster.optimizers[o].groups;
    if (!engine_.moments.is_fused(o)) {
      const at::Tensor& bytes = state.tensors.at(archive_name(o));
      saved.size() == groups.size() ? load_archive(optimizer, bytes, parameters_.device())
                                    : void(kept_.tensors[archive_name(o)] = bytes);
    }
    first_options_[o].clear();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      write_options(groups[g].options(), saved[g].options);
      first_options_[o].push_back(saved[g].first_options);
    }
    for (const Roster::Group& group : std::span(saved).subspan(groups.size()))
      waiting_.push_back({o, group});
  }
  end_load();
  if (!has_moments) {
    engine_.moments.clear();
    load_moments(roster, state, source);
  }

  // A fixed scale is this run's own choice, and a run without a dynamic one has none to pass on.
  const LossScale scale = work_.config.scale();
  const auto stored = state.tensors.find("amp/scaler");
  if (scale.dynamic) {
    engine_.scaler.state.copy_(stored != state.tensors.end()
                                   ? stored->second
                                   : at::tensor({scale.initial, 0.0}, c10::kDouble));
    engine_.scaler.state[0].clamp_(scale.min, scale.max);
  }
  const at::Tensor& counts = state.tensors.at("amp/counts");
  return {.steps = state.tensors.at("steps").item<std::int64_t>(),
          .updates = counts[0].item<std::int64_t>(),
          .skips = counts[1].item<std::int64_t>(),
          .reference = state.tensors.at("amp/sample_reference").item<double>()};
}

}  // namespace lockstep::detail
