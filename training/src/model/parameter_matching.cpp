// Which of the tensors that the host has now is which parameter. See Note [Replacement].

#include <ATen/ops/empty.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/parameters.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

using History = NamedTensor::History;
using Origin = NamedTensor::Origin;

const void* key_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl();
}

/// Whether pruning or growing the one could give the other.
bool could_be_rebuilt(const at::Tensor& old, const at::Tensor& fresh) {
  if (old.dim() != fresh.dim()) return false;
  int differences = 0;
  for (std::int64_t d = 0; d < old.dim(); ++d) differences += old.size(d) != fresh.size(d) ? 1 : 0;
  return differences <= 1;
}

/// A known tensor keeps the name that it is stored under, unless its model has taken that away.
void take_names(NamedTensor& known, const NamedTensor& listed) {
  std::vector<std::string> names{listed.name};
  names.insert(names.end(), listed.aliases.begin(), listed.aliases.end());
  if (std::erase(names, known.name) == 0 && known.origin == Origin::model) {
    known.name = listed.name;
    names.erase(names.begin());
  }
  known.aliases = std::move(names);
}

std::uint64_t hash_of(const ModelScan& scan) {
  Hash hash;
  for (const auto* list : {&scan.parameters, &scan.buffers}) {
    hash.add(list->size());
    for (const NamedTensor& entry : *list) {
      hash.add(entry.name).add(reinterpret_cast<std::uintptr_t>(key_of(entry.tensor)));
      for (const std::string& alias : entry.aliases) hash.add(alias);
    }
  }
  return hash.value();
}

}  // namespace

bool Parameters::is_current() const {
  return outline() == outline_ && hash_of(ModelScan(models_)) == scan_hash_;
}

void Parameters::rescan() {
  Keys optimized;
  for (const torch::optim::Optimizer& optimizer : optimizers_) {
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& tensor : group.params()) optimized.insert(key_of(tensor));
    }
  }
  for (std::size_t i = 0; i < size(); ++i) {
    const at::Tensor& displaced = parameters_[i].displaced;
    if (displaced.defined() && optimized.contains(key_of(displaced))) reinstate(i);
  }
  ModelScan scan(models_);
  scan_hash_ = hash_of(scan);
  buffers_ = std::move(scan.buffers);
  attributes_ = std::move(scan.attributes);
  const std::vector<bool> seen = match_names(std::move(scan.parameters), optimized);
  match_positions(optimized);
  release_unlisted(seen, optimized);
  assign_groups();
  for (std::size_t i = 0; i < size(); ++i) {
    if (parameters_[i].tensor.sizes() != c10::IntArrayRef(parameters_[i].shape)) {
      revise(i, History::replaced);
    }
  }
  outline_ = outline();
}

std::size_t Parameters::append(NamedTensor entry) {
  entry.shape = at::DimVector(entry.tensor.sizes());
  index_[key_of(entry.tensor)] = size();
  parameters_.push_back(std::move(entry));
  return size() - 1;
}

void Parameters::replace(std::size_t index, const at::Tensor& tensor) {
  NamedTensor& entry = parameters_[index];
  if (!entry.tensor.is_same(entry.displaced)) index_.erase(key_of(entry.tensor));
  index_[key_of(tensor)] = index;
  entry.tensor = tensor;
  revise(index, History::replaced);
}

void Parameters::revise(std::size_t index, History history) {
  NamedTensor& entry = parameters_[index];
  entry.history = history;
  entry.shape = at::DimVector(entry.tensor.sizes());
  ++entry.revision;
  changes_.replaced.insert(index);
  ++revision_;
}

void Parameters::reinstate(std::size_t index) {
  NamedTensor& entry = parameters_[index];
  index_.erase(key_of(std::exchange(entry.displaced, {})));
  entry.name = extra_name(index);
  entry.aliases.clear();
  entry.origin = Origin::extra;
  ++revision_;
  outline_.clear();
}

/// Returns which parameters the models still list.
std::vector<bool> Parameters::match_names(std::vector<NamedTensor> listed, const Keys& optimized) {
  Keys keys;
  for (const NamedTensor& entry : listed) keys.insert(key_of(entry.tensor));
  std::unordered_map<std::string, std::size_t> by_name;
  for (std::size_t i = 0; i < size(); ++i) {
    NamedTensor& entry = parameters_[i];
    if (entry.origin == Origin::model) by_name[entry.name] = i;
    if (entry.displaced.defined() && !keys.contains(key_of(entry.displaced))) {
      index_.erase(key_of(std::exchange(entry.displaced, {})));
    }
  }
  const auto is_free = [&](const NamedTensor& entry) {
    return !keys.contains(key_of(entry.tensor)) && !optimized.contains(key_of(entry.tensor));
  };

  std::vector<bool> seen(size() + listed.size());
  for (NamedTensor& entry : listed) {
    const auto namesake = by_name.find(entry.name);
    const void* key = key_of(entry.tensor);
    if (!index_.contains(key) && namesake != by_name.end()) {
      if (is_free(parameters_[namesake->second])) {
        replace(namesake->second, entry.tensor);
      } else {
        entry.history = History::replaced;
        ++revision_;
      }
    }
    if (const auto known = index_.find(key); known != index_.end()) {
      take_names(parameters_[known->second], entry);
    } else {
      append(std::move(entry));
    }
    seen[index_.at(key)] = true;
  }
  seen.resize(size());
  return seen;
}

