// The slots' part in a captured backward, whose launches run again without autograd's hooks.

#include <c10/util/ScopeExit.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/gradients.h>

namespace lockstep::detail {

struct Gradients::Recording {
  const double* overwrite;
  std::vector<bool> reached;
};

Indices Gradients::record(const Pass& pass, const double* overwrite) {
  const Indices& managed = layout_.managed();
  gather();
  streams_.clear();
  std::vector<at::Tensor> set_aside;
  set_aside.reserve(managed.size());
  for (const std::size_t i : managed) set_aside.push_back(std::exchange(grad_of(i), {}));
  Recording recording{overwrite, std::vector<bool>(slots_.size())};
  recording_ = &recording;
  const auto restore = c10::make_scope_exit([&] {
    recording_ = nullptr;
    streams_.clear();
    for (const std::size_t i : std::exchange(holding_, {})) release(i);
    for (std::size_t k = 0; k < managed.size(); ++k) grad_of(managed[k]) = set_aside[k];
  });
  run_pass(pass);
  gather(overwrite);
  Indices reached;
  std::ranges::copy_if(managed, std::back_inserter(reached),
                       [&](std::size_t i) { return recording.reached[i]; });
  return reached;
}

void Gradients::record_gradient(std::size_t index) {
  const at::Tensor grad = std::exchange(grad_of(index), {});
  if (!grad.defined()) return;
  // A second gradient, from a nested backward, is added whatever the flag says.
  const bool again = recording_->reached[index];
  recording_->reached[index] = true;
  if (again) gather(recording_->overwrite);
  hold(index, grad, true);
  again ? gather() : gather_if_full(recording_->overwrite);
}

void Gradients::replay(const std::function<Indices(bool overwrite)>& launch) {
  const Indices& managed = layout_.managed();
  streams_.clear();
  streams_.note();
  received_ = true;
  const bool adds = std::ranges::any_of(managed, [&](auto i) { return slots_[i].present(); });
  // The launches then add to every slot.
  std::vector<kernels::Flow> zeroed;
  for (const std::size_t i : managed) {
    if (adds && !slots_[i].present() && !std::exchange(slots_[i].all_zero, true)) {
      zeroed.push_back(flow_into(i, false));
    }
  }
  kernels::blend(zeroed, {}, parameters_.device());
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
