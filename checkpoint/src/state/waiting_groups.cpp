// See Note [Waiting groups].

#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>

namespace lockstep::detail {
namespace {

/// The host may have added more groups than the archive has, which the optimizer would refuse.
void load_first_groups(torch::optim::Optimizer& optimizer, std::size_t count,
                       const at::Tensor& archive, c10::Device device) {
  auto& groups = optimizer.param_groups();
  auto all = std::exchange(groups, {});
  const Scope restored([&] { groups = std::move(all); });
  for (std::size_t g = 0; g < count; ++g) groups.push_back(all[g]);
  load_archive(optimizer, archive, device);
  for (std::size_t g = 0; g < count; ++g) all[g].set_options(groups[g].options().clone());
}

}  // namespace

TrainingState::TrainingState(Workspace& work, amp::detail::Engine& engine)
    : work_(work), parameters_(work.parameters), engine_(engine), first_options_(options()) {}

TrainingState::GroupOptions TrainingState::options() const {
  GroupOptions all;
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    auto& groups = all.emplace_back();
    for (const auto& group : optimizer.param_groups()) {
      auto& values = groups.emplace_back();
      for (const OptionValue& option : read_options(group.options()))
        values.push_back(option.value);
    }
  }
  return all;
}

bool TrainingState::follow_groups(bool after_forward) {
  if (!kept_.tensors.empty()) claim_weights(after_forward);
  bool found = false;
  for (std::size_t o = 0; o < first_options_.size(); ++o) {
    const std::size_t count = parameters_.optimizers()[o].get().param_groups().size();
    auto& known = first_options_[o];
    if (count < known.size()) known.resize(count);
    while (known.size() < count) {
      known.push_back(options()[o][known.size()]);
      if (!waiting_.empty()) claim(o, known.size() - 1);
      found = true;
    }
  }
  return found;
}

void TrainingState::claim_weights(bool after_forward) {
  const StateDict kept_weights = with_prefix(kept_, "model/");
  if (kept_weights.tensors.empty()) return;
  work_.refresh(Look::models);
  StateDict weights;
  for (const auto* list : {&parameters_.parameters(), &parameters_.buffers()}) {
    for (const NamedTensor& entry : *list) {
      const at::Tensor stored = entry.stored_in(kept_weights);
      if (!stored.defined()) continue;
      if (!entry.takes(stored, list == &parameters_.buffers())) {
        throw CheckpointError(c10::str("'", entry.name, "' was saved as ", stored.sizes(),
                                       " and is now made as ", entry.tensor.sizes(),
                                       "; make it as it was, or load only the weights"));
      }
      weights.tensors[entry.name] = stored;
      for (const std::string& alias : entry.aliases) weights.tensors[alias] = stored;
    }
  }
  Source in_memory;
  load_weights(weights, in_memory);
  for (const auto& [name, value] : weights.tensors) kept_.tensors.erase("model/" + name);
  if (weights.tensors.empty() || !after_forward) return;
  throw UsageError(
      "'" + weights.tensors.begin()->first +
      "' was made after the checkpoint was loaded, and got its saved values only now, after the "
      "forward. Run the forward inside plugin.forward(), or make the tensor before loading");
}

void TrainingState::claim(std::size_t optimizer, std::size_t group) {
  work_.refresh(Look::models);
  const Roster::Optimizer own = Roster::of(parameters_).optimizers[optimizer];
  const auto is_its = [&](const Waiting& one) { return one.optimizer == optimizer; };
  const auto found = std::ranges::find_if(waiting_, [&](const Waiting& one) {
    return is_its(one) && one.group.has_members_of(own.groups[group]) &&
           one.group.options.size() == own.groups[group].options.size();
  });
  if (found == waiting_.end()) return;
  const Roster::Group saved = found->group;
  if (!engine_.moments.is_fused(optimizer))
    require_saved_order(own.kind, own.groups[group], std::ranges::find_if(waiting_, is_its)->group);

  Source in_memory;
  Roster roster;
  roster.optimizers.resize(optimizer + 1);
  roster.optimizers.back().groups = {saved};
  load_moments(roster, kept_, in_memory);
  for (const std::string& name : saved.members) {
    std::erase_if(kept_.tensors, [&](const auto& entry) {
      return entry.first.starts_with("moments/" + name + '/');
    });
  }
  waiting_.erase(found);

  // The saved options hold, unless the host's own schedule has just moved this group's and others'.
  const auto now = options()[optimizer];
  const auto has_moved = [&](std::size_t k) {
    const auto& loaded = loaded_options_.at(optimizer);
    for (std::size_t g = 0; g < std::min(loaded.size(), now.size()); ++g) {
      if (k < now[g].size() && now[g][k] != loaded[g][k]) return true;
    }
    return false;
  };
  auto& first = first_options_[optimizer][group];
  for (std::size_t k = 0; k < first.size(); ++k) {
    if (first[k] == saved.first_options[k] || !has_moved(k)) first[k] = saved.options[k];
  }
  torch::optim::Optimizer& real = parameters_.optimizers()[optimizer];
  write_options(real.param_groups()[group].options(), std::exchange(first, saved.first_options));
  if (std::ranges::none_of(waiting_, is_its)) {
    if (const auto archive = kept_.tensors.extract(archive_name(optimizer))) {
      const std::vector<double> present = read_options(parameters_.optimizers());
      load_first_groups(real, group + 1, archive.mapped(), parameters_.device());
      write_options(parameters_.optimizers(), present);
    }
  }
}

void TrainingState::require_all_groups() const {
  if (waiting_.empty()) {
    const StateDict left = with_prefix(kept_, "model/");
    if (left.tensors.empty()) return;
    throw UsageError("the checkpoint that was loaded has '" + left.tensors.begin()->first +
                     "', which this model lacks; make it, or start without it from load_weights()");
  }
  throw UsageError(c10::str("the checkpoint that was loaded has a further group in optimizer ",
                            waiting_[0].optimizer, ", of ",
                            list_names(waiting_[0].group.members, 4),
                            ", and this run has not added it. Add it before the next step, as by "
                            "testing steps() >= N rather "
                            "than == N; or start without it from load_weights()"));
}

}  // namespace lockstep::detail
