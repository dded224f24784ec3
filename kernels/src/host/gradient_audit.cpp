// Finds out what the host did to the gradients that it was shown. See Note [Gradient store].

#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/host_reads.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/text.h>

#include <algorithm>
#include <cstring>

namespace lockstep::detail {
namespace {

/// A few words from across a CPU tensor, and more while they are zero. Scaling changes them all.
std::uint64_t sample_print(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  const auto* bytes = static_cast<const char*>(tensor.const_data_ptr());
  const std::size_t width = std::min<std::size_t>(8, tensor.nbytes());
  const std::size_t span = tensor.nbytes() - width;
  Hash hash;
  bool found = false;
  for (std::size_t probe = 0; probe < 64 && (probe < 2 || !found); ++probe) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes + span * (probe * 37 % 64) / 63, width);
    found = found || word != 0;
    hash.add(word);
  }
  return hash.value();
}

/// Whether the host has left a shown gradient for the step to apply. Final ones are free to edit.
bool is_kept(const GradientStore::Slot& slot, const at::Tensor& grad, bool is_final) {
  return grad.defined() && (is_final || grad._version() == slot.version);
}

}  // namespace

std::vector<std::uint64_t> GradientStore::fingerprints(const std::vector<std::size_t>& indices,
                                                       Part part) const {
  std::vector<std::uint64_t> prints;
  std::vector<at::Tensor> tensors;
  for (const std::size_t i : indices) {
    const at::Tensor& tensor = part == Part::weight ? parameters_[i].tensor : slots_[i].view;
    if (thorough_) {
      tensors.push_back(tensor);
    } else if (tensor.is_cpu() && tensor.is_non_overlapping_and_dense()) {
      prints.push_back(sample_print(tensor));
    } else {
      // Reading a GPU would mean a wait. A gradient's version is kept apart, as that of `.grad`.
      prints.push_back(part == Part::weight ? tensor._version() : 0);
    }
  }
  if (!thorough_) return prints;
  const auto sums = kernels::host_checksums(std::move(tensors), parameters_.device());
  return {sums.begin(), sums.end()};
}

void GradientStore::seal(const std::vector<std::size_t>& indices) {
  if (final_) return;
  const auto prints = fingerprints(indices, Part::gradient);
  const auto weights = fingerprints(indices, Part::weight);
  for (std::size_t k = 0; k < indices.size(); ++k) {
    Slot& slot = slots_[indices[k]];
    slot.print = prints[k];
    slot.version = slot.shown._version();
    slot.weight_print = weights[k];
  }
}

void GradientStore::seal_all() {
  std::vector<std::size_t> shown;
  for (const std::size_t i : managed_) {
    if (slots_[i].shown.defined()) shown.push_back(i);
  }
  seal(shown);
}

void GradientStore::complain(const std::string& problem) {
  if (problem_.empty()) problem_ = problem;
}

void GradientStore::note_change(Slot& slot, std::int64_t change) {
  if (!slot.shared) return;
  slot.change = change;
  touched_ = true;
}

void GradientStore::forget_changes() {
  if (!std::exchange(touched_, false)) return;
  for (Slot& slot : slots_) slot.change = kUnchanged;
}

void GradientStore::audit() {
  const c10::AutoGradMode no_grad(false);
  end_plain_backward();
  audit_mirrors();
  audit_optimizers();
  audit_stateless_optimizers();
  std::size_t dropped = 0;
  const auto kept = audit_identities(dropped);
  if (final_) {
    // The host gave up on this step.
    if (dropped > 0 && kept.empty()) clear();
  } else if (const std::size_t zeroed = audit_values(kept);
             dropped + zeroed > 0 && zeroed == kept.size()) {
    tally_ = {};
    counted_unit_ = edited_ = false;
  }
  audit_assigned();
}

/// Handles discarded and replaced `.grad` tensors, and returns the slots that are still shown.
std::vector<std::size_t> GradientStore::audit_identities(std::size_t& dropped) {
  std::vector<std::size_t> kept;
  kept.reserve(managed_.size());
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    if (!slot.shown.defined()) continue;
    const at::Tensor grad = grad_of(i);
    if (!grad.defined()) {
      ++dropped;
      if (!final_) note_change(slot, kDropped);
      drop(i);
      continue;
    }
    kept.push_back(i);
    if (grad.is_same(gradient(i))) continue;
    if (grad.sizes() != slot.view.sizes()) {
      complain(c10::str("the gradient of '", parameters_[i].name, "' was replaced by one of shape ",
                        grad.sizes(), "; it must have shape ", slot.view.sizes()));
      continue;
    }
    gradient(i).copy_(grad.is_sparse() ? grad.to_dense() : grad);
    if (!grad.is_same(slot.shown)) {
      show(i, gradient(i));
      slot.version = -1;
    }
  }
  return kept;
}

std::size_t GradientStore::count_optimizer_entries() const {
  std::size_t count = 0;
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    count += optimizer.state().size();
  }
  return count;
}

bool GradientStore::weights_rewritten(const std::vector<std::size_t>& indices,
                                      std::size_t out_of) const {
  const auto prints = fingerprints(indices, Part::weight);
  std::size_t changed = 0;
  for (std::size_t k = 0; k < indices.size(); ++k) {
    changed += prints[k] != slots_[indices[k]].weight_print ? 1 : 0;
  }
  return 2 * changed > out_of;
}

