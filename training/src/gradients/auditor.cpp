#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/cpu_reads.h>
#include <lockstep/training/detail/gradients/auditor.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace lockstep::detail {
namespace {

/// A few words from across a CPU tensor, and more while they are zero. Scaling changes them all.
std::uint64_t sample_print(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  const auto* bytes = reinterpret_cast<const char*>(address_of(tensor));
  const std::size_t width = std::min<std::size_t>(8, tensor.nbytes());
  const std::size_t span = tensor.nbytes() - width;
  std::uint64_t print = 0;
  bool found = false;
  for (std::size_t probe = 0; probe < 64 && (probe < 2 || !found); ++probe) {
    const char* place = bytes + span * (probe * 37 % 64) / 63;
    std::uint64_t word = 0;
    // A constant length needs no call.
    width == sizeof word ? std::memcpy(&word, place, sizeof word)
                         : std::memcpy(&word, place, width);
    found = found || word != 0;
    // One-to-one in each word. A real hash would take longer than the reads.
    print = (std::rotl(print, 29) ^ word) * 0x9E3779B97F4A7C15ULL;
  }
  return print;
}

at::Tensor as_dense(const at::Tensor& grad) {
  return grad.is_sparse() ? grad.to_dense() : grad;
}

}  // namespace

Auditor::Auditor(const Parameters& parameters, const Layout& layout, Gradients& gradients,
                 const Config& config)
    : parameters_(parameters), layout_(layout), gradients_(gradients), config_(config) {}

std::vector<std::uint64_t> Auditor::fingerprints(const Indices& indices, Part part) const {
  std::vector<std::uint64_t> prints;
  std::vector<at::Tensor> tensors;
  prints.reserve(indices.size());
  for (const std::size_t i : indices) {
    const at::Tensor& tensor =
        part == Part::weight ? parameters_[i].tensor : gradients_.slot(i).view;
    if (thorough) {
      tensors.push_back(tensor);
    } else if (tensor.is_cpu() && tensor.is_non_overlapping_and_dense()) {
      prints.push_back(sample_print(tensor));
    } else {
      // Reading a GPU would mean a wait. A gradient's version is kept apart, as that of `.grad`.
      prints.push_back(part == Part::weight ? version_of(tensor) : 0);
    }
  }
  if (!thorough) return prints;
  const auto sums = kernels::read_checksums(std::move(tensors), parameters_.device());
  return {sums.begin(), sums.end()};
}

void Auditor::record(const Indices& indices) {
  records_.resize(parameters_.size());
  Indices shown;
  std::ranges::copy_if(indices, std::back_inserter(shown), [&](std::size_t i) {
    return gradients_.slot(i).shown.defined() && !gradients_.is_in_parts(i);
  });
  const auto prints = fingerprints(shown, Part::gradient);
  const auto weights = fingerprints(shown, Part::weight);
  for (std::size_t k = 0; k < shown.size(); ++k) {
    records_[shown[k]] = {version_of(gradients_.slot(shown[k]).shown), prints[k], weights[k]};
  }
  if (thorough) record_sgd(shown);
}

void Auditor::record_optimizers() {
  optimizers_progress_ = optimizers_progress();
}

void Auditor::complain(const std::string& problem) {
  if (problem_.empty()) problem_ = problem;
}

void Auditor::note_change(std::size_t index, std::int64_t change) {
  if (!gradients_.slot(index).has_average()) return;
  changes_.resize(parameters_.size());
  changes_[index] = change;
}

void Auditor::clear() {
  changes_.clear();
  problem_.clear();
  rewrites_ = 0;
  urgent_ = false;
}

Auditor::Findings Auditor::inspect(bool is_final, bool after_backward) {
  const c10::AutoGradMode no_grad(false);
  records_.resize(parameters_.size());
  Indices shown;
  Indices in_parts;
  shown.reserve(layout_.managed().size());
  for (const std::size_t i : layout_.managed()) {
    const Gradients::Slot& slot = gradients_.slot(i);
    // A gradient that was replaced or reset on a master counts as that of its parameter.
    if (slot.mirror.defined() && !slot.mirror.mutable_grad().is_same(slot.shown)) {
      grad_of(i) = slot.mirror.mutable_grad();
    }
    if (slot.shown.defined()) (gradients_.is_in_parts(i) ? in_parts : shown).push_back(i);
  }
  inspect_optimizers(shown, is_final, after_backward);
  if (after_backward && thorough) inspect_sgd(shown, is_final);

  const auto is_dropped = [&](std::size_t i) { return !inspect_identity(i, is_final); };
  const std::size_t dropped =
      std::erase_if(shown, is_dropped) + std::erase_if(in_parts, is_dropped);
  Findings findings;
  const std::size_t zeroed =
      is_final ? 0 : inspect_values(shown, findings) + inspect_placeholders(in_parts);
  findings.discarded = dropped + zeroed > 0 && zeroed == shown.size() + in_parts.size();
  return findings;
}

