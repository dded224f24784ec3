// How a parameter becomes half, at the start and whenever the host has given it other data.

#include <ATen/CachedTensorUtils.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>

#include "casts/operators.h"
#include "casts/scripts.h"

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::flat;
using lockstep::detail::is_half;
using lockstep::detail::laid_out;
using lockstep::detail::precise;

bool is_fp32_or_half(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kFloat || is_half(tensor.scalar_type());
}

/// Without a master nothing sees torch::load give a half tensor the storage of an fp32 one.
void refuse_fp32_bytes(const NamedTensor& parameter) {
  const at::Tensor& tensor = parameter.tensor;
  lockstep::detail::require(
      !is_half(tensor.scalar_type()) || tensor.storage().nbytes() != 2 * tensor.nbytes() ||
          tensor.storage_offset() != 0 || tensor.numel() == 0,
      "parameter '", parameter.name,
      "' is half but now holds fp32 bytes, as after torch::load; load before attaching, or use "
      "load_weights()");
}

}  // namespace

Weights::Weights(Workspace& work)
    : work_(work), config_(work.config), parameters_(work.parameters), layout_(work.layout) {
  // A read of a sharded master is rounded, and so would depend on the number of ranks.
  whole_ = config_.options.shares > 0;
  if (config_.masters) {
    watch_weights();
    save_masters_in_archives();
  }
  if (config_.autocast)
    follow_autocast(parameters_.models(), parameters_.device(), *config_.autocast);
  for (const auto& buffer : parameters_.buffers()) {
    if (casts(config_, buffer, true)) cast_buffers_.insert(buffer.name);
  }
  auto undo = c10::make_scope_exit(
      [this] { lockstep::detail::ignoring_errors([this] { restore(nullptr); }); });
  adopt(true);
  cast_buffers(config_.options.half_dtype.value_or(c10::kFloat));
  undo.release();
}

void Weights::cast_buffers(c10::ScalarType dtype) const {
  for (const auto& buffer : parameters_.buffers()) {
    if (cast_buffers_.contains(buffer.name))
      buffer.tensor.set_data(buffer.tensor.detach().to(dtype));
  }
}

/// Takes in the parameters that have no entry yet.
void Weights::adopt(bool may_cast) {
  Indices fresh;
  for (std::size_t i = entries_.size(); i < parameters_.size(); ++i) {
    const bool cast = may_cast && casts(config_, parameters_[i], false);
    entries_.push_back(
        {.half = cast ? config_.options.half_dtype : std::nullopt, .was_fp32 = cast});
    fresh.push_back(i);
  }
  cast(fresh);
}

void Weights::follow_replaced(const std::set<std::size_t>& indices) {
  lockstep::detail::require(!lent_,
                            "the plugin was used inside fp32_weights(); end that scope first");
  Indices known;
  for (const std::size_t i : indices) {
    if (i >= entries_.size()) continue;
    Entry& entry = entries_[i];
    const NamedTensor& now = parameters_[i];
    if (!entry.tensor.is_same(now.tensor)) give_back(entry, precise(entry.tensor));
    const bool stays_half = !now.is_gone() && is_fp32_or_half(now.tensor);
    entry = {.tensor = now.tensor,
             .half = stays_half ? entry.half : std::nullopt,
             .was_fp32 = stays_half && entry.was_fp32};
    known.push_back(i);
  }
  cast(known);
  // These keep their type, since a forward may already have used them.
  adopt(false);
}

void Weights::follow_moved(const std::map<std::size_t, bool>& moved) {
  Indices taken;
  std::string refusal;
  for (const auto& [i, in_forward] : moved) {
    Entry& entry = entries_[i];
    const at::Tensor& tensor = entry.tensor;
    if (!is_fp32_or_half(tensor) || tensor.device() != parameters_.device()) continue;
    if (!entry.half) {
      // Under autocast, data-dependent initialisation may hand a parameter half values.
      if (in_forward && layout_.manages(i) && layout_[i].dtype == c10::kFloat)
        tensor.set_data(tensor.detach().to(c10::kFloat));
      continue;
    }
    if (!entry.data.defined() || tensor.sizes() != entry.data.sizes()) continue;
    if (!entry.master) refuse_fp32_bytes(parameters_[i]);
    Master* own = Master::of(tensor);
    if (tensor.scalar_type() == entry.half && tensor.strides() == entry.data.strides() &&
        (!entry.master || (own != nullptr && own->half.numel() == tensor.numel() &&
                           (!own->sharded || own->name == entry.master->name)))) {
      // It needs no cast: this is its earlier data, say, with the master that goes with that.
      entry.data = tensor.variable_data();
      if (own != nullptr && own != entry.master.get()) {
        entry.master = own->shared_from_this();
        show(i);
      }
      continue;
    }
    if (entry.master && !entry.master->lent && !(in_forward && *initializing_)) {
      const bool coarse = entry.was_fp32 && own == nullptr && is_half(tensor.scalar_type());
      if (coarse || entry.master->sharded) {
        refusal =
            coarse ? half_source_refusal(*entry.master) : sharded_write_refusal(*entry.master);
        show(i);
        continue;
      }
    }
    taken.push_back(i);
  }
  cast(taken);
  if (!refusal.empty()) throw UsageError(refusal);
}

