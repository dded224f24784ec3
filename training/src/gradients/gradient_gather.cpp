// How held gradients get into their slots, many at a launch. See Note [Gradients].

#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/gradients/gradients.h>

namespace lockstep::detail {
namespace {

/// Whether a kernel can read `grad` in place of `view`.
bool is_laid_out_like(const at::Tensor& grad, const at::Tensor& view) {
  if (grad.device() != view.device() || grad._is_zerotensor() || grad.is_neg() || grad.is_conj())
    return false;
  for (std::int64_t d = 0; d < view.dim(); ++d) {
    if (view.size(d) > 1 && grad.stride(d) != view.stride(d)) return false;
  }
  return true;
}

}  // namespace

/// Dense, and of the parameter's type or the sum's.
at::Tensor Gradients::in_memory_order(std::size_t index, const at::Tensor& grad) const {
  const Slot& slot = slots_[index];
  const at::Tensor& view = slot.view;
  const auto sum_type = (slot.part.defined() ? slot.part : view).scalar_type();
  const c10::AutoGradMode no_grad(false);
  at::Tensor dense = grad.is_sparse()
                         ? grad.to(c10::promoteTypes(grad.scalar_type(), c10::kFloat)).to_dense()
                         : grad;
  const bool fits = dense.scalar_type() == layout_[index].dtype || dense.scalar_type() == sum_type;
  return fits && dense.sizes() == view.sizes() && is_laid_out_like(dense, view)
             ? dense
             : laid_out(dense, view, sum_type);
}

void Gradients::take(std::size_t index, bool keeps_sum) {
  if (layout_.folds()) return take_whole(index);
  Slot& slot = slots_[index];
  const at::Tensor grad = grad_of(index);
  // A shown slot was already added in by autograd.
  const bool adds = slot.present() && !slot.shown.defined();
  if (!grad.is_same(slot.view)) hold(index, grad, adds);
  show(index, grad);
  // After create_graph the host may differentiate `.grad`, so it keeps its history. An fp32 sum
  // stays too.
  const bool is_sum = keeps_sum && grad.element_size() > slot.view.element_size();
  held_[index].stands_in =
      held_[index].tensor.defined() && (adds || !(grad.requires_grad() || is_sum));
  slot.add_local();
  received_ = true;
}

void Gradients::take_assigned(const Indices& indices) {
  for (const std::size_t i : indices) take(i);
  gather();
}

void Gradients::hold(std::size_t index, const at::Tensor& grad, bool adds) {
  if (held_[index].tensor.defined()) gather();
  at::Tensor dense = in_memory_order(index, grad);
  // A view pins all of its storage, which the gradient before it may have paid for.
  const bool paid = !holding_.empty() && held_[holding_.back()].tensor.defined() &&
                    held_[holding_.back()].tensor.is_alias_of(dense);
  const auto bytes = paid ? 0 : static_cast<std::int64_t>(dense.storage().nbytes());
  held_[index] = {std::move(dense), bytes, adds};
  held_bytes_ += bytes;
  holding_.push_back(index);
}

at::Tensor Gradients::release(std::size_t index) {
  held_bytes_ -= held_[index].bytes;
  return std::exchange(held_[index], {}).tensor;
}

void Gradients::release_all() {
  for (const std::size_t i : std::exchange(holding_, {})) release(i);
}

/// The slot's held gradient, if it has one, onto its values if it `keeps` them.
kernels::Flow Gradients::flow_into(std::size_t index, bool keeps) const {
  const at::Tensor& view = slots_[index].view;
  const at::Tensor& held = held_[index].tensor;
  const auto type = kernels::type_of(real_type(view));
  return {.from = held.defined() ? held.const_data_ptr() : nullptr,
          .onto = keeps ? view.const_data_ptr() : nullptr,
          .to = view.data_ptr(),
          .size = real_count(view),
          .from_type = held.defined() ? kernels::type_of(real_type(held)) : type,
          .onto_type = type,
          .to_type = type};
}

void Gradients::gather(const double* overwrite) {
  if (holding_.empty()) return;
  std::vector<kernels::Flow> flows;
  std::vector<at::Tensor> sources;
  const Scope in_turn = streams_.take_turn();
  for (const std::size_t i : std::exchange(holding_, {})) {
    if (!held_[i].tensor.defined()) continue;
    flows.push_back(flow_into(i, held_[i].adds));
    if (held_[i].stands_in && grad_of(i).is_same(slots_[i].shown)) show(i, slots_[i].view);
    sources.push_back(release(i));
  }
  kernels::blend(flows, {.overwrite = overwrite}, parameters_.device());
}

/// Half as much again as a bucket may be held, so that one seldom takes two launches.
bool Gradients::holds_too_much() const {
  const std::int64_t bucket_bytes = layout_.options().bucket_bytes;
  return held_bytes_ - bucket_bytes > bucket_bytes / 2;
}

void Gradients::pack(const Layout::Bucket& bucket, const at::Tensor& wire, double divisor) {
  const Indices& members = bucket.members;
  for (const std::size_t i : members) {
    const at::Tensor& grad = grad_of(i);
    if (is_late(i)) {
      hold(i, grad, true);
    } else if (grad.defined() && !grad.is_same(slots_[i].shown)) {
      // It came without our hook, because the host replaced that hook.
      take(i);
    }
  }
  const bool in_place = wire.is_alias_of(buffers_[bucket.buffer]);
  const auto wire_type = kernels::type_of(wire.scalar_type());
  const auto place = [&, start = static_cast<char*>(wire.data_ptr())](std::int64_t offset) {
    return start + (offset - bucket.run.begin) * wire.element_size();
  };
  std::vector<kernels::Flow> flows;
  flows.reserve(members.size());
  for (const std::size_t i : members) {
    const Slot& slot = slots_[i];
    const bool holds = held_[i].tensor.defined();
    if (in_place && slot.all_zero && !slot.present()) continue;
    kernels::Flow flow = flow_into(i, holds ? held_[i].adds : slot.state != State::absent);
    flow.to = place(layout_[i].offset);
    flow.to_type = wire_type;
    flows.push_back(flow);
    // The padding travels too.
    if (const std::int64_t gap = padded(flow.size) - flow.size; !in_place && i != members.front()) {
      flows.push_back(
          {.to = place(layout_[i].offset + flow.size), .size = gap, .to_type = wire_type});
    }
  }
  {
    const Scope in_turn = streams_.take_turn();
    kernels::blend(flows, {.divisor = divisor}, parameters_.device());
  }
  for (const std::size_t i : members) {
    release(i);
    hide(i);
    slots_[i].state = slots_[i].present() ? State::sent : State::sent_absent;
    slots_[i].all_zero = false;
  }
}

void Gradients::zero_absent() {
  std::vector<kernels::Flow> flows;
  for (const std::size_t i : layout_.managed()) {
    if (!slots_[i].present() && !std::exchange(slots_[i].all_zero, true))
      flows.push_back(flow_into(i, false));
  }
  kernels::blend(flows, {}, parameters_.device());
}

void Gradients::add_replayed(const std::function<const Indices&(bool overwrite)>& launch) {
  const Indices& managed = layout_.managed();
  streams_.clear();
  received_ = true;
  const bool adds = std::ranges::any_of(managed, [&](auto i) { return slots_[i].present(); });
  // The launches then add to every slot.
  if (adds) zero_absent();
  try {
    for (const std::size_t i : launch(!adds)) {
      slots_[i].add_local();
      show(i, slots_[i].view);
    }
  } catch (...) {
    for (Slot& slot : slots_) slot.all_zero = false;
    throw;
  }
}

}  // namespace lockstep::detail
