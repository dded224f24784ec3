// From what earlier releases stored to the present format and names. Nothing here has an effect.
//
// A loop with no module once had to leave its tensors unnamed, so they are stored as
// "extra_parameter_N". Format 1 knows of no replacement: it stores a tensor that took
// another's place as one more parameter, beside the dead one. Formats 1 and 2 list groups and
// gradient slots by position, and format 1 has RMSprop's and Adagrad's own archives.

#include <ATen/ops/scalar_tensor.h>
#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>

#include <algorithm>

#include "state/unnamed.h"

namespace lockstep::detail {
namespace {

using Origin = NamedTensor::Origin;
/// From the stored name to the new one, or to "" for a dead tensor.
using Renames = std::map<std::string, std::string>;

/// Splits a key around the parameter's name that it may hold. Added state, such as an average, may
/// keep tensors under those names.
std::array<std::string, 3> split_key(const std::string& key) {
  std::size_t begin = key.find('/') + 1;
  std::size_t end = key.size();
  if (key.starts_with("moments/")) {
    end = std::max(key.rfind('/'), begin);
  } else if (key.starts_with("state/")) {
    begin = key.find('/', begin) + 1;
  } else if (!key.starts_with("model/") && !key.starts_with("changed/")) {
    begin = end;
  }
  return {key.substr(0, begin), key.substr(begin, end - begin), key.substr(end)};
}

template <typename Map>
void rename_keys(Map& entries, const Renames& renames) {
  Map moved;
  std::erase_if(entries, [&](const auto& entry) {
    const auto [before, name, after] = split_key(entry.first);
    const auto found = renames.find(name);
    if (found == renames.end()) return false;
    if (!found->second.empty()) moved.emplace(before + found->second + after, entry.second);
    return true;
  });
  // Of two with one key, the renamed one stays.
  moved.merge(entries);
  entries = std::move(moved);
}

void rename(StateDict& state, const Renames& renames) {
  if (renames.empty()) return;
  rename_keys(state.tensors, renames);
  rename_keys(state.values, renames);
  if (!Roster::is_in(state)) return;
  Roster roster = Roster::read(state);
  const auto rename_all = [&](std::vector<std::string>& names) {
    for (std::string& name : names) name = renames.contains(name) ? renames.at(name) : name;
  };
  rename_all(roster.managed);
  for (Roster::Optimizer& optimizer : roster.optimizers) {
    for (Roster::Group& group : optimizer.groups) rename_all(group.members);
  }
  roster.write(state);
}

/// Nothing, unless the state lacks a bare tensor, and has the name that it would have had.
Renames name_bare_tensors(const StateDict& state, const Parameters& parameters) {
  auto number = static_cast<std::size_t>(
      std::ranges::count(parameters.parameters(), Origin::model, &NamedTensor::origin));
  Renames renames;
  std::set<std::size_t> counted;
  bool wanted = false;
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& tensor : group.params()) {
        const auto index = parameters.index_of(tensor);
        if (!index || parameters[*index].origin == Origin::model || !counted.insert(*index).second)
          continue;
        const NamedTensor& entry = parameters[*index];
        const std::string stored = extra_name(number++);
        if (!state.tensors.contains("model/" + stored)) return {};
        wanted = wanted ||
                 (entry.origin == Origin::bare && !state.tensors.contains("model/" + entry.name));
        renames[stored] = entry.name;
      }
    }
  }
  return wanted ? renames : Renames();
}

/// The numbers depend on whether a tensor came before attaching or after.
Renames renumber_extras(const StateDict& state, const Parameters& parameters) {
  const auto stored = stored_extras(state);
  const auto own = own_extras(parameters);
  Renames renames;
  for (std::size_t k = 0; stored.size() == own.size() && k < own.size(); ++k) {
    renames[stored[k]] = own[k];
  }
  return renames;
}