/// Returns how many the host zeroed.
std::size_t Auditor::inspect_placeholders(const Indices& kept) {
  return std::ranges::count_if(kept, [&](std::size_t i) {
    if (gradients_.take_zeroing(i)) note_zeroing(i);
    return gradients_.slot(i).all_zero;
  });
}

void Auditor::note_zeroing(std::size_t index) {
  if (layout_.folds() && gradients_.slot(index).has_average()) gradients_.slot(index).part.zero_();
  gradients_.set_all_zero(index, true);
  note_change(index, kZeroed);
}

/// Handles a discarded or replaced `.grad`, and returns whether the slot is still shown.
bool Auditor::inspect_identity(std::size_t index, bool is_final) {
  const at::Tensor& grad = grad_of(index);
  const at::Tensor& ours = gradients_[index];
  if (!grad.defined()) {
    if (!is_final) note_change(index, kDropped);
    gradients_.drop(index);
    return false;
  }
  if (grad.is_same(ours)) return true;
  if (grad.sizes() != ours.sizes()) {
    complain(c10::str("the gradient of '", parameters_[index].name,
                      "' was replaced by one of shape ", grad.sizes(), "; it must have shape ",
                      ours.sizes()));
    return true;
  }
  ours.copy_(as_dense(grad));
  if (!grad.is_same(gradients_.slot(index).shown)) {
    gradients_.show_written(index);
    records_[index].version = -1;
  }
  return true;
}

/// Handles changed values, and returns how many slots the host zeroed.
std::size_t Auditor::inspect_values(const Indices& kept, Findings& findings) {
  const auto prints = fingerprints(kept, Part::gradient);
  std::size_t zeroed = 0;
  Indices changed;
  std::vector<at::Tensor> values;
  for (std::size_t k = 0; k < kept.size(); ++k) {
    const Gradients::Slot& slot = gradients_.slot(kept[k]);
    Record& record = records_[kept[k]];
    if (prints[k] == record.print && version_of(slot.shown) == record.version) {
      // What the host zeroed earlier is as good as gone.
      if (slot.all_zero) ++zeroed;
      continue;
    }
    record.print = prints[k];
    record.version = version_of(slot.shown);
    changed.push_back(kept[k]);
    values.push_back(slot.view);
  }
  const auto zeros = kernels::read_zeros(values);
  for (std::size_t k = 0; k < changed.size(); ++k) {
    const std::size_t i = changed[k];
    if (zeros[k]) {
      ++zeroed;
      note_zeroing(i);
      continue;
    }
    gradients_.set_all_zero(i, false);
    const bool has_others = config_.ranks > 1 || config_.options.shares > 0;
    if (config_.scaled || (gradients_.slot(i).has_local() && has_others)) {
      complain(c10::str("the gradient of '", parameters_[i].name, "' was edited while it was ",
                        config_.scaled ? "still loss-scaled" : "not yet averaged over ranks",
                        "; call finalize_gradients() before clip_grad_norm_ or any other edit, or "
                        "clip with the max_grad_norm option"));
    }
    findings.edited = true;
    note_change(i, kFirstEdit + static_cast<std::int64_t>(records_[i].print >> 2));
  }
  return zeroed;
}

bool Auditor::take_assigned(bool is_final, const std::function<double()>& weigh) {
  const c10::AutoGradMode no_grad(false);
  Indices assigned;
  for (const std::size_t i : layout_.managed()) {
    if (gradients_.slot(i).shown.defined() || !grad_of(i).defined()) continue;
    const bool fits = grad_of(i).sizes() == gradients_[i].sizes();
    if (!fits || (config_.scaled && !is_final)) {
      complain(c10::str("'", parameters_[i].name, "' was assigned a gradient ",
                        fits ? "while loss scaling is on; call finalize_gradients() first"
                             : "of another shape; assign one of the parameter's shape"));
    } else if (is_final) {
      gradients_[i].copy_(as_dense(grad_of(i)));
      gradients_.show_written(i);
    } else {
      assigned.push_back(i);
    }
  }
  if (assigned.empty()) return false;
  if (const double weight = weigh(); weight != 1) {
    for (const std::size_t i : assigned) grad_of(i) = grad_of(i) * weight;
  }
  gradients_.take_assigned(assigned);
  record(gradients_.show_all());
  record(assigned);
  return true;
}

}  // namespace lockstep::detail