/// Each of these tensors holds its values, in whatever form.
void Weights::cast(const Indices& indices) {
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode no_grad(false);
  Indices without_memory;
  for (const std::size_t i : indices) {
    Entry& entry = entries_[i];
    const at::Tensor& tensor = entry.tensor = parameters_[i].tensor;
    if (!entry.data.defined()) {
      if (!tensor.is_non_overlapping_and_dense()) tensor.set_data(precise(tensor).contiguous());
      if (entry.was_fp32) tensor.mutable_grad().reset();
      if (!entry.half && config_.masters && is_half(tensor.scalar_type()))
        entry.half = tensor.scalar_type();
    }
    if (!entry.half) {
      if (!config_.autocast) continue;
      // Threads that a forward starts have autocast's cache on, which would keep its old values.
      at::caching::set_cached_tensors_enabled(true);
      at::caching::add_cached_tensor(tensor);
    } else if (!config_.masters) {
      entry.data = laid_out(tensor, entry.data.defined() ? entry.data : tensor, *entry.half);
      show(i);
    } else if (!give_master(i)) {
      without_memory.push_back(i);
    }
  }
  make_updatable(nullptr, without_memory);
}

/// Returns false if its master is yet to get its memory, and with that its values.
bool Weights::give_master(std::size_t index) {
  Entry& entry = entries_[index];
  const at::Tensor& tensor = entry.tensor;
  const at::Tensor like = entry.data.defined() ? entry.data : tensor;
  const bool plain = Master::of(tensor) == nullptr && tensor.strides() == like.strides();
  const bool is_exact = plain && tensor.scalar_type() == entry.half;
  const bool lent = entry.master && entry.master->lent;
  // Views that the host has kept of the old data keep their values, as they would in fp32.
  const bool reuses =
      lent || (entry.master && !is_exact && Master::of(entry.data) == entry.master.get() &&
               entry.data.storage().use_count() == 1 && !entry.master->shared);
  if (!reuses) {
    entry.master = std::make_shared<Master>();
    Master& fresh = *entry.master;
    fresh.name = parameters_[index].name;
    fresh.half =
        is_exact ? flat(tensor) : at::empty({tensor.numel()}, tensor.options().dtype(entry.half));
    fresh.was_fp32 = entry.was_fp32;
    fresh.unscoped = !config_.autocast || !entry.was_fp32;
    fresh.initializing = initializing_;
    fresh.weak_parameter = tensor.getIntrusivePtr();
  }
  Master& master = *entry.master;
  if (!lent && plain && tensor.scalar_type() == c10::kFloat && tensor.storage().use_count() > 1 &&
      (!is_trained(index) || !updatable_form(index).sharded)) {
    // Those that it has of the new data go on showing the parameter.
    master.rest = flat(tensor);
    master.begin = 0;
    master.shared = true;
    master.half.copy_(master.rest);
  } else if (!reuses && is_trained(index)) {
    return false;
  } else if (reuses || !is_exact) {
    master.write(0, flat(laid_out(precise(tensor), like, c10::kFloat)));
  }
  show(index);
  return true;
}

/// Gives the parameter its half data.
void Weights::show(std::size_t index) {
  Entry& entry = entries_[index];
  if (Master* master = entry.master.get()) {
    master->lent = false;
    if (!entry.data.defined() || Master::of(entry.data) != master) {
      entry.data = master->show(master->half, entry.data.defined() ? entry.data : entry.tensor);
    }
    entry.updatable = has_updatable_form(index);
    if (entry.exposed.defined() && entry.updatable) {
      entry.exposed.set_data(master->show(master->rest, entry.data));
    }
  }
  entry.tensor.set_data(entry.data);
  parameters_.note_own_write(index);
}

}  // namespace lockstep::amp::detail
