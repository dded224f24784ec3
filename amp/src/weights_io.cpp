// The weights and buffers by name. Each call scans the models, which may have gained a buffer.

#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/error.h>

#include <set>

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::is_half;
using lockstep::detail::snapshot;

/// A tied tensor may be stored under any of its names.
const at::Tensor* find_stored(const StateDict& weights, const NamedTensor& entry) {
  auto found = weights.tensors.find(entry.name);
  for (auto alias = entry.aliases.begin();
       found == weights.tensors.end() && alias != entry.aliases.end(); ++alias) {
    found = weights.tensors.find(*alias);
  }
  return found == weights.tensors.end() ? nullptr : &found->second;
}

}  // namespace

StateDict Weights::read(Peers& peers, bool keep) const {
  StateDict state;
  const auto store = [&](const NamedTensor& entry, const at::Tensor& value) {
    if (!keep) return;
    const at::Tensor copy =
        snapshot(value, is_half(value.scalar_type()) ? c10::kFloat : value.scalar_type());
    state.tensors[entry.name] = copy;
    for (const auto& alias : entry.aliases) state.tensors[alias] = copy;
  };
  gather(
      peers, with_masters(), [&](std::size_t i) { return precise(i); },
      [&](std::size_t i, const at::Tensor& whole) { store(parameters_[i], whole); });
  const Parameters all = parameters_.rescanned();
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i >= entries_.size() || !entries_[i].master.defined()) store(all[i], all[i].tensor);
  }
  for (const auto& buffer : all.buffers()) store(buffer, buffer.tensor);
  return state;
}

void Weights::check(const StateDict& weights) const {
  std::set<std::string> known;
  const Parameters all = parameters_.rescanned();
  for (const auto* list : {&all.parameters(), &all.buffers()}) {
    for (const NamedTensor& entry : *list) {
      const at::Tensor* stored = find_stored(weights, entry);
      if (stored == nullptr) {
        throw CheckpointError("it has no '" + entry.name + "', so it is of another model");
      }
      if (stored->sizes() != entry.tensor.sizes() ||
          stored->is_floating_point() != entry.tensor.is_floating_point()) {
        throw CheckpointError(c10::str("its '", entry.name, "' is ", stored->scalar_type(), ' ',
                                       stored->sizes(), " and the model's ",
                                       entry.tensor.scalar_type(), ' ', entry.tensor.sizes(),
                                       ", so it is of another model"));
      }
      known.insert(entry.name);
      known.insert(entry.aliases.begin(), entry.aliases.end());
    }
  }
  for (const auto& [name, tensor] : weights.tensors) {
    if (!known.contains(name)) {
      throw CheckpointError("it has '" + name + "', which this model lacks");
    }
  }
}

void Weights::load(const StateDict& weights) {
  const Parameters all = parameters_.rescanned();
  for (std::size_t i = 0; i < all.size(); ++i) {
    const at::Tensor& stored = *find_stored(weights, all[i]);
    const bool has_master = i < entries_.size() && entries_[i].master.defined();
    // Through fp32, so that the weight is exactly its rounded master.
    all[i].tensor.detach().copy_(has_master ? stored.to(c10::kFloat) : stored);
    if (has_master) entries_[i].master.copy_(part_of(i, stored, c10::kFloat));
  }
  for (const auto& buffer : all.buffers()) {
    buffer.tensor.detach().copy_(*find_stored(weights, buffer));
  }
}

}  // namespace lockstep::amp::detail
