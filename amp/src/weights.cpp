#include "weights.h"

#include <ATen/ops/where.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>

#include <algorithm>

namespace lockstep::amp::detail {

using lockstep::detail::flat;
using lockstep::detail::is_half;
using lockstep::detail::padded;
using lockstep::detail::shaped;

Weights::Weights(const Config& config, const ParameterSet& parameters, Shards shards)
    : config_(config), parameters_(parameters), shards_(std::move(shards)) {}

Weights::~Weights() {
  try {
    // One rank's part of the masters would make the replicas differ.
    for (Entry& entry : entries_) {
      if (sharded()) entry.master.reset();
    }
    restore();
  } catch (const std::exception& error) {
    config_.options.log(c10::str("the weights could not be widened to fp32: ", error.what()));
  }
}

void Weights::cast() {
  entries_.resize(parameters_.size());
  std::vector<std::size_t> trained;
  std::vector<std::size_t> others;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    entries_[i].cast = config_.casts(parameters_[i], false);
    const bool trains = parameters_[i].optimizer >= 0 && parameters_[i].tensor.requires_grad();
    (trains ? trained : others).push_back(i);
  }
  // Split apart, so that a frozen backbone does not leave all the moments to one rank.
  adopt_run(trained);
  adopt_run(others);
  for (const auto& buffer : parameters_.buffers()) {
    if (!config_.casts(buffer, true)) continue;
    buffer.tensor.set_data(buffer.tensor.detach().to(config_.half.value_or(c10::kFloat)));
    cast_buffers_.push_back(buffer.tensor);
  }
}

/// Parameters that come after attaching keep their type: a forward may already have used them.
void Weights::adopt() {
  while (entries_.size() < parameters_.size()) {
    entries_.emplace_back();
    // One at a time, so that ranges do not depend on when a rank noticed them.
    adopt_run({entries_.size() - 1});
  }
}

void Weights::adopt_run(const std::vector<std::size_t>& indices) {
  std::int64_t total = 0;
  for (const std::size_t i : indices) {
    entries_[i].start = total;
    total += padded(parameters_[i].tensor.numel());
  }
  const auto has_master = [&](std::size_t i) {
    return config_.masters && (entries_[i].cast || is_half(parameters_[i].tensor.scalar_type()));
  };
  std::int64_t master_size = 0;
  for (const std::size_t i : indices) {
    entries_[i].shard_size = padded(total / shards_.count + 1);
    entries_[i].own = range(i, shards_.rank);
    if (has_master(i)) master_size += padded(entries_[i].own.size);
  }

  const at::Tensor slab =
      kernels::flat_zeros(master_size, at::dtype(c10::kFloat).device(parameters_.device()));
  std::int64_t offset = 0;
  for (const std::size_t i : indices) {
    Entry& entry = entries_[i];
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_non_overlapping_and_dense()) tensor.set_data(tensor.detach().contiguous());
    if (has_master(i)) {
      entry.master = slab.narrow(0, offset, entry.own.size).copy_(own_weight(i));
      offset += padded(entry.own.size);
    }
    if (entry.cast) {
      tensor.mutable_grad().reset();
      tensor.set_data(
          lockstep::detail::laid_out(tensor, tensor, config_.half.value_or(c10::kFloat)));
    }
    entry.data = tensor.const_data_ptr();
  }
}

Weights::Range Weights::range(std::size_t index, int rank) const {
  const Entry& entry = entries_[index];
  const auto bound = [&](int r) {
    return std::clamp<std::int64_t>(r * entry.shard_size - entry.start, 0,
                                    parameters_[index].tensor.numel());
  };
  return {bound(rank), bound(rank + 1) - bound(rank)};
}

at::Tensor Weights::own_weight(std::size_t index) const {
  return flat(parameters_[index].tensor).narrow(0, own(index).begin, own(index).size);
}

/// For the kernels, which cannot tell that the host has given the parameter other memory.
void* Weights::own_data(std::size_t index) const {
  const at::Tensor& tensor = parameters_[index].tensor;
  lockstep::detail::require(tensor.device() == parameters_.device() &&
                                tensor.is_non_overlapping_and_dense() &&
                                tensor.numel() >= own(index).begin + own(index).size,
                            "parameter '", parameters_[index].name,
                            "' was moved or resized; do that before attaching, or detach() first");
  return static_cast<char*>(tensor.data_ptr()) + own(index).begin * tensor.element_size();
}

void Weights::refresh() {
  adopt();
  std::vector<std::size_t> written;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (entry.cast && parameters_[i].tensor.const_data_ptr() != entry.data) check_storage(i);
    if (entry.exposed.defined() && entry.exposed._version() != entry.exposed_version) {
      written.push_back(i);
    }
  }
  publish(written);
}

/// torch::load gives a tensor the file's storage whatever the two types are.
void Weights::check_storage(std::size_t index) {
  const at::Tensor& tensor = parameters_[index].tensor;
  lockstep::detail::require(
      !is_half(tensor.scalar_type()) || tensor.storage().nbytes() != 2 * tensor.nbytes() ||
          tensor.storage_offset() != 0 || tensor.numel() == 0,
      "parameter '", parameters_[index].name,
      "' is half but now holds fp32 bytes, as after torch::load; load before attaching, or use "
      "load_weights()");
  entries_[index].data = tensor.const_data_ptr();
}