/// Looks for an optimizer.step() that was left in the loop. Writing the weights after a backward is
/// no proof of one, since sharpness-aware methods do that. New optimizer state as well is, and so
/// is a host that never gets to our step.
void GradientStore::audit_optimizers() {
  constexpr int kMostRewrites = 8;
  const bool grew = counted_unit_ && count_optimizer_entries() > optimizer_entries_;
  std::size_t shown = 0;
  std::vector<std::size_t> kept;
  std::vector<std::size_t> spent;
  for (const std::size_t i : managed_) {
    const Slot& slot = slots_[i];
    if (!slot.shown.defined()) continue;
    ++shown;
    if (is_kept(slot, grad_of(i), final_)) {
      if (grew) kept.push_back(i);
    } else if (!final_ &&
               (options_.scaled || options_.masters || (slot.local && options_.ranks > 1))) {
      spent.push_back(i);
    }
  }
  if (weights_rewritten(spent, shown) && (grew || ++rewrites_ > kMostRewrites)) {
    urgent_ = true;
    complain(
        "the optimizer's own step() ran on gradients that were not final, or on half weights "
        "without their masters; call step() on the plugin, or hand the trainer "
        "plugin.as_optimizer()");
  }
  // Half weights may hardly move, so one is enough here.
  if (weights_rewritten(kept, 0)) {
    complain(
        "the optimizer's own step() ran on gradients that are about to be applied again; remove "
        "it, since step() on the plugin takes its place");
  }
}

/// These leave no proof of their step, so they only get a warning.
void GradientStore::audit_stateless_optimizers() {
  if (!counted_unit_ || !thorough_) return;
  const Optimizers& optimizers = parameters_.optimizers();
  for (int o = 0; o < std::ssize(optimizers) && !logged_rewrite_; ++o) {
    if (!keeps_no_state(optimizers[o])) continue;
    std::vector<std::size_t> kept;
    for (const std::size_t i : managed_) {
      const Slot& slot = slots_[i];
      if (parameters_[i].optimizer != o || !slot.shown.defined()) continue;
      if (is_kept(slot, grad_of(i), final_)) kept.push_back(i);
    }
    if (!weights_rewritten(kept, kept.size())) continue;
    logged_rewrite_ = true;
    options_.log(
        "the weights changed between backward and step; if the loop still calls the optimizer's "
        "own step(), each gradient is applied twice, so remove that call");
  }
}

/// A gradient that was replaced or reset on a master counts as that of its parameter.
void GradientStore::audit_mirrors() {
  for (const std::size_t i : managed_) {
    const Slot& slot = slots_[i];
    if (slot.mirror.defined() && !slot.mirror.mutable_grad().is_same(slot.shown)) {
      grad_of(i) = slot.mirror.mutable_grad();
    }
  }
}

/// Handles changed values, and returns how many slots the host zeroed.
std::size_t GradientStore::audit_values(const std::vector<std::size_t>& kept) {
  const auto prints = fingerprints(kept, Part::gradient);
  std::size_t zeroed = 0;
  std::vector<std::size_t> changed;
  std::vector<at::Tensor> values;
  for (std::size_t k = 0; k < kept.size(); ++k) {
    Slot& slot = slots_[kept[k]];
    if (prints[k] == slot.print && slot.shown._version() == slot.version) {
      // What the host zeroed earlier does not keep the tally alive.
      if (slot.clean) ++zeroed;
      continue;
    }
    slot.print = prints[k];
    slot.version = slot.shown._version();
    changed.push_back(kept[k]);
    values.push_back(slot.view);
  }
  const auto zeros = kernels::host_zeros(values);
  for (std::size_t k = 0; k < changed.size(); ++k) {
    Slot& slot = slots_[changed[k]];
    if (zeros[k]) {
      ++zeroed;
      slot.clean = true;
      note_change(slot, kZeroed);
      continue;
    }
    slot.clean = false;
    if (options_.scaled || (slot.local && options_.ranks > 1)) {
      complain(c10::str("the gradient of '", parameters_[changed[k]].name,
                        "' was edited while it was ",
                        options_.scaled ? "still loss-scaled" : "not yet averaged over ranks",
                        "; call finalize_gradients() before clip_grad_norm_ or any other edit, or "
                        "clip with the max_grad_norm option"));
    }
    edited_ = true;
    note_change(slot, kFirstEdit + static_cast<std::int64_t>(slot.print >> 2));
  }
  return zeroed;
}

/// Takes in gradients that the host computed itself, as with autograd::grad, and assigned.
void GradientStore::audit_assigned() {
  std::vector<std::size_t> assigned;
  for (const std::size_t i : managed_) {
    Slot& slot = slots_[i];
    const at::Tensor grad = grad_of(i);
    if (slot.shown.defined() || !grad.defined()) continue;
    if (grad.sizes() != slot.view.sizes() || (options_.scaled && !final_)) {
      complain(c10::str("'", parameters_[i].name, "' was assigned a gradient ",
                        grad.sizes() != slot.view.sizes()
                            ? "of another shape; assign one of the parameter's shape"
                            : "while loss scaling is on; call finalize_gradients() first"));
    } else if (final_) {
      show(i, gradient(i).copy_(grad.is_sparse() ? grad.to_dense() : grad));
      slot.present = true;
      slot.clean = false;
    } else {
      take(i);
      assigned.push_back(i);
    }
  }
  if (assigned.empty()) return;
  gather();
  show_all();
  seal(assigned);
  // Beside a counted backward it is one more term of that loss.
  if (!counted_unit_) count_backward(std::nullopt);
}

}  // namespace lockstep::detail
