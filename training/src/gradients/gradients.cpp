// The slots' memory, and what is shown of it. See Note [Gradients].

#include <ATen/ops/view_as_complex.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/gradients/gradients.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

/// The same memory under a storage of its own, which tells whether the host still has a view.
at::Tensor with_own_storage(const at::Tensor& view) {
  auto* owner = new c10::Storage(view.storage());
  c10::DataPtr data(
      view.data_ptr(), owner, [](void* held) { delete static_cast<c10::Storage*>(held); },
      view.device());
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), view.nbytes(), std::move(data)), view.key_set(),
      view.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
  return result;
}

/// If the host has kept a `.grad`, or any view of it, all of those move to a copy, since the slot
/// will be used again.
void spare_if_kept(at::Tensor& ours, std::size_t own_handles) {
  if (ours.use_count() <= own_handles && ours.storage().unique()) return;
  const c10::InferenceMode ordinary(false);
  const at::Tensor copy = ours.detach().clone();
  const c10::Storage kept = ours.storage();
  at::Tensor fresh = with_own_storage(ours);
  c10::DataPtr place = kept.set_data_ptr(std::move(copy.storage().mutable_data_ptr()));
  fresh.storage().set_data_ptr_noswap(std::move(place));
  ours = std::move(fresh);
}

}  // namespace

Gradients::Gradients(const Parameters& parameters, Layout& layout, const Config& config)
    : parameters_(parameters), layout_(layout), config_(config), streams_(parameters.device()) {
  clear();
}

void Gradients::follow_moved(std::size_t index) {
  if (!layout_.manages(index)) return;
  const at::Tensor& tensor = parameters_[index].tensor;
  const at::Tensor& view = slots_[index].view;
  const auto dtype = layout_[index].dtype;
  if (tensor.scalar_type() != dtype || tensor.sizes() != view.sizes() ||
      tensor.device() != view.device()) {
    throw UsageError(c10::str("parameter '", parameters_[index].name, "' was ", dtype, ' ',
                              view.sizes(), " on ", view.device(), " and is now ",
                              tensor.scalar_type(), ' ', tensor.sizes(), " on ", tensor.device(),
                              "; convert and move the model before attaching, or detach() first"));
  }
  // Weight, gradient and state must share one memory order. Loading a file can change it.
  if (tensor.strides() != view.strides()) tensor.set_data(laid_out(tensor, view, dtype));
}

void Gradients::grow() {
  layout_.extend();
  slots_.resize(parameters_.size());
  held_.resize(slots_.size());
  leftovers_.resize(slots_.size());
  for (std::size_t i = owners_.size(); i < slots_.size(); ++i) {
    owners_.push_back(parameters_[i].tensor);
  }
}

void Gradients::follow_replaced(const std::set<std::size_t>& indices) {
  grow();
  for (const std::size_t i : indices) {
    const NamedTensor& now = parameters_[i];
    const at::Tensor& before = owners_[i];
    if (before.is_same(now.displaced)) {
      config_.log(
          "'" + now.name +
          "' is now saved from the tensor that took its place in the optimizer. If "
          "the model still uses the old one, freeze that with requires_grad_(false) before the "
          "change");
    }
    if (!before.is_same(now.tensor) || before.grad().sizes() != before.sizes() ||
        before.grad().is_same(slots_[i].shown)) {
      before.mutable_grad().reset();
    }
    release(i);
    slots_[i] = {};
    leftovers_[i].reset();
    owners_[i] = now.tensor;
  }
  if (indices.empty()) return;
  layout_.release({indices.begin(), indices.end()});
  allocate();
}

void Gradients::manage(const Indices& indices) {
  grow();
  for (const std::size_t i : indices) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_non_overlapping_and_dense()) tensor.set_data(tensor.detach().contiguous());
  }
  layout_.manage(indices);
  allocate();
  for (const std::size_t i : indices) {
    // Any other `.grad` came from a plain backward in this step, and the auditor takes it in.
    if (grad_of(i).is_same(leftovers_[i]) && !received_) grad_of(i).reset();
    leftovers_[i].reset();
  }
}

void Gradients::allocate() {
  const c10::InferenceMode ordinary(false);
  const c10::AutoGradMode no_grad(false);
  std::vector<at::Tensor> buffers;
  for (const auto& [dtype, size] : layout_.buffers()) {
    buffers.push_back(kernels::flat_zeros(size, at::dtype(dtype).device(parameters_.device())));
  }
  buffers_ = std::move(buffers);
  for (const std::size_t i : layout_.managed()) {
    if (layout_.folds()) {
      give_part(i);
      continue;
    }
    Slot& slot = slots_[i];
    const Layout::Place& place = layout_[i];
    at::Tensor run = buffers_[place.buffer].narrow(0, place.offset, place.size);
    if (c10::isComplexType(place.dtype)) run = at::view_as_complex(run.view({place.size / 2, 2}));
    // The parameter itself may have been converted since, which the next refresh refuses.
    at::Tensor view =
        with_own_storage(shaped(run, slot.view.defined() ? slot.view : parameters_[i].tensor));
    // A shown slot keeps its old tensor as `.grad`, so that the host's changes are still found.
    if (slot.present()) view.copy_(slot.view);
    slot.all_zero = !slot.present();
    slot.view = std::move(view);
    if (!in_final_ || !slot.final_view.defined()) slot.final_view = slot.view;
  }
  has_final_ = false;
  tables_ = {};
}

