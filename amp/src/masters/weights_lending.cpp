// Parameters that are fp32 again, for a while or for good.

#include <ATen/CachedTensorUtils.h>
#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/tensors.h>

namespace lockstep::amp::detail {

using lockstep::detail::ignoring_errors;
using lockstep::detail::is_half;
using lockstep::detail::shaped;

Scope Weights::lend_copies(Peers& peers) {
  Scope scope = work_.cleanups.at_end([this] {
    // torch::load puts a tensor on the GPU that it was saved from, which is another rank's.
    const c10::Device own = parameters_.device();
    for (const auto* list : {&parameters_.parameters(), &parameters_.buffers()}) {
      for (const auto& entry : *list) {
        const at::Tensor& tensor = entry.tensor;
        if (tensor.is_cuda() && tensor.device() != own) tensor.set_data(tensor.detach().to(own));
      }
    }
    // What the host wrote meanwhile counts as its own.
    parameters_.scan(lockstep::detail::Look::tensors);
    Indices lent = halves();
    // One that was loaded with another shape counts as replaced.
    std::erase_if(lent, [&](std::size_t i) {
      const Entry& entry = entries_[i];
      return entry.tensor.sizes() != entry.data.sizes() || entry.tensor.is_alias_of(entry.data);
    });
    cast(lent);
    cast_buffers(config_.options.half_dtype.value_or(c10::kFloat));
    lent_ = false;
  });
  lent_ = true;
  read(&peers, halves(), [&](std::size_t i, const at::Tensor& values) {
    entries_[i].tensor.set_data(values.to(c10::kFloat));
    if (entries_[i].master) entries_[i].master->lent = true;
  });
  cast_buffers(c10::kFloat);
  return scope;
}

Scope Weights::lend_masters(Indices indices) {
  std::erase_if(indices, [&](std::size_t i) { return master_to_update(i) == nullptr; });
  std::vector<const Master*> masters;
  for (const std::size_t i : indices) masters.push_back(entries_[i].master.get());
  lockstep::detail::take_raw_writes(masters);

  Scope scope = work_.cleanups.at_end([this, indices] {
    for (const std::size_t i : indices) {
      const Entry& entry = entries_[i];
      const at::Tensor& tensor = entry.tensor;
      if (tensor.sizes() != entry.data.sizes() || tensor.is_alias_of(entry.data)) continue;
      const bool fits =
          tensor.scalar_type() == c10::kFloat && tensor.strides() == entry.data.strides();
      if (!fits || tensor.const_data_ptr() != entry.master->rest.const_data_ptr()) {
        // It has set other data. The old memory stays as it is, since the optimizer may hold it.
        entry.master->rest = lockstep::detail::flat(
            fits ? tensor : lockstep::detail::laid_out(tensor, entry.data, c10::kFloat));
        entry.master->shared = true;
      }
      tensor.unsafeGetTensorImpl()->bump_version();
      show(i);
    }
    round_masters(indices);
  });
  for (const std::size_t i : indices) {
    entries_[i].tensor.set_data(shaped(entries_[i].master->rest, entries_[i].data));
  }
  return scope;
}

void Weights::give_back(const Entry& entry, const at::Tensor& values) const {
  const at::Tensor& tensor = entry.tensor;
  if (!entry.half) {
    if (config_.autocast && tensor.defined()) at::caching::remove_cached_tensor(tensor);
    return;
  }
  if (entry.was_fp32) tensor.mutable_grad().reset();
  const Master* master = Master::of(tensor);
  if (master == nullptr && !is_half(tensor.scalar_type())) return;
  const bool shares = master != nullptr && master->shared && tensor.numel() == master->rest.numel();
  tensor.set_data((shares ? shaped(master->rest, tensor) : values)
                      .to(entry.was_fp32 ? c10::kFloat : *entry.half));
}

void Weights::restore(Peers* peers) {
  const c10::InferenceMode ordinary(false);
  Indices all;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].tensor.defined()) all.push_back(i);
  }
  read(peers, all, [&](std::size_t i, const at::Tensor& values) {
    Entry& entry = entries_[i];
    give_back(entry, values);
    if (entry.master) entry.master->abandoned = !entry.master->shared;
    // Its half memory makes room for the next.
    entry = {.tensor = entry.tensor};
  });
  cast_buffers(c10::kFloat);
  entries_.clear();
  cast_buffers_.clear();
}

Weights::~Weights() {
  try {
    restore(nullptr);
  } catch (const std::exception& error) {
    ignoring_errors([&] {
      bool all_restored = true;
      for (const Entry& entry : entries_) {
        const Master* master = Master::of(entry.tensor);
        if (!entry.was_fp32 || !is_half(entry.tensor.scalar_type())) continue;
        // This needs no memory, but the parameters then share one allocation.
        const bool whole = master != nullptr && master->has_fp32_rest() && !master->sharded;
        if (whole) entry.tensor.set_data(shaped(master->rest, entry.tensor));
        all_restored = all_restored && whole;
      }
      if (!all_restored)
        config_.log(c10::str("the weights could not be made fp32: ", error.what()));
    });
  }
}

}  // namespace lockstep::amp::detail
