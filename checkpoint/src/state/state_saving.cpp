#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <lockstep/amp/detail/compact.h>
#include <lockstep/checkpoint/detail/training_state.h>
#include <lockstep/core/detail/any_layout.h>

namespace lockstep::detail {
namespace {

using Memory = std::span<const at::Tensor>;
using History = NamedTensor::History;

at::Tensor from_remainders(Memory memory, int /*variant*/, std::int64_t first, std::int64_t count) {
  Master master;
  master.half = memory[0];
  master.rest = memory[1];
  return master.read(first, count, true);
}

/// As take_raw_writes() would leave them. Copying a shard's half values for that is quicker.
at::Tensor from_shard(Memory memory, int /*variant*/, std::int64_t first, std::int64_t count) {
  const at::Tensor half = memory[0].narrow(0, first, count),
                   rest = memory[1].narrow(0, first, count);
  at::Tensor values = at::empty_like(rest);
  const kernels::Flow flow{.from = half.const_data_ptr(),
                           .onto = rest.const_data_ptr(),
                           .to = values.data_ptr(),
                           .size = count,
                           .from_type = kernels::type_of(half.scalar_type())};
  kernels::blend({&flow, 1}, {.mix = kernels::Mix::reconcile}, rest.device());
  return values;
}

at::Tensor from_packed(Memory memory, int /*variant*/, std::int64_t first, std::int64_t count) {
  return PackedRest{memory[1], memory[2], memory[3]}.unpack(memory[0].narrow(0, first, count),
                                                            first);
}

at::Tensor from_moments(Memory memory, int moment, std::int64_t first, std::int64_t count) {
  if (memory[moment].scalar_type() != c10::kByte) return memory[moment].narrow(0, first, count);
  return amp::detail::decode_moment({memory[0], memory[1], memory[2]}, moment, first, count);
}

/// For the whole of a dense parameter, with the memory that comes next.
Snapshot::Item item_like(const at::Tensor& parameter, std::string name, const Snapshot& snapshot) {
  return {.name = std::move(name),
          .dtype = c10::promoteTypes(parameter.scalar_type(), c10::kFloat),
          .sizes = at::DimVector(parameter.sizes()),
          .strides = at::DimVector(parameter.strides()),
          .count = parameter.numel(),
          .memory = snapshot.memory.size()};
}

void add_master(Snapshot& snapshot, std::string name, const at::Tensor& parameter,
                const Master& master) {
  Snapshot::Item& item =
      snapshot.items.emplace_back(item_like(parameter, std::move(name), snapshot));
  auto& memory = snapshot.memory;
  if (master.rest.defined()) {
    item.split = master.sharded && item.count > 0;
    item.first = master.begin;
    item.count = master.rest.numel();
    if (master.is_remainder() || master.sharded) {
      item.decode = master.is_remainder() ? from_remainders : from_shard;
      memory.push_back(master.half.narrow(0, item.first, item.count));
    }
    memory.push_back(master.rest);
  } else if (const auto& packed = master.packed) {
    item.decode = from_packed;
    memory.insert(memory.end(), {master.half, packed->steps, packed->places, packed->outliers});
  } else {
    memory.push_back(master.half);
  }
}

}  // namespace

void TrainingState::save(Snapshot& snapshot, const std::string& prefix, const Progress& progress,
                         const Earlier* earlier) {
  work_.refresh();
  follow_groups(false);
  const bool writes_all = work_.config.rank == 0 || earlier != nullptr;
  if (!writes_all && !work_.layout.sharded()) return;
  save_weights(snapshot, prefix + "model/", earlier);
  save_moments(snapshot, prefix + "moments/");
  if (writes_all) snapshot.add(prefix, describe(progress, earlier));
}

void TrainingState::save_weights(Snapshot& snapshot, const std::string& prefix,
                                 const Earlier* earlier) const {
  const bool writes_all = work_.config.rank == 0 || earlier != nullptr;
  const auto add_aliases = [&](const NamedTensor& entry) {
    for (const std::string& alias : entry.aliases) {
      snapshot.items.push_back(Snapshot::Item(snapshot.items.back()));
      snapshot.items.back().name = prefix + alias;
    }
  };
  const auto scanned =
      parameters_.is_current() ? std::nullopt : std::optional(parameters_.rescanned());
  const Parameters& all = scanned ? *scanned : parameters_;
  std::vector<const Master*> in_fp32;
  for (const std::size_t i : all.present()) {
    const at::Tensor& tensor = all[i].tensor;
    const Master* master = Master::of(tensor);
    if (!writes_all && (master == nullptr || !master->sharded)) continue;
    if (master != nullptr && master->half.numel() == tensor.numel()) {
      add_master(snapshot, prefix + all[i].name, tensor, *master);
      if (master->has_fp32_rest() && !master->sharded) in_fp32.push_back(master);
    } else {
      auto& item =
          snapshot.add(prefix + all[i].name, tensor.is_complex() ? to_stored(tensor) : tensor);
      if (is_half(item.dtype)) item.dtype = c10::kFloat;
    }
    snapshot.items.back().guarded = is_guarded(all[i]);
    snapshot.items.back().frozen = !all[i].is_trained();
    add_aliases(all[i]);
  }
  take_raw_writes(in_fp32);
  if (!writes_all) return;
  std::map<std::string, const NamedTensor*> buffers;
  for (const auto* list :
       {&all.buffers(), earlier != nullptr ? &earlier->buffers : &all.buffers()}) {
    for (const NamedTensor& buffer : *list) buffers[buffer.name] = &buffer;
  }
  for (const auto& [name, buffer] : buffers) {
    snapshot.add(prefix + name, to_stored(buffer->tensor));
    add_aliases(*buffer);
  }
}

void TrainingState::save_moments(Snapshot& snapshot, const std::string& prefix) {
  std::map<std::int64_t, Snapshot::Item> counts;
  for (const auto& held : engine_.moments.held()) {
    const NamedTensor& parameter = parameters_[held.index];
    const std::string stem = prefix + parameter.name + '/';
    Snapshot::Item item = item_like(parameter.tensor, "", snapshot);
    item.split = work_.layout.sharded() && item.count > 0;
    item.first = work_.layout.own(held.index).begin;
    item.count = work_.layout.own(held.index).size;
    item.decode = from_moments;
    snapshot.memory.insert(snapshot.memory.end(), held.moments.begin(), held.moments.end());
    for (item.variant = 0; item.variant < kernels::kMostMoments; ++item.variant) {
      if (held.moments[item.variant].defined())
        snapshot.items.emplace_back(item).name = stem + held.rule.names[item.variant];
    }
    // Most parameters have the same count, and a tensor for each would be slow.
    if (counts.contains(held.step)) {
      snapshot.items.emplace_back(counts[held.step]).name = stem + "step";
    } else {
      counts[held.step] = snapshot.add(stem + "step", at::scalar_tensor(held.step, c10::kLong));
    }
  }
}

StateDict TrainingState::describe(const Progress& progress, const Earlier* earlier) const {
  StateDict state = kept_;
  const Optimizers& optimizers = parameters_.optimizers();
  Roster roster = Roster::of(parameters_);
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    auto& groups = roster.optimizers[o].groups;
    for (std::size_t g = 0; g < groups.size(); ++g) {
      groups[g].first_options = first_options_[o][g];
      if (earlier != nullptr && o < earlier->options.size() && g < earlier->options[o].size())
        groups[g].options = earlier->options[o][g];
    }
    if (engine_.moments.is_fused(o) || state.tensors.contains(archive_name(o))) continue;
    const at::Tensor bytes = state.tensors[archive_name(o)] = save_archive(optimizers[o]);
    // This also refuses what could not be read back.
    if (is_empty_archive(bytes) && !optimizers[o].get().state().empty()) {
      throw CheckpointError(type_name(optimizers[o]) +
                            " has state but saves none; override its save() and load()");
    }
  }
  for (const Waiting& one : waiting_) roster.optimizers[one.optimizer].groups.push_back(one.group);
  for (const std::size_t i : parameters_.present()) {
    const NamedTensor& entry = parameters_[i];
    if (work_.layout.manages(i)) roster.managed.push_back(entry.name);
    if (entry.history != History::original)
      state.values["changed/" + entry.name] =
          entry.history == History::replaced ? "replaced" : "resized";
  }
  roster.write(state);

  if (work_.config.scale().dynamic) state.tensors["amp/scaler"] = engine_.scaler.state;
  state.tensors["steps"] = at::tensor(progress.steps, c10::kLong);
  state.tensors["amp/counts"] =
      at::tensor(std::vector{progress.updates, progress.skips}, c10::kLong);
  state.tensors["amp/sample_reference"] =
      at::tensor(earlier != nullptr ? earlier->reference : progress.reference, c10::kDouble);
  if (work_.layout.options().fp32) state.values["amp/fp32_gradients"] = "";
  return state;
}

}  // namespace lockstep::detail
