#pragma once

// Note [Replacement]
//
// A tensor takes another's place when a model lists it under that one's name, or when an optimizer
// has it at that one's position and no model knows it. It inherits the name and the index, so the
// layout is that of a run which resumes with it. The scan reports it in its ChangeSet, from which
// Workspace::refresh() has each owner rebuild its share.

#include <lockstep/training/detail/model/model_scan.h>

#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>

namespace lockstep::detail {

/// What the host has done to its parameters, and their owners have yet to follow.
struct ChangeSet {
  /// Another tensor, or another shape.
  std::set<std::size_t> replaced;
  /// Other memory, another type or other strides; and whether that happened in a forward.
  std::map<std::size_t, bool> moved;
  /// Each rank's forward sees its own batch, so the replicas may now differ.
  bool written_in_forward = false;
};

/// How far a scan looks. Each also takes in what the first does.
enum class Look : std::uint8_t {
  /// At the known tensors' memory and versions.
  tensors,
  /// For replacements that the optimizers show, and for all. One rank may do that alone, so these
  /// two take in nothing unless there is one, and leave what they would refuse to the next two.
  replacements,
  all_replacements,
  /// For changes to the optimizers' groups, to shapes and to scripts. Cheap when there are none.
  optimizers,
  /// Also for what was registered in the models.
  models
};

/// The host's parameters and buffers, each once. Parameters' indices never change: what appears
/// later is appended.
class Parameters {
 public:
  /// Throws UsageError for what cannot be trained.
  Parameters(Models models, Optimizers optimizers);
  Parameters(const Parameters&) = default;
  Parameters(Parameters&&) = default;
  ~Parameters() = default;

  /// The one place that finds out what the host has done. It adds to the changes that it returns,
  /// and the caller takes out those that it has dealt with. A refusal leaves no trace, so that the
  /// host can undo its change and go on.
  ChangeSet& scan(Look look, bool counts_writes = true);
  ChangeSet& changes() { return changes_; }
  /// How many precision scopes are open. One whose end goes unheard lasts until the step.
  int open_forwards = 0;
  /// How many writes and moves scans have found. A write through data() shows only with a master.
  std::uint64_t host_writes() const { return host_writes_; }

  /// The one way in which Lockstep gives a parameter, with any master, other values.
  void write(std::size_t index, const at::Tensor& value);
  /// The same for a run of a dense one, in memory order.
  void write(std::size_t index, std::int64_t first, const at::Tensor& run);
  /// For its kernels, transfers and casts: what has just happened to this one is not the host's.
  void note_own_write(std::size_t index);

  /// A copy after a scan of the models, for a call that must change nothing.
  Parameters rescanned() const;
  /// Whether that would be no different. It takes a third of the time.
  bool is_current() const;

  /// The caller has given this parameter other data.
  void revise(std::size_t index, NamedTensor::History history);
  /// The tensor that this one displaced is still in use. The next scan gives it its name back.
  void reinstate(std::size_t index);

  std::size_t size() const { return parameters_.size(); }
  const NamedTensor& operator[](std::size_t index) const { return parameters_[index]; }
  const std::vector<NamedTensor>& parameters() const { return parameters_; }
  Indices all() const;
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

  Parameters& operator=(Parameters&&) = default;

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
  ChangeSet changes_;
  std::uint64_t host_writes_ = 0;
};

/// Passes `use` the values that all replicas must share, in batches that take little memory:
/// a parameter's master in fp32 if that is whole, and else the parameter itself.
void for_precise_values(
    const Parameters& parameters, const Indices& indices,
    const std::function<void(const Indices&, const std::vector<at::Tensor>&)>& use);

/// The name of a tensor that only an optimizer has.
inline std::string extra_name(std::size_t index) {
  return "extra_parameter_" + std::to_string(index);
}

}  // namespace lockstep::detail