void Gradients::allocate_final() {
  if (std::exchange(has_final_, true)) return;
  std::vector<at::Tensor> twins;
  twins.reserve(buffers_.size());
  for (const auto& buffer : buffers_) {
    twins.push_back(is_half(buffer.scalar_type()) ? buffer.new_empty(buffer.sizes(), c10::kFloat)
                                                  : at::Tensor());
  }
  for (const std::size_t i : layout_.managed()) {
    Slot& slot = slots_[i];
    const Layout::Place& place = layout_[i];
    const at::Tensor& twin = twins[place.buffer];
    const at::Tensor old = std::exchange(
        slot.final_view, twin.defined() ? with_own_storage(shaped(
                                              twin.narrow(0, place.offset, place.size), slot.view))
                                        : slot.view);
    // The layout has grown since the gradients became final.
    if (in_final_ && slot.present()) slot.final_view.copy_(old);
  }
  tables_ = {};
}

void Gradients::round_into_final() {
  for (const std::size_t i : layout_.managed()) {
    slots_[i].final_view = slots_[i].view.to(layout_[i].dtype);
  }
}

const std::vector<kernels::Segment>& Gradients::table() {
  auto& rows = tables_[in_final_ ? 1 : 0];
  if (rows.size() == slots_.size()) return rows;
  rows.assign(slots_.size(), {});
  for (const std::size_t i : layout_.managed()) {
    const at::Tensor& source = layout_.folds() ? slots_[i].part : (*this)[i];
    const at::Tensor& target = layout_.folds() ? source : slots_[i].final_view;
    const std::int64_t before = layout_.folds() ? layout_.own(i).begin : 0;
    rows[i] = {.grad = source.data_ptr(),
               .weight = target.data_ptr(),
               .size = real_count(target),
               .before = before,
               .after = layout_[i].size - before - real_count(target),
               .grad_type = kernels::type_of(real_type(source)),
               .weight_type = kernels::type_of(real_type(target))};
  }
  return rows;
}

void Gradients::set_mirror(std::size_t index, const at::Tensor& master) {
  slots_[index].mirror = master;
  master.mutable_grad() = slots_[index].shown;
}

void Gradients::show(std::size_t index, const at::Tensor& tensor) {
  Slot& slot = slots_[index];
  slot.shown = tensor;
  slot.stashed = held_[index].stands_in = false;
  grad_of(index) = slot.shown;
  if (slot.mirror.defined()) slot.mirror.mutable_grad() = slot.shown;
}

void Gradients::stash(std::size_t index) {
  if (!slots_[index].shown.defined()) return;
  hide(index);
  slots_[index].stashed = true;
}

void Gradients::unstash(std::size_t index) {
  show(index, slots_[index].stashed ? (*this)[index] : at::Tensor());
}

Indices Gradients::show_all() {
  visible_ = true;
  Indices shown;
  for (const std::size_t i : layout_.managed()) {
    if (!slots_[i].present() || slots_[i].shown.defined()) continue;
    show(i, (*this)[i]);
    shown.push_back(i);
  }
  return shown;
}

void Gradients::hide_all() {
  for (const std::size_t i : layout_.managed()) hide(i);
  visible_ = received_ = false;
}

void Gradients::show_final(bool in_final) {
  in_final_ = in_final;
  visible_ = true;
  for (const std::size_t i : layout_.managed()) slots_[i].present() ? show_written(i) : hide(i);
}

void Gradients::show_written(std::size_t index) {
  Slot& slot = slots_[index];
  if (!slot.present()) slot.state = State::averaged;
  slot.all_zero = false;
  show(index, (*this)[index]);
}

void Gradients::end_round(std::span<const std::int64_t> present) {
  for (const std::size_t i : layout_.managed()) {
    slots_[i].state = present[i] != 0 ? State::averaged : State::absent;
    slots_[i].all_zero = present[i] == 0;
    // A `.grad` that the host has kept from an earlier step is no longer the gradient.
    if (layout_.folds()) take_zeroing(i);
  }
  holding_.clear();
  if (visible_) show_all();
}

void Gradients::drop(std::size_t index) {
  Slot& slot = slots_[index];
  const bool had_values = slot.present() && !slot.in_round();
  slot.state = State::absent;
  release(index);
  hide(index);
  if (slot.part.defined()) slot.view = slot.placeholder;
  if (!had_values || slot.part.defined()) return;
  const bool twin = !slot.final_view.is_same(slot.view);
  spare_if_kept(slot.view, twin ? 1 : 2);
  if (twin) {
    spare_if_kept(slot.final_view, 1);
  } else if (!slot.final_view.is_same(slot.view)) {
    slot.final_view = slot.view;
  }
}

void Gradients::clear() {
  std::exception_ptr failure;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      failure = std::current_exception();
    }
  };
  attempt([this] { grow(); });
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    if (layout_.manages(i)) {
      attempt([&] { drop(i); });
    } else {
      leftovers_[i] = grad_of(i);
    }
  }
  holding_.clear();
  streams_.clear();
  visible_ = received_ = in_final_ = false;
  if (failure) std::rethrow_exception(failure);
}

void Gradients::withdraw() {
  for (const std::size_t i : layout_.managed()) {
    owners_[i].mutable_grad().reset();
    if (slots_[i].mirror.defined()) slots_[i].mirror.mutable_grad().reset();
    slots_[i] = {};
    held_[i] = {};
  }
  buffers_.clear();
}

}  // namespace lockstep::detail
