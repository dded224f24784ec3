#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "task.h"

namespace lockstep::kernels {

/// The work of one pass, for any device: one task for each segment, empty ones included.
///
/// Each call replaces the last plan and reuses its memory. It throws UsageError for a segment that
/// breaks the contract in segment.h.
class Plan {
 public:
  const Plan& for_reading(std::span<const Segment> segments);
  const Plan& for_parts(std::span<const Segment> segments);
  const Plan& for_update(std::span<const Segment> segments, std::span<const Recipe> recipes);
  const Plan& for_recode(const Segment& segment, const Recoding& plain);
  const Plan& for_rescale(std::span<const Segment> segments);
  const Plan& for_blend(std::span<const Flow> flows);
  const Plan& for_copy(std::span<const Copy> copies);
  const Plan& for_checksums(std::span<const std::span<std::byte>> buffers);

  std::span<const Task> tasks() const { return {tasks_.data(), count_}; }
  std::int64_t chunks() const { return chunks_; }
  std::int64_t elements() const { return elements_; }
  /// These are an update's. It needs so many Squares, as a plan for parts does Partials.
  std::span<const Recipe> recipes() const { return recipes_; }
  std::int64_t sums() const { return sums_; }
  /// A bit for each variant that some task with elements has.
  std::uint64_t variants() const { return variants_; }

 private:
  void clear();
  Task& append(const Segment& segment, bool needs_source = true);
  void give_sums(Task& task);
  void check_forms(const Task& task) const;
  void require(bool condition, const char* fault) const {
    if (!condition) refuse(fault);
  }
  [[noreturn]] void refuse(const char* fault) const;

  std::vector<Task> tasks_;
  std::size_t count_ = 0;
  std::int64_t chunks_ = 0;
  std::int64_t elements_ = 0;
  std::span<const Recipe> recipes_;
  std::int64_t sums_ = 0;
  std::uint64_t variants_ = 0;
};

}  // namespace lockstep::kernels
