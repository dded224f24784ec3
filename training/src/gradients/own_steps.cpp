// How the Auditor finds an optimizer.step() that was left in the loop.

#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/gradients/auditor.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <torch/optim/sgd.h>

namespace lockstep::detail {
namespace {

constexpr const char* kAppliedTwice =
    "the optimizer's own step() ran on gradients that are about to be applied again; remove it, "
    "since step() on the plugin takes its place";

/// Null unless the parameter is under SGD without momentum.
const torch::optim::SGDOptions* plain_sgd(const Parameters& parameters, std::size_t index) {
  const NamedTensor& entry = parameters[index];
  if (entry.optimizer < 0 || entry.groups.size() != 1) return nullptr;
  const auto& groups = parameters.optimizers()[entry.optimizer].get().param_groups();
  if (entry.groups[0] >= groups.size()) return nullptr;
  const auto* sgd =
      dynamic_cast<const torch::optim::SGDOptions*>(&groups[entry.groups[0]].options());
  return sgd != nullptr && sgd->momentum() == 0 ? sgd : nullptr;
}

/// The first elements in memory, as the host reads them.
at::Tensor start_of(const at::Tensor& dense) {
  return dense.variable_data()
      .as_strided({std::min<std::int64_t>(dense.numel(), 256)}, {1})
      .clone();
}

}  // namespace

/// Whether the host has left a shown gradient for the step to apply.
bool Auditor::is_kept(std::size_t index, bool is_final) const {
  const at::Tensor& grad = grad_of(index);
  return grad.defined() && (is_final || version_of(grad) == records_[index].version);
}

std::size_t Auditor::optimizers_progress() const {
  std::size_t count = 0;
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    count += optimizer.state().size();
    // An optimizer that has all of its state already counts its steps there.
    int probes = 4;
    for (auto entry = optimizer.state().begin(); entry != optimizer.state().end() && probes-- > 0;
         ++entry) {
      if (const auto contents = entry->second ? open_state(*entry->second) : std::nullopt)
        count += contents->step;
    }
  }
  return count;
}

bool Auditor::weights_rewritten(const Indices& indices, std::size_t out_of) const {
  const auto prints = fingerprints(indices, Part::weight);
  std::size_t changed = 0;
  for (std::size_t k = 0; k < indices.size(); ++k) {
    changed += prints[k] != records_[indices[k]].weight_print ? 1 : 0;
  }
  return 2 * changed > out_of;
}

/// Looks for an optimizer.step() that was left in the loop. Writing the weights after a backward is
/// no proof of one, since sharpness-aware methods do that. New optimizer state or a higher step
/// count as well is, and so is a host that never gets to our step.
void Auditor::inspect_optimizers(const Indices& shown, bool is_final, bool after_backward) {
  constexpr int kMostRewrites = 8;
  const bool grew = after_backward && optimizers_progress() > optimizers_progress_;
  Indices kept;
  Indices spent;
  for (const std::size_t i : shown) {
    const bool unfit = !is_final && (config_.scaled || config_.masters ||
                                     (gradients_.slot(i).has_local() && config_.ranks > 1));
    if (grew && is_kept(i, is_final)) kept.push_back(i);
    if (unfit && !is_kept(i, is_final)) spent.push_back(i);
  }
  if (weights_rewritten(spent, shown.size()) && (grew || ++rewrites_ > kMostRewrites)) {
    urgent_ = true;
    complain(
        "the optimizer's own step() ran on gradients that were not final, or on half weights "
        "without their masters; call step() on the plugin, or hand the trainer "
        "plugin.as_optimizer()");
  }
  // Half weights may hardly move, so one is enough here.
  if (weights_rewritten(kept, 0)) complain(kAppliedTwice);
}

void Auditor::record_sgd(const Indices& shown) {
  constexpr std::size_t kMostProbes = 8;
  // Spread out, since some layers' gradients may be zero at first.
  for (std::size_t k = 0; k < shown.size(); k += (shown.size() + kMostProbes - 1) / kMostProbes) {
    if (plain_sgd(parameters_, shown[k]) != nullptr)
      records_[shown[k]].weights = start_of(parameters_[shown[k]].tensor);
  }
}

/// Without momentum, SGD leaves no state. Its proof is that a weight is just where its step leads.
void Auditor::inspect_sgd(const Indices& shown, bool is_final) {
  for (const std::size_t i : shown) {
    const at::Tensor& before = records_[i].weights;
    const auto* sgd = before.defined() ? plain_sgd(parameters_, i) : nullptr;
    if (sgd == nullptr || !is_kept(i, is_final) || !weights_rewritten({i}, 0)) continue;
    const at::Tensor slope = start_of(gradients_[i]).add(before, sgd->weight_decay());
    const at::Tensor stepped = before.add(slope, -sgd->lr()).to(before.scalar_type());
    const auto from = [&](const at::Tensor& other) {
      return (stepped - other).abs().sum().item<double>();
    };
    if (from(start_of(parameters_[i].tensor)) < 1e-3 * from(before)) return complain(kAppliedTwice);
  }
}

}  // namespace lockstep::detail
