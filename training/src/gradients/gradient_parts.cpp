// The slots of a layout that folds. See Note [Gradients].

#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/gradients/gradients.h>

#include "gradients/placeholder.h"

namespace lockstep::detail {

void Gradients::give_part(std::size_t index) {
  Slot& slot = slots_[index];
  const Layout::Place& place = layout_[index];
  at::Tensor part = buffers_[place.buffer].narrow(0, place.offset, layout_.own(index).size);
  if (slot.has_average()) part.copy_(slot.part);
  slot.part = std::move(part);
  if (slot.view.defined()) return;
  slot.view = slot.placeholder = placeholder(parameters_[index].name, parameters_[index].tensor);
  slot.final_view = slot.view;
}

bool Gradients::is_in_parts(std::size_t index) const {
  return layout_.folds() && is_placeholder(slots_[index].view);
}

void Gradients::make_room(std::size_t index) {
  Slot& slot = slots_[index];
  if (is_in_parts(index)) return hide(index);
  streams_.join();
  const bool is_shown = grad_of(index).is_same(slot.view);
  slot.view = slot.view.to(c10::promoteTypes(slot.view.scalar_type(), c10::kFloat));
  if (is_shown) show(index, slot.view);
}

void Gradients::take_whole(std::size_t index) {
  Slot& slot = slots_[index];
  const c10::AutoGradMode no_grad(false);
  const at::Tensor grad = grad_of(index);
  if (!is_in_parts(index) && !slot.shown.defined()) {
    make_room(index);
    slot.view = in_memory_order(index, slot.view + in_memory_order(index, grad));
  } else {
    slot.view = in_memory_order(index, grad);
  }
  show(index, slot.view);
  slot.add_local();
  received_ = true;
}

at::Tensor Gradients::hand_in(std::size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor& grad = grad_of(index);
  at::Tensor whole;
  if (is_late(index)) {
    whole = in_memory_order(index, grad);
  } else {
    // It may have come without our hook, because the host replaced that hook.
    if (grad.defined() && !grad.is_same(slot.shown)) take_whole(index);
    if (!is_in_parts(index)) whole = slot.view;
  }
  hide(index);
  slot.view = slot.placeholder;
  slot.state = slot.present() ? State::sent : State::sent_absent;
  slot.all_zero = false;
  return whole;
}

void Gradients::zero(std::size_t index) {
  Slot& slot = slots_[index];
  if (slot.part.defined()) slot.part.zero_();
  if (!is_in_parts(index)) (*this)[index].zero_();
}

bool Gradients::take_zeroing(std::size_t index) {
  return detail::take_zeroing(slots_[index].placeholder);
}

}  // namespace lockstep::detail
