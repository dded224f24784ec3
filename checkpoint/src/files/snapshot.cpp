#include <ATen/ops/empty.h>
#include <lockstep/checkpoint/detail/snapshot.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/error.h>

#include <limits>

#include "json_formats.h"

namespace lockstep::detail {

Snapshot::Item& Snapshot::add(std::string name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_meta())
    throw CheckpointError("tensor " + storage::in_quotes(name) + " has no data");
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw CheckpointError("tensor " + storage::in_quotes(name) +
                          " is not dense; convert it first, as with to_dense()");
  }
  at::Tensor dense = as_host_sees(tensor);
  if (!dense.is_non_overlapping_and_dense() || dense.is_conj() || dense.is_neg())
    dense = dense.detach().resolve_conj().resolve_neg().contiguous();
  memory.push_back(dense);
  return items.emplace_back(Item{.name = std::move(name),
                                 .dtype = dense.scalar_type(),
                                 .sizes = at::DimVector(dense.sizes()),
                                 .strides = at::DimVector(dense.strides()),
                                 .count = dense.numel(),
                                 .memory = memory.size() - 1});
}

void Snapshot::add(const std::string& prefix, const StateDict& state) {
  for (const auto& [name, tensor] : state.tensors) add(prefix + name, tensor);
  for (const auto& [name, value] : state.values) values[prefix + name] = value;
}

at::Tensor Snapshot::read(const Item& item, std::int64_t first, std::int64_t count) const {
  const at::Tensor run =
      item.decode != nullptr
          ? item.decode(std::span(memory).subspan(item.memory), item.variant, first, count)
          : flat(memory[item.memory]).narrow(0, first, count);
  if (item.guarded && is_ruined(run)) {
    throw CheckpointError(
        "the weight " + storage::in_quotes(item.name) +
        " is no longer finite, so nothing was saved, and earlier checkpoints are untouched. Resume "
        "from the last one with other settings; export_weights() still writes these weights");
  }
  return run.to(at::Device(at::kCPU), item.dtype);
}

at::Tensor Snapshot::whole(const Item& item) const {
  if (item.count == 0) return at::empty(item.sizes, item.dtype);
  return snapshot(read(item, 0, item.count).as_strided(item.sizes, item.strides));
}

bool is_ruined(const at::Tensor& weights) {
  if (weights.numel() == 0) return false;
  const at::Tensor real = weights.is_complex() ? flat(weights).view(real_type(weights)) : weights;
  return !(real.max().item<double>() < std::numeric_limits<double>::infinity());
}

}  // namespace lockstep::detail
