#pragma once

#include <lockstep/training/detail/gradients/gradients.h>

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

/// What the host did to an averaged gradient. Other values are fingerprints of an edit.
enum Change : std::int64_t { kUnchanged = 0, kDropped = 1, kZeroed = 2, kFirstEdit = 3 };

/// The host may discard, zero, edit or replace a shown `.grad` without telling us, or step its
/// optimizer. This finds out, from each tensor's identity, its version and a fingerprint, and
/// brings the slots up to date. What follows from it is for the Step to decide.
class Auditor {
 public:
  struct Findings {
    /// No gradient is left, because the host dropped or zeroed them all.
    bool discarded = false;
    bool edited = false;
  };

  Auditor(const Parameters& parameters, const Layout& layout, Gradients& gradients,
          const Config& config);

  /// Notes these slots, or all, as they are shown now.
  void record(const Indices& indices);
  void record() { record(layout_.managed()); }
  /// Notes how much state the optimizers have as a backward starts.
  void record_optimizers();

  /// Final gradients are free to edit. `after_backward`: one was counted in this micro-batch.
  Findings inspect(bool is_final, bool after_backward);
  /// Takes in gradients that the host computed itself, as with autograd::grad. Returns whether
  /// they add to those that are not yet final. Those are multiplied by what `weigh` gives.
  bool take_assigned(bool is_final, const std::function<double()>& weigh);

  /// The first thing that was wrong. It is not thrown, so that all ranks can throw together.
  const std::string& problem() const { return problem_; }
  void complain(const std::string& problem);
  /// The host has shown that it may never call us again, so the problem cannot wait.
  bool urgent() const { return urgent_; }

  bool has_changes() const { return !changes_.empty(); }
  std::int64_t change(std::size_t index) const {
    return index < changes_.size() ? changes_[index] : kUnchanged;
  }
  void forget_changes() { changes_.clear(); }
  void next_micro_batch() { rewrites_ = 0; }
  void clear();

  /// Fingerprints cover every byte while this is on, and wait for the device.
  bool thorough = true;

 private:
  struct Record {
    std::int64_t version = 0;
    std::uint64_t print = 0;
    std::uint64_t weight_print = 0;
    /// A few, for some parameters in thorough steps.
    at::Tensor weights{};
  };
  enum class Part : std::uint8_t { gradient, weight };

  at::Tensor& grad_of(std::size_t index) const { return parameters_[index].tensor.mutable_grad(); }
  std::vector<std::uint64_t> fingerprints(const Indices& indices, Part part) const;
  bool is_kept(std::size_t index, bool is_final) const;
  bool weights_rewritten(const Indices& indices, std::size_t out_of) const;
  std::size_t optimizers_progress() const;
  void inspect_optimizers(const Indices& shown, bool is_final, bool after_backward);
  void record_sgd(const Indices& shown);
  void inspect_sgd(const Indices& shown, bool is_final);
  bool inspect_identity(std::size_t index, bool is_final);
  std::size_t inspect_values(const Indices& kept, Findings& findings);
  std::size_t inspect_placeholders(const Indices& kept);
  void note_zeroing(std::size_t index);
  void note_change(std::size_t index, std::int64_t change);

  const Parameters& parameters_;
  const Layout& layout_;
  Gradients& gradients_;
  const Config& config_;
  std::vector<Record> records_;
  /// For each parameter; empty while there is none.
  std::vector<std::int64_t> changes_;
  std::size_t optimizers_progress_ = 0;
  /// How often this micro-batch's host wrote the weights and then discarded the gradients.
  int rewrites_ = 0;
  bool urgent_ = false;
  std::string problem_;
};

}  // namespace lockstep::detail
