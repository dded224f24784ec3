// The weights and buffers by name. Each call scans the models, which may have gained a buffer.

#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/detail/cpu_copy.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/core/detail/text.h>

#include <cmath>

#include "state/unnamed.h"

namespace lockstep::detail {

void TrainingState::for_each_weight(
    Peers& peers, const std::function<void(const NamedTensor&, const at::Tensor&)>& visit) {
  work_.refresh();
  follow_groups(false);
  const Parameters all = parameters_.rescanned();
  Indices known;
  for (const std::size_t i : all.present()) {
    if (all.is_orphan(i)) continue;
    const bool is_known = i < parameters_.size() && parameters_[i].revision == all[i].revision;
    is_known ? known.push_back(i) : visit(all[i], all[i].tensor);
  }
  engine_.weights.read(&peers, known,
                       [&](std::size_t i, const at::Tensor& value) { visit(all[i], value); });
  for (const NamedTensor& buffer : all.buffers()) visit(buffer, buffer.tensor);
  for (const auto& [name, value] : with_prefix(kept_, "model/").tensors)
    visit({name, value}, value);
}

StateDict TrainingState::weights(Peers& peers) {
  StateDict weights;
  for_each_weight(peers, [&](const NamedTensor& entry, const at::Tensor& value) {
    weights.tensors[entry.name] = snapshot(to_stored(value));
    for (const auto& alias : entry.aliases) weights.tensors[alias] = snapshot(to_stored(value));
  });
  return weights;
}

StateDict TrainingState::exported(Peers& peers, const ExportOptions& options) {
  require(!options.dtype || is_half(*options.dtype) || options.dtype == c10::kFloat ||
              options.dtype == c10::kDouble,
          "an export's dtype is kHalf, kBFloat16, kFloat or kDouble");
  std::set<std::string> left_out;
  if (!options.frozen) {
    work_.refresh();
    const Parameters all = parameters_.rescanned();
    for (const std::size_t i : all.present()) {
      if (!all[i].is_trained()) left_out.insert(all[i].name);
    }
    require(left_out.size() < all.present().size(),
            "all parameters are frozen now, so this export would hold none; export before you "
            "freeze them, or leave the option frozen on");
  }
  // Nothing throws until all is read, since that may be collective.
  std::vector<std::pair<NamedTensor, at::Tensor>> chosen;
  for_each_weight(peers, [&](const NamedTensor& entry, const at::Tensor& value) {
    if (!left_out.contains(entry.name)) chosen.emplace_back(entry, snapshot(to_stored(value)));
  });
  const auto name_of = [&](const std::string& name) {
    return options.rename ? options.rename(name) : name;
  };
  StateDict file;
  for (auto& [entry, value] : chosen) {
    std::vector<std::string> names{name_of(entry.name)};
    for (const auto& alias : entry.aliases) names.push_back(name_of(alias));
    std::erase(names, "");
    if (names.empty()) continue;
    const std::string& name = names[0];
    if (options.dtype && entry.tensor.is_floating_point() &&
        entry.tensor.layout() == c10::kStrided) {
      const at::Tensor finite = value.isfinite();
      value = value.to(*options.dtype);
      if (!value.isfinite().equal(finite)) {
        throw CheckpointError(c10::str("'", entry.name, "' has a value that ", *options.dtype,
                                       " cannot hold; export in a type with a wider range"));
      }
    }
    require(file.tensors.emplace(name, value).second, "rename gives '", name, "' for two tensors");
    // As the safetensors package notes a tied weight's other names.
    for (const auto& alias : std::span(names).subspan(1)) file.values[alias] = name;
  }
  // Hugging Face's loaders ask which framework wrote it.
  file.values["format"] = "pt";
  return file;
}

void TrainingState::accept_weights(const StateDict* loaded) {
  std::vector<kernels::Segment> table;
  std::vector<const NamedTensor*> entries;
  for (const NamedTensor& entry : parameters_.parameters()) {
    const at::Tensor& tensor = entry.tensor;
    if (!is_numeric(tensor) || !tensor.is_non_overlapping_and_dense()) continue;
    if (loaded != nullptr && !entry.stored_in(*loaded).defined()) continue;
    table.push_back({.grad = tensor.data_ptr(),
                     .size = real_count(tensor),
                     .grad_type = kernels::type_of(real_type(tensor))});
    entries.push_back(&entry);
  }
  const at::Tensor norms = CpuCopy(kernels::Passes(parameters_.device()).norms(table)).get();
  auto& accepted = loaded != nullptr && accepted_ ? *accepted_ : accepted_.emplace();
  for (std::size_t k = 0; k < entries.size(); ++k) {
    accepted.erase(entries[k]->name);
    if (!std::isfinite(norms.const_data_ptr<double>()[k]) &&
        is_ruined(to_stored(entries[k]->tensor.detach()).cpu()))
      accepted.insert(entries[k]->name);
  }
}

void check_weights(const Parameters& all, const StateDict& weights,
                   const std::function<bool(const NamedTensor&)>& any_shape) {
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

void reinstate_as_stored(Parameters& parameters, const StateDict& state) {
  Indices displaced;
  for (const std::size_t i : parameters.present()) {
    if (parameters[i].displaced.defined() &&
        !state.values.contains("changed/" + parameters[i].name))
      displaced.push_back(i);
  }
  if (stored_extras(state).size() != own_extras(parameters).size() + displaced.size()) return;
  for (const std::size_t i : displaced) parameters.reinstate(i);
  if (!displaced.empty()) parameters.scan(Look::models);
}

void TrainingState::load_weights(const StateDict& weights, Source& source) {
  work_.refresh();
  const Parameters all = parameters_.rescanned();
  for (const std::size_t i : all.present()) {
    const at::Tensor& tensor = all[i].tensor;
    const at::Tensor stored = all[i].stored_in(weights);
    if (!stored.defined()) continue;
    const Master* master = Master::of(tensor);
    if (i >= parameters_.size() || !parameters_[i].tensor.is_same(tensor)) {
      assign(tensor, source.whole(stored));
    } else if (!stored.is_meta() || !stored.is_contiguous() || !tensor.is_contiguous() ||
               tensor.is_inference() || (master != nullptr && !master->rest.defined())) {
      parameters_.write(i, source.whole(stored));
    } else {
      for (std::int64_t first = 0; first < stored.numel(); first += kWindow)
        parameters_.write(
            i, first, source.read(stored, first, std::min(kWindow, stored.numel() - first), true));
    }
  }
  for (const auto& buffer : all.buffers()) {
    if (const at::Tensor stored = buffer.stored_in(weights); stored.defined())
      assign(buffer.tensor, source.whole(stored));
  }
}

}  // namespace lockstep::detail