const at::Tensor& Weights::expose(std::size_t index) {
  Entry& entry = entries_[index];
  if (!entry.exposed.defined()) {
    entry.exposed = shaped(entry.master, parameters_[index].tensor);
    entry.exposed_version = entry.exposed._version();
  }
  return entry.exposed;
}

at::Tensor Weights::precise(std::size_t index) const {
  const at::Tensor weight = own_weight(index);
  const at::Tensor& master = entries_[index].master;
  return at::where(weight == master.to(weight.scalar_type()), master, weight);
}

void Weights::take_writes(const std::vector<std::size_t>& indices) {
  std::vector<kernels::Flow> flows;
  flows.reserve(indices.size());
  for (const std::size_t i : indices) {
    flows.push_back({.from = own_data(i),
                     .onto = master(i).const_data_ptr(),
                     .to = master(i).data_ptr(),
                     .size = own(i).size,
                     .from_type = kernels::type_of(parameters_[i].tensor.scalar_type())});
  }
  kernels::blend(flows, {.mix = kernels::Mix::reconcile}, parameters_.device());
}

void Weights::publish(const std::vector<std::size_t>& indices) {
  std::vector<kernels::Flow> flows;
  flows.reserve(indices.size());
  for (const std::size_t i : indices) {
    Entry& entry = entries_[i];
    flows.push_back({.from = entry.master.const_data_ptr(),
                     .to = own_data(i),
                     .size = entry.own.size,
                     .to_type = kernels::type_of(parameters_[i].tensor.scalar_type())});
    torch::autograd::impl::bump_version(parameters_[i].tensor);
    if (entry.exposed.defined()) entry.exposed_version = entry.exposed._version();
  }
  kernels::blend(flows, {}, parameters_.device());
}

void Weights::exchange(const std::vector<std::size_t>& indices,
                       const std::vector<at::Tensor>& wholes) const {
  std::vector<lockstep::detail::ByteRuns> pieces(shards_.count);
  for (std::size_t k = 0; k < indices.size(); ++k) {
    const Entry& entry = entries_[indices[k]];
    auto* bytes = static_cast<std::byte*>(wholes[k].data_ptr());
    const std::int64_t width = wholes[k].element_size();
    for (auto r = static_cast<int>(entry.start / entry.shard_size); r < shards_.count; ++r) {
      const Range piece = range(indices[k], r);
      if (piece.size == 0) break;
      pieces[r].emplace_back(bytes + piece.begin * width, piece.size * width);
    }
  }
  shards_.exchange(pieces);
}

void Weights::share(const std::vector<std::size_t>& indices) {
  if (!sharded()) return;
  std::vector<at::Tensor> wholes;
  wholes.reserve(indices.size());
  for (const std::size_t i : indices) wholes.push_back(parameters_[i].tensor);
  exchange(indices, wholes);
}

void Weights::gather(const std::vector<std::size_t>& indices,
                     const std::function<at::Tensor(std::size_t)>& part,
                     const std::function<void(std::size_t, const at::Tensor&)>& use) const {
  // In batches, since the whole state not fitting on one device is why it was sharded.
  constexpr std::int64_t kBatchElements = std::int64_t{1} << 23;
  for (auto next = indices.begin(); next != indices.end();) {
    std::vector<std::size_t> batch;
    std::vector<at::Tensor> flats;
    for (std::int64_t size = 0; next != indices.end() && size < kBatchElements; ++next) {
      at::Tensor whole = part(*next);
      if (sharded()) {
        const at::Tensor piece =
            std::exchange(whole, whole.new_empty({parameters_[*next].tensor.numel()}));
        whole.narrow(0, own(*next).begin, own(*next).size).copy_(piece);
      }
      size += whole.numel();
      batch.push_back(*next);
      flats.push_back(whole);
    }
    if (sharded()) exchange(batch, flats);
    for (std::size_t k = 0; k < batch.size(); ++k) {
      use(batch[k], shaped(flats[k], parameters_[batch[k]].tensor));
    }
  }
}

at::Tensor Weights::part_of(std::size_t index, const at::Tensor& whole,
                            c10::ScalarType dtype) const {
  return flat(lockstep::detail::laid_out(whole, parameters_[index].tensor, dtype))
      .narrow(0, own(index).begin, own(index).size);
}

std::vector<std::size_t> Weights::with_masters() const {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].master.defined()) indices.push_back(i);
  }
  return indices;
}

void Weights::restore() {
  gather(
      with_masters(), [&](std::size_t i) { return precise(i); },
      [&](std::size_t i, const at::Tensor& whole) {
        if (!entries_[i].cast) return;
        parameters_[i].tensor.mutable_grad().reset();
        parameters_[i].tensor.set_data(whole);
      });
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!entries_[i].cast || !is_half(tensor.scalar_type())) continue;
    tensor.mutable_grad().reset();
    tensor.set_data(tensor.detach().to(c10::kFloat));
  }
  for (const auto& buffer : cast_buffers_) buffer.set_data(buffer.detach().to(c10::kFloat));
  entries_.clear();
  cast_buffers_.clear();
}

}  // namespace lockstep::amp::detail