/// If a module still lists the old tensor, this is a guess, which a backward that reaches that
/// tensor takes back. See Note [Replacement].
void Parameters::match_positions(const Keys& optimized) {
  for (std::size_t o = 0; o < positions_.size(); ++o) {
    const auto& groups = optimizers_[o].get().param_groups();
    for (std::size_t g = 0; g < std::min(groups.size(), positions_[o].size()); ++g) {
      const auto& before = positions_[o][g];
      const auto& now = groups[g].params();
      const auto has_left = [&](std::size_t p) {
        return !optimized.contains(key_of(parameters_[before[p]].tensor));
      };
      const auto is_new = [&](std::size_t p) {
        return now[p].defined() && !index_.contains(key_of(now[p]));
      };
      const auto succeed = [&](std::size_t from, std::size_t to) {
        NamedTensor& entry = parameters_[before[from]];
        const bool listed = entry.origin == Origin::model && !entry.displaced.defined();
        if ((listed || from != to) && !could_be_rebuilt(entry.tensor, now[to])) return;
        // The host has frozen that one, or trains another set of tensors beside its model.
        if (listed && (!entry.tensor.requires_grad() || before.size() != now.size())) return;
        if (listed) entry.displaced = entry.tensor;
        replace(before[from], now[to]);
      };
      std::vector<std::size_t> left, arrived;
      for (std::size_t p = 0; p < std::max(before.size(), now.size()); ++p) {
        if (p < before.size() && has_left(p)) left.push_back(p);
        if (p < now.size() && is_new(p)) arrived.push_back(p);
      }
      // Erasing a tensor and appending its successor moves the others.
      for (std::size_t k = 0; k < left.size(); ++k) {
        const std::size_t to = left.size() == arrived.size() ? arrived[k] : left[k];
        if (to < now.size() && has_left(left[k]) && is_new(to)) succeed(left[k], to);
      }
    }
  }
}

void Parameters::release_unlisted(const std::vector<bool>& seen, const Keys& optimized) {
  for (std::size_t i = 0; i < seen.size(); ++i) {
    NamedTensor& entry = parameters_[i];
    if (seen[i] || entry.origin != Origin::model) continue;
    const auto has_its_name = [&](const NamedTensor& other) {
      return &other != &entry &&
             (other.name == entry.name || std::ranges::count(other.aliases, entry.name) > 0);
    };
    if (!optimized.contains(key_of(entry.tensor))) {
      replace(i, at::empty({0}, at::dtype(c10::kFloat).device(device_)));
      entry.origin = Origin::gone;
    } else if (std::ranges::any_of(parameters_, has_its_name)) {
      ++revision_;
    } else {
      continue;
    }
    entry.name = extra_name(i);
    entry.aliases.clear();
  }
}

void Parameters::assign_groups() {
  for (auto& parameter : parameters_) {
    parameter.optimizer = -1;
    parameter.groups.clear();
  }
  Hash hash;
  positions_.assign(optimizers_.size(), {});
  for (std::size_t o = 0; o < optimizers_.size(); ++o) {
    const auto& groups = optimizers_[o].get().param_groups();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      auto& positions = positions_[o].emplace_back();
      for (const auto& tensor : groups[g].params()) {
        require(tensor.defined(), "optimizer ", o,
                " has an undefined tensor; take it out of its group");
        if (!index_.contains(key_of(tensor))) {
          append({.name = extra_name(size()), .tensor = tensor, .origin = Origin::extra});
        }
        const std::size_t index = positions.emplace_back(index_.at(key_of(tensor)));
        NamedTensor& parameter = parameters_[index];
        require(parameter.optimizer < 0 || parameter.optimizer == static_cast<int>(o),
                "parameter '", parameter.name, "' is in two optimizers; give it to one");
        parameter.optimizer = static_cast<int>(o);
        parameter.groups.push_back(g);
        hash.add(index).add(o).add(g);
      }
    }
  }
  grouping_hash_ = hash.value();
}

}  // namespace lockstep::detail
