// The weights and buffers by name. Each call scans the models, which may have gained a buffer.

#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/error.h>

#include <set>

#include "compact.h"

namespace lockstep::amp::detail {

using lockstep::detail::assign;

at::Tensor Weights::whole(Peers& peers, std::size_t index) const {
  at::Tensor value = parameters_[index].tensor.detach();
  if (!master(index).defined()) return value.clone();
  gather(
      peers, {index}, [&](std::size_t i) { return precise(i); },
      [&](std::size_t, const at::Tensor& gathered) { value = gathered; });
  return value;
}

void Weights::write(std::size_t index, const at::Tensor& value) {
  const at::Tensor& master = entries_[index].master;
  // Through fp32, so that the weight is exactly its rounded master.
  at::Tensor weight = master.defined() ? value.to(c10::kFloat) : value;
  if (master.defined()) {
    master.copy_(is_remainder(master) ? take_remainder(index, value, weight)
                                      : part_of(index, value, c10::kFloat));
  }
  parameters_[index].tensor.detach().copy_(weight);
}

void Weights::read(Peers& peers, const std::string& prefix, const Sink& sink) const {
  const auto store = [&](const NamedTensor& entry, const at::Tensor& value) {
    const at::Tensor stored = lockstep::detail::to_stored(value);
    sink(prefix + entry.name, stored);
    for (const auto& alias : entry.aliases) sink(prefix + alias, stored);
  };
  const auto scanned =
      parameters_.is_current() ? std::nullopt : std::optional(parameters_.rescanned());
  const Parameters& all = scanned ? *scanned : parameters_;
  Indices mastered;
  for (const std::size_t i : all.present()) {
    if (i < entries_.size() && master(i).defined() && entries_[i].revision == all[i].revision) {
      mastered.push_back(i);
    } else {
      store(all[i], all[i].tensor);
    }
  }
  gather(
      peers, mastered, [&](std::size_t i) { return precise(i); },
      [&](std::size_t i, const at::Tensor& value) { store(all[i], value); });
  for (const auto& buffer : all.buffers()) store(buffer, buffer.tensor);
}

void Weights::check(const StateDict& weights,
                    const std::function<bool(const NamedTensor&)>& any_shape) const {
  std::set<std::string> known;
  const auto check_one = [&](const NamedTensor& entry, bool lenient) {
    const at::Tensor stored = entry.stored_in(weights);
    if (!stored.defined()) {
      throw CheckpointError("it has no '" + entry.name + "', so it is of another model");
    }
    if (!entry.takes(stored, lenient)) {
      throw CheckpointError(c10::str("its '", entry.name, "' is ", stored.scalar_type(), ' ',
                                     stored.sizes(), " and the model's ",
                                     entry.tensor.scalar_type(), ' ', entry.tensor.sizes(),
                                     ", so it is of another model"));
    }
    known.insert(entry.name);
    known.insert(entry.aliases.begin(), entry.aliases.end());
  };
  const Parameters all = parameters_.rescanned();
  for (const std::size_t i : all.present()) {
    if (all.is_orphan(i) && !all[i].stored_in(weights).defined()) continue;
    check_one(all[i], any_shape && any_shape(all[i]));
  }
  // A model may size them as it runs, and torch::load follows that.
  for (const NamedTensor& buffer : all.buffers()) check_one(buffer, true);
  for (const auto& [name, tensor] : weights.tensors) {
    if (!known.contains(name)) {
      throw CheckpointError("it has '" + name + "', which this model lacks");
    }
  }
}

void Weights::load(const StateDict& weights) {
  const Parameters all = parameters_.rescanned();
  for (const std::size_t i : all.present()) {
    const at::Tensor stored = all[i].stored_in(weights);
    if (stored.defined()) i < entries_.size() ? write(i, stored) : assign(all[i].tensor, stored);
  }
  for (const auto& buffer : all.buffers()) {
    if (const at::Tensor stored = buffer.stored_in(weights); stored.defined()) {
      assign(buffer.tensor, stored);
    }
  }
}

}  // namespace lockstep::amp::detail
