// The store's layout and the life of a slot. See Note [Gradient store].

#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

/// Gives a `.grad` that the host has kept its own memory, since the slot will be used again.
void spare_if_kept(at::Tensor& ours, std::size_t own_handles) {
  if (ours.use_count() <= own_handles) return;
  const at::Tensor kept = std::exchange(ours, ours.variable_data());
  kept.set_data(kept.detach().clone());
}

}  // namespace

at::Tensor& GradientStore::grad_of(std::size_t index) const {
  return parameters_[index].tensor.mutable_grad();
}

void GradientStore::refresh() {
  parameters_.refresh();
  slots_.resize(parameters_.size());
  std::vector<std::size_t> wanted;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    const bool trained = parameters_[i].optimizer >= 0 && parameters_[i].tensor.requires_grad();
    if (slots_[i].buffer >= 0) {
      check_parameter(i);
      if (trained && !slots_[i].pre_hook) hook(i);
    } else if (trained) {
      wanted.push_back(i);
    }
  }
  if (!wanted.empty()) manage(wanted);
}

void GradientStore::check_parameter(std::size_t index) {
  const at::Tensor& tensor = parameters_[index].tensor;
  const Slot& slot = slots_[index];
  if (tensor.scalar_type() != slot.dtype || tensor.sizes() != slot.view.sizes() ||
      tensor.device() != slot.view.device()) {
    throw UsageError(c10::str("parameter '", parameters_[index].name, "' was ", slot.dtype, ' ',
                              slot.view.sizes(), " on ", slot.view.device(), " and is now ",
                              tensor.scalar_type(), ' ', tensor.sizes(), " on ", tensor.device(),
                              "; convert and move the model before attaching, or detach() first"));
  }
  // Weight, gradient and state must share one memory order. Loading a file can change it.
  if (tensor.strides() != slot.view.strides()) {
    tensor.set_data(laid_out(tensor, slot.view, slot.dtype));
  }
}

void GradientStore::manage(const std::vector<std::size_t>& indices) {
  slots_.resize(parameters_.size());
  std::vector<std::size_t> added;
  for (const std::size_t i : indices) {
    if (slots_[i].buffer < 0) added.push_back(i);
  }
  if (added.empty()) return;
  for (const std::size_t i : added) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_non_overlapping_and_dense()) tensor.set_data(tensor.detach().contiguous());
    if (tensor.requires_grad()) hook(i);
  }
  managed_.insert(managed_.end(), added.begin(), added.end());
  std::sort(managed_.begin(), managed_.end());
  lay_out();
  for (const std::size_t i : added) {
    // Any other `.grad` came from a plain backward in this step, and audit() takes it in.
    if (grad_of(i).is_same(slots_[i].leftover) && !counted_unit_) grad_of(i).reset();
    slots_[i].leftover.reset();
  }
}

void GradientStore::lay_out() {
  std::vector<c10::ScalarType> dtypes;
  std::vector<std::int64_t> sizes;
  Hash hash;
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    slot.dtype = parameters_[i].tensor.scalar_type();
    const auto dtype = options_.widen && is_half(slot.dtype) ? c10::kFloat : slot.dtype;
    slot.buffer = static_cast<int>(std::find(dtypes.begin(), dtypes.end(), dtype) - dtypes.begin());
    if (slot.buffer == std::ssize(dtypes)) {
      dtypes.push_back(dtype);
      sizes.push_back(0);
    }
    slot.offset = sizes[slot.buffer];
    sizes[slot.buffer] += padded(parameters_[i].tensor.numel());
    hash.add(i).add(static_cast<std::uint64_t>(dtype)).add(parameters_[i].tensor.numel());
  }
  layout_hash_ = hash.value();

  buffers_.clear();
  for (std::size_t b = 0; b < dtypes.size(); ++b) {
    buffers_.push_back(
        kernels::flat_zeros(sizes[b], at::dtype(dtypes[b]).device(parameters_.device())));
  }
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    const at::Tensor& tensor = parameters_[i].tensor;
    at::Tensor view = shaped(buffers_[slot.buffer].narrow(0, slot.offset, tensor.numel()), tensor);
    // A shown slot keeps its old tensor as `.grad`, so that audit() still sees the host's changes.
    if (slot.present) view.copy_(slot.view);
    slot.clean = !slot.present;
    slot.view = std::move(view);
    if (!widened_ || !slot.wide.defined()) slot.wide = slot.view;
  }
  has_wide_ = false;
}

bool GradientStore::has_half_slots() const {
  return std::any_of(buffers_.begin(), buffers_.end(),
                     [](const at::Tensor& buffer) { return is_half(buffer.scalar_type()); });
}

void GradientStore::allocate_wide() {
  if (std::exchange(has_wide_, true)) return;
  std::vector<at::Tensor> twins;
  twins.reserve(buffers_.size());
  for (const auto& buffer : buffers_) {
    twins.push_back(is_half(buffer.scalar_type()) ? buffer.new_empty(buffer.sizes(), c10::kFloat)
                                                  : at::Tensor());
  }
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    const at::Tensor& twin = twins[slot.buffer];
    const at::Tensor old = std::exchange(
        slot.wide, twin.defined()
                       ? shaped(twin.narrow(0, slot.offset, slot.view.numel()), slot.view)
                       : slot.view);
    // The layout has grown since the gradients became final.
    if (widened_ && slot.present) slot.wide.copy_(old);
  }
}

