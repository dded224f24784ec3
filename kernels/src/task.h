#pragma once

#include <cstdint>

#include "math/update.h"

namespace lockstep::kernels {

/// Segments are cut into chunks of this many elements, the unit of work of a CPU thread and of a
/// CUDA block. Sums go chunk by chunk in a fixed order, whoever computes them.
constexpr std::int64_t kChunkSize = 16384;

/// A checked Segment, with its place among the others. A checksum's task counts bytes of `grad`.
struct Task {
  void* grad;
  void* weight;
  float* master;
  void* first;
  void* second;
  void* second_peak;
  std::int64_t size;
  std::int64_t first_chunk;
  std::int64_t first_element;
  Type grad_type;
  Type weight_type;
  Coefficients<double> coefficients;
};

/// Elements of one task.
struct Range {
  std::int64_t begin;
  std::int64_t end;
};

/// The elements of `task` that make up `chunk`, which is counted over all tasks.
LOCKSTEP_INLINE Range range_of(const Task& task, std::int64_t chunk) {
  const std::int64_t begin = (chunk - task.first_chunk) * kChunkSize;
  return {begin, task.size - begin < kChunkSize ? task.size : begin + kChunkSize};
}

}  // namespace lockstep::kernels