/// Which of a tied tensor's names comes first depends on the order of the modules.
Renames rename_tied(const StateDict& state, const Parameters& parameters) {
  Renames renames;
  if (!Roster::is_in(state)) return renames;
  std::set<std::string> listed;
  for (const Roster::Optimizer& optimizer : Roster::read(state).optimizers) {
    for (const Roster::Group& group : optimizer.groups)
      listed.insert(group.members.begin(), group.members.end());
  }
  for (const NamedTensor& entry : parameters.parameters()) {
    for (const std::string& alias : entry.aliases) {
      if (listed.contains(alias) && !listed.contains(entry.name)) renames[alias] = entry.name;
    }
  }
  return renames;
}

/// But for tensors that no model had.
bool has_only_our_names(StateDict weights, const Parameters& parameters) {
  for (const auto* list : {&parameters.parameters(), &parameters.buffers()}) {
    for (const NamedTensor& entry : *list) {
      weights.tensors.erase(entry.name);
      for (const auto& alias : entry.aliases) weights.tensors.erase(alias);
    }
  }
  return std::ranges::all_of(weights.tensors,
                             [](const auto& entry) { return is_extra(entry.first); });
}

c10::IntArrayRef row_shape(const at::Tensor& tensor) {
  return tensor.sizes().slice(tensor.dim() > 0 ? 1 : 0);
}

/// Only the tensors that an optimizer held have stored moments. So a stranger with moments is live,
/// and took the place of a parameter without any. That is certain if only one could be meant.
Renames find_successors(const StateDict& state, const Parameters& parameters) {
  const auto has_moments = [&](const std::string& name) {
    return state.tensors.contains("moments/" + name + "/step");
  };
  StateDict strangers = with_prefix(state, "model/");
  std::vector<const NamedTensor*> vacant;
  for (const NamedTensor& entry : parameters.parameters()) {
    strangers.tensors.erase(entry.name);
    if (entry.optimizer >= 0 && !has_moments(entry.name)) vacant.push_back(&entry);
  }
  std::erase_if(strangers.tensors, [](const auto& entry) { return !is_extra(entry.first); });

  Renames renames;
  std::set<std::string> filled;
  std::vector<std::string> listed;
  bool certain = true;
  for (const auto& [name, tensor] : strangers.tensors) {
    listed.push_back(c10::str(name, ' ', tensor.sizes(), has_moments(name) ? " with moments" : ""));
    renames[name] = "";
    if (!has_moments(name)) continue;
    auto places = vacant;
    std::erase_if(places, [&, shape = row_shape(tensor)](const NamedTensor* entry) {
      return vacant.size() > 1 && row_shape(entry->tensor) != shape;
    });
    certain = certain && places.size() == 1 && filled.insert(places[0]->name).second;
    if (certain) renames[name] = places[0]->name;
  }
  // A parameter that stays vacant may have been replaced by a tensor that has no moments yet.
  for (const NamedTensor* entry : vacant) {
    certain = certain &&
              (filled.contains(entry->name) ||
               std::ranges::none_of(strangers.tensors, [&](const auto& stranger) {
                 return !has_moments(stranger.first) &&
                        (filled.empty() || row_shape(stranger.second) == row_shape(entry->tensor));
               }));
  }
  if (certain) return renames;
  throw CheckpointError(
      "it was saved by an earlier Lockstep after tensors were replaced, and does not say which "
      "took whose place. The later a tensor came, the higher its number: " +
      list_names(listed, 20) +
      ". Take the live ones from read_saved_weights(), and attach to those; their moments start "
      "afresh");
}

