// How held gradients get into their slots, many at a launch. See Note [Gradient store].

#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/kernels/detail/tensors.h>

namespace lockstep::detail {
namespace {

/// Whether a kernel can read `grad` in place of `view`.
bool is_laid_out_like(const at::Tensor& grad, const at::Tensor& view) {
  if (grad.device() != view.device() || grad._is_zerotensor() || grad.is_neg()) return false;
  for (std::int64_t d = 0; d < view.dim(); ++d) {
    if (view.size(d) > 1 && grad.stride(d) != view.stride(d)) return false;
  }
  return true;
}

}  // namespace

/// Takes what autograd or the host left in `.grad`.
void GradientStore::take(std::size_t index) {
  Slot& slot = slots_[index];
  const at::Tensor grad = grad_of(index);
  // A shown slot was already added in by autograd.
  const bool adds = slot.present && !slot.shown.defined();
  if (!grad.is_same(slot.view)) hold(index, grad, adds);
  show(index, grad);
  // After create_graph the host may differentiate `.grad`, so it keeps its history.
  slot.borrowed = slot.held.defined() && (adds || !grad.requires_grad());
  slot.present = slot.local = true;
  slot.clean = false;
}

void GradientStore::hold(std::size_t index, const at::Tensor& grad, bool adds) {
  Slot& slot = slots_[index];
  if (slot.held.defined()) gather();
  const c10::AutoGradMode no_grad(false);
  at::Tensor dense = grad.is_sparse() ? grad.to_dense() : grad;
  const auto dtype = slot.view.scalar_type();
  if ((dense.scalar_type() != slot.dtype && dense.scalar_type() != dtype) ||
      dense.sizes() != slot.view.sizes() || !is_laid_out_like(dense, slot.view)) {
    dense = laid_out(dense, slot.view, dtype);
  }
  // A view pins all of its storage, which the gradient before it may have paid for.
  const bool paid = !held_.empty() && slots_[held_.back()].held.defined() &&
                    slots_[held_.back()].held.is_alias_of(dense);
  slot.held_bytes = paid ? 0 : static_cast<std::int64_t>(dense.storage().nbytes());
  slot.held = std::move(dense);
  slot.adds = adds;
  held_bytes_ += slot.held_bytes;
  held_.push_back(index);
  streams_.note();
}

at::Tensor GradientStore::release(std::size_t index) {
  Slot& slot = slots_[index];
  held_bytes_ -= std::exchange(slot.held_bytes, 0);
  return std::exchange(slot.held, at::Tensor());
}

/// The slot's held gradient, if it has one, onto its values if it `keeps` them.
kernels::Flow GradientStore::flow_into(const Slot& slot, bool keeps) const {
  const auto type = kernels::type_of(slot.view.scalar_type());
  const bool holds = slot.held.defined();
  return {.from = holds ? slot.held.const_data_ptr() : nullptr,
          .onto = keeps ? slot.view.const_data_ptr() : nullptr,
          .to = slot.view.data_ptr(),
          .size = slot.view.numel(),
          .from_type = holds ? kernels::type_of(slot.held.scalar_type()) : type,
          .onto_type = type,
          .to_type = type};
}

void GradientStore::gather(const double* overwrite) {
  if (held_.empty()) return;
  streams_.join();
  std::vector<kernels::Flow> flows;
  std::vector<at::Tensor> sources;
  for (const std::size_t i : std::exchange(held_, {})) {
    const Slot& slot = slots_[i];
    if (!slot.held.defined()) continue;
    flows.push_back(flow_into(slot, slot.adds));
    streams_.borrow(sources.emplace_back(release(i)));
    if (slot.borrowed && grad_of(i).is_same(slot.shown)) show(i, slot.view);
  }
  kernels::blend(flows, {.overwrite = overwrite}, parameters_.device());
}

void GradientStore::gather_if_full(const double* overwrite) {
  if (held_bytes_ - options_.bucket_bytes > options_.bucket_bytes / 2) gather(overwrite);
}

void GradientStore::depart(const std::vector<std::size_t>& run, const at::Tensor& wire,
                           double divisor) {
  for (const std::size_t i : run) {
    const at::Tensor& grad = grad_of(i);
    if (is_late(i)) {
      hold(i, grad, true);
    } else if (grad.defined() && !grad.is_same(slots_[i].shown)) {
      // It came without our hook, because the host replaced that hook.
      take(i);
    }
  }
  streams_.join();
  const Slot& first = slots_[run.back()];
  const bool in_place = wire.is_alias_of(first.view);
  const auto wire_type = kernels::type_of(wire.scalar_type());
  const auto place = [&, start = static_cast<char*>(wire.data_ptr())](std::int64_t offset) {
    return start + (offset - first.offset) * wire.element_size();
  };
  std::vector<kernels::Flow> flows;
  flows.reserve(run.size());
  for (const std::size_t i : run) {
    const Slot& slot = slots_[i];
    const bool holds = slot.held.defined();
    if (in_place && slot.clean && !slot.present) continue;
    kernels::Flow flow = flow_into(slot, holds ? slot.adds : slot.present || slot.in_flight);
    flow.to = place(slot.offset);
    flow.to_type = wire_type;
    flows.push_back(flow);
    if (holds) streams_.borrow(slot.held);
    // The padding travels too.
    if (const std::int64_t gap = padded(flow.size) - flow.size; !in_place && i != run.front()) {
      flows.push_back({.to = place(slot.offset + flow.size), .size = gap, .to_type = wire_type});
    }
  }
  kernels::blend(flows, {.divisor = divisor}, parameters_.device());
  for (const std::size_t i : run) {
    release(i);
    hide(i);
    slots_[i].in_flight = true;
    slots_[i].clean = false;
  }
}

}  // namespace lockstep::detail
