#pragma once

// Note [Frozen weights]
//
// The host may move a weight that no optimizer trains by small amounts, as a teacher follows its
// student. In a half tensor those round away. So at O2 a frozen weight becomes fp32, on all ranks,
// at the end of the step that finds a write to it. Only the writes before that are rounded. A
// weight that has never had a gradient counts as frozen.
//
// Operators leave a trace on the tensor. A write through data() shows only in a checksum, which is
// read a step after it is queued so that nothing waits for it.

#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/host_copy.h>

namespace lockstep::amp::detail {

class FrozenWatch {
 public:
  FrozenWatch(const Config& config, Workspace& work, const Weights& weights)
      : config_(config),
        parameters_(work.parameters),
        gradients_(work.gradients),
        weights_(weights) {}

  /// Finds the writes so far. Those before a run's first update are its initialisation.
  void look();
  /// Before each update. Queues checksums, when they are due.
  void probe();
  /// Passes over what has been written since the last look().
  void restart();
  /// The same after a load of a run that had taken that many steps, and had found these.
  void resume(std::int64_t steps, const Indices& written);

  /// As of the last look() and probe().
  bool watches(std::size_t index) const { return entries_.contains(index); }
  const std::set<std::size_t>& written() const { return written_; }
  void clear() { written_.clear(); }

 private:
  struct Entry {
    std::uint64_t stamp = 0;
    std::optional<std::int64_t> checksum{};
  };

  void read_probe();

  const Config& config_;
  const Parameters& parameters_;
  const Gradients& gradients_;
  const Weights& weights_;
  /// By index, the frozen half weights.
  std::map<std::size_t, Entry> entries_;
  std::set<std::size_t> written_;
  std::vector<bool> had_gradient_;
  std::optional<lockstep::detail::HostCopy> probe_;
  Indices probed_;
  std::int64_t updates_ = 0;
  bool started_ = false;
};

}  // namespace lockstep::amp::detail
