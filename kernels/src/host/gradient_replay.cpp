// The store's part in a captured backward, whose launches run again without autograd's hooks.

#include <c10/util/ScopeExit.h>
#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/passes.h>

namespace lockstep::detail {

struct GradientStore::Recording {
  const double* overwrite;
  std::vector<bool> reached;
};

std::vector<std::size_t> GradientStore::record(const BackwardPass& pass, const double* overwrite) {
  gather();
  streams_.clear();
  std::vector<at::Tensor> set_aside;
  set_aside.reserve(managed_.size());
  for (const std::size_t i : managed_) set_aside.push_back(std::exchange(grad_of(i), {}));
  Recording recording{overwrite, std::vector<bool>(slots_.size())};
  recording_ = &recording;
  const auto restore = c10::make_scope_exit([&] {
    recording_ = nullptr;
    streams_.clear();
    for (const std::size_t i : std::exchange(held_, {})) release(i);
    for (std::size_t k = 0; k < managed_.size(); ++k) grad_of(managed_[k]) = set_aside[k];
  });
  run_pass(pass);
  gather(overwrite);
  std::vector<std::size_t> reached;
  std::ranges::copy_if(managed_, std::back_inserter(reached),
                       [&](std::size_t i) { return recording.reached[i]; });
  return reached;
}

void GradientStore::record_gradient(std::size_t index) {
  const at::Tensor grad = std::exchange(grad_of(index), {});
  if (!grad.defined()) return;
  // A second gradient, from a nested backward, is added whatever the flag says.
  const bool again = recording_->reached[index];
  recording_->reached[index] = true;
  if (again) gather(recording_->overwrite);
  hold(index, grad, true);
  again ? gather() : gather_if_full(recording_->overwrite);
}

/// Lets a replay add to every slot.
void GradientStore::zero_absent() {
  std::vector<kernels::Flow> flows;
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    if (!slot.present && !std::exchange(slot.clean, true)) flows.push_back(flow_into(slot, false));
  }
  kernels::blend(flows, {}, parameters_.device());
}

void GradientStore::replay(const BackwardPass& pass) {
  const auto samples = pass.options.samples;
  const bool adds = std::ranges::any_of(managed_, [&](auto i) { return slots_[i].present; });
  if (adds) zero_absent();
  try {
    for (const std::size_t i :
         pass.replay(samples ? static_cast<double>(*samples) / reference_ : 1, !adds)) {
      slots_[i].present = slots_[i].local = true;
      slots_[i].clean = false;
      show(i, slots_[i].view);
    }
  } catch (...) {
    for (Slot& slot : slots_) slot.clean = false;
    throw;
  }
}

}  // namespace lockstep::detail