void GradientStore::set_mirror(std::size_t index, const at::Tensor& master) {
  slots_[index].mirror = master;
  master.mutable_grad() = slots_[index].shown;
}

void GradientStore::show(std::size_t index, const at::Tensor& tensor) {
  Slot& slot = slots_[index];
  slot.shown = tensor;
  slot.stashed = slot.borrowed = false;
  grad_of(index) = slot.shown;
  if (slot.mirror.defined()) slot.mirror.mutable_grad() = slot.shown;
}

void GradientStore::hide(std::size_t index) {
  show(index, at::Tensor());
}

void GradientStore::show_all() {
  visible_ = true;
  std::vector<std::size_t> shown;
  for (const std::size_t i : managed_) {
    if (slots_[i].present && !slots_[i].shown.defined()) {
      show(i, gradient(i));
      shown.push_back(i);
    }
  }
  seal(shown);
}

void GradientStore::drop(std::size_t index) {
  Slot& slot = slots_[index];
  const bool had_values = slot.present && !slot.in_flight;
  slot.present = slot.local = slot.shared = slot.in_flight = false;
  release(index);
  hide(index);
  if (!had_values) return;
  const bool twin = !slot.wide.is_same(slot.view);
  spare_if_kept(slot.view, twin ? 1 : 2);
  if (twin) {
    spare_if_kept(slot.wide, 1);
  } else if (!slot.wide.is_same(slot.view)) {
    slot.wide = slot.view;
  }
}

bool GradientStore::is_late(std::size_t index) const {
  return slots_[index].in_flight && grad_of(index).defined();
}

void GradientStore::land(const std::function<bool(std::size_t)>& present) {
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    slot.present = slot.shared = present(i);
    slot.clean = !slot.present;
    slot.local = slot.in_flight = false;
  }
  held_.clear();
  if (visible_) show_all();
}

void GradientStore::follow(std::size_t index, Change change) {
  if (change == kDropped) drop(index);
  if (change == kZeroed) slots_[index].view.zero_();
}

bool GradientStore::any_local() const {
  return std::any_of(slots_.begin(), slots_.end(), [](const Slot& s) { return s.local; });
}

bool GradientStore::sync_due(const BackwardOptions& options) const {
  return options.sync && no_sync_depth_ == 0 && last_micro_batch();
}

Scope GradientStore::no_sync() {
  ++no_sync_depth_;
  return Scope([this] { --no_sync_depth_; });
}

void GradientStore::next_micro_batch() {
  refresh();
  audit();
  for (const std::size_t i : managed_) hide(i);
  visible_ = counted_unit_ = false;
  rewrites_ = 0;
  ++micro_batch_;
}

double GradientStore::settle(const Tally& total, bool edited) {
  require(total.declared == 0 || total.undeclared == 0,
          "some backward calls of this step gave a sample count and some did not, so they cannot "
          "be weighted; pass {.samples = n} to all of them, on all ranks, or to none");
  if (total.units == 0) return 0;
  double factor = options_.ranks / static_cast<double>(total.units);
  if (total.declared > 0) {
    const double share = static_cast<double>(total.samples) / options_.ranks;
    factor = reference_ / share;
    // Keeps the next step's stored gradients near their true size, which matters in fp16.
    reference_ = share;
  }
  require(!edited || factor == 1,
          "gradients were edited before their divisor was applied (accumulation, sample counts or "
          "a rank without a backward); call finalize_gradients() before editing them, or clip with "
          "the max_grad_norm option");
  return factor;
}

bool GradientStore::needs_finalizing() {
  // The host may have given up on final gradients.
  if (final_) audit();
  declined_ = declined_ || !last_micro_batch();
  return !final_ && last_micro_batch();
}

void GradientStore::check_flush() const {
  require(!declined_ || final_,
          "flush() would pass over what this loop does to its final gradients, such as clipping; "
          "call end_accumulation(), then finalize_gradients() and step() as in any other step");
}

void GradientStore::make_final(bool widened) {
  for (const std::size_t i : managed_) {
    hide(i);
    // Edits are not looked for from here on.
    if (slots_[i].present) slots_[i].clean = false;
  }
  final_ = true;
  widened_ = widened;
  show_all();
}

void GradientStore::set_final_presence(std::size_t index, bool present) {
  slots_[index].present = present;
  if (present) slots_[index].clean = false;
  show(index, present ? gradient(index) : at::Tensor());
}

void GradientStore::clear() {
  slots_.resize(parameters_.size());
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].buffer >= 0) {
      drop(i);
    } else {
      slots_[i].leftover = grad_of(i);
    }
  }
  held_.clear();
  unsealed_.clear();
  streams_.clear();
  forget_changes();
  tally_ = {};
  micro_batch_ = rewrites_ = 0;
  ending_ = declined_ = false;
  counted_unit_ = visible_ = edited_ = final_ = widened_ = urgent_ = false;
  problem_.clear();
  first_non_finite_.clear();
}

}  // namespace lockstep::detail