void resolve_replacements(StateDict& state, const Parameters& all, bool to_resume) {
  const auto groups = state.values.find("optimizers/groups");
  const auto managed = state.tensors.find("amp/managed");
  if (groups == state.values.end() || groups->second != Roster::of(all).describe() ||
      managed == state.tensors.end() || managed->second.scalar_type() != c10::kLong ||
      !with_prefix(state, "changed/").values.empty()) {
    return;
  }
  // It has our names and optimizers, and yet it has trained more tensors than we have.
  const at::Tensor indices = managed->second;
  const std::int64_t count = std::ssize(all.present());
  const at::Tensor beyond = (indices >= count).logical_and(indices < count + indices.numel());
  if (!beyond.any().item<bool>() || !has_only_our_names(with_prefix(state, "model/"), all)) return;
  managed->second = indices.masked_select(beyond.logical_not());

  const Renames successors = find_successors(state, all);
  rename(state, successors);
  for (const auto& [stored, name] : successors) {
    if (!name.empty()) state.values["changed/" + name] = "replaced";
  }
  const StateDict stored_weights = with_prefix(state, "model/");
  for (const NamedTensor& entry : all.parameters()) {
    const at::Tensor stored = entry.stored_in(stored_weights);
    if (!to_resume || !stored.defined() ||
        entry.takes(stored, state.values.contains("changed/" + entry.name)))
      continue;
    throw CheckpointError(
        c10::str("it was saved by an earlier Lockstep after a layer was replaced, and does not say "
                 "which; its '",
                 entry.name, "' is ", stored.sizes(), " and the model's ", entry.tensor.sizes(),
                 ". Build the model with the layers that it had when it was saved"));
  }
}

void add_roster(StateDict& state, const Parameters& all) {
  Roster roster = Roster::of(all);
  const auto groups = state.values.extract("optimizers/groups");
  if (!groups || groups.mapped() != roster.describe()) {
    throw CheckpointError(c10::str("it was saved with ", groups ? groups.mapped() : "no optimizer",
                                   ", and this run has ", roster.describe(),
                                   "; build the same optimizers, or load only the weights"));
  }
  const auto* option = stored_vector(state, "optimizers/options", c10::kDouble,
                                     std::ssize(read_options(all.optimizers())))
                           .const_data_ptr<double>();
  for (Roster::Optimizer& optimizer : roster.optimizers) {
    for (Roster::Group& group : optimizer.groups) {
      for (double& value : group.options) value = *option++;
    }
  }
  const at::Tensor& managed = stored_vector(state, "amp/managed", c10::kLong);
  const Indices present = all.present();
  for (const std::int64_t k : std::span(managed.const_data_ptr<std::int64_t>(), managed.numel())) {
    if (k < 0 || k >= std::ssize(present))
      throw CheckpointError("its 'amp/managed' is out of range");
    roster.managed.push_back(all[present[k]].name);
  }
  roster.write(state);
}

}  // namespace

StateDict migrated(StateDict state, const Parameters& all, bool to_resume) {
  rename(state, name_bare_tensors(state, all));
  rename(state, renumber_extras(state, all));
  rename(state, rename_tied(state, all));
  resolve_replacements(state, all, to_resume);
  if (to_resume && !Roster::is_in(state)) add_roster(state, all);
  return state;
}

StateDict moments_in_archive(const at::Tensor& bytes, const FusedRule& rule, const Parameters& all,
                             std::size_t optimizer) {
  const auto twin = rule.twin(all.optimizers()[optimizer]);
  load_archive(*twin, bytes, c10::kCPU);
  StateDict state;
  for (const NamedTensor& parameter : all.parameters()) {
    const auto found = twin->state().find(parameter.tensor.unsafeGetTensorImpl());
    if (found == twin->state().end() || !found->second) continue;
    const amp::detail::Moments moments = amp::detail::read_moments(*found->second);
    state.tensors[parameter.name + "/step"] = at::scalar_tensor(moments.step, c10::kLong);
    for (int m = 0; m < kernels::kMostMoments; ++m) {
      if (moments.tensors[m].defined())
        state.tensors[parameter.name + '/' + rule.names[m]] = moments.tensors[m];
    }
  }
  return state;
}

}  // namespace lockstep::detail
