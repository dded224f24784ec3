#pragma once

// Note [Replacement]
//
// A tensor takes another's place when a model lists it under that one's name, or when an optimizer
// has it at that one's position and no model knows it. It inherits the name and the index, so the
// layout is that of a run which resumes with it. Each part of a plugin remembers the revision that
// it was built for, and rebuilds its share: first the Updater, which may change the tensor's type,
// and then the Gradients.

#include <lockstep/training/detail/model_scan.h>

#include <unordered_map>
#include <unordered_set>

namespace lockstep::detail {

/// The host's parameters and buffers, each once. Parameters' indices never change: what appears
/// later is appended.
class Parameters {
 public:
  /// Throws UsageError for what cannot be trained.
  Parameters(Models models, Optimizers optimizers);

  /// Takes in changes to the optimizers' groups, to shapes and to scripts. Cheap when there are
  /// none.
  void refresh();
  /// The same, but only if a parameter was replaced; returns whether one was. `thorough` also finds
  /// those of which the optimizers show nothing.
  bool take_replacements(bool thorough);
  /// A copy that also has what was registered in the models since the groups last changed.
  Parameters rescanned() const;
  /// Whether that would be no different. It takes a third of the time.
  bool is_current() const;
  /// The caller has given this parameter other data.
  void revise(std::size_t index, NamedTensor::History history);
  /// The tensor that this one displaced is still in use. The next refresh gives it its name back.
  void reinstate(std::size_t index);

  std::size_t size() const { return parameters_.size(); }
  const NamedTensor& operator[](std::size_t index) const { return parameters_[index]; }
  const std::vector<NamedTensor>& parameters() const { return parameters_; }
  /// The indices of those that have not gone.
  std::vector<std::size_t> present() const;
  std::optional<std::size_t> index_of(const at::Tensor& tensor) const;
  /// Whether its model has given its name to another tensor, while an optimizer still has it.
  bool is_orphan(std::size_t index) const;
  const std::vector<NamedTensor>& buffers() const { return buffers_; }
  /// Without bare tensors.
  const Models& models() const { return models_; }
  const Optimizers& optimizers() const { return optimizers_; }
  c10::Device device() const { return device_; }
  /// Covers which parameter is in which group.
  std::uint64_t grouping_hash() const { return grouping_hash_; }
  /// Grows with any parameter's revision, and when a name passes to another tensor.
  std::int64_t revision() const { return revision_; }

 private:
  using Keys = std::unordered_set<const void*>;

  std::vector<std::int64_t> outline() const;
  void check_entry(const NamedTensor& entry) const;
  void check_names() const;
  void check_pairing() const;
  void check_overlap() const;

  void rescan();
  std::size_t append(NamedTensor entry);
  void replace(std::size_t index, const at::Tensor& tensor);
  std::vector<bool> match_names(std::vector<NamedTensor> listed, const Keys& optimized);
  void match_positions(const Keys& optimized);
  void release_unlisted(const std::vector<bool>& seen, const Keys& optimized);
  void assign_groups();

  Models models_;
  Optimizers optimizers_;
  c10::Device device_ = c10::kCPU;
  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  std::vector<std::function<const void*()>> attributes_;
  /// Of each parameter's tensor, and of any that it displaced.
  std::unordered_map<const void*, std::size_t> index_;
  /// For each optimizer, group and position, a parameter's index.
  std::vector<std::vector<std::vector<std::size_t>>> positions_;
  std::vector<std::int64_t> outline_;
  std::uint64_t scan_hash_ = 0;
  std::uint64_t grouping_hash_ = 0;
  std::int64_t revision_ = 0;
};

/// The name of a tensor that only an optimizer has.
inline std::string extra_name(std::size_t index) {
  return "extra_parameter_" + std::to_string(index);
}

}  // namespace lockstep::detail
