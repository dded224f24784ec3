#pragma once

#include <cstdint>

#include "math/blend.h"

namespace lockstep::kernels {

/// Segments are cut into chunks of this many elements, the unit of work of a CPU thread and of a
/// CUDA block. Sums go chunk by chunk in a fixed order, whoever computes them.
constexpr std::int64_t kChunkSize = 16384;

LOCKSTEP_INLINE std::int64_t chunks_in(std::int64_t elements) {
  return (elements + kChunkSize - 1) / kChunkSize;
}

/// A checked Segment, with its place among the others. A Flow or a Copy goes from `grad` to
/// `weight`, and a Flow's `onto` is `first`. A checksum and a Copy count bytes.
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
  Type onto_type;
  /// Set only for an update.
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

/// A task for pass 2 in its own types. As a local copy it is not reloaded after each store.
template <class Weight, class Grad>
struct Operands {
  const Grad* grad;
  Weight* weight;
  float* master;
  Real<Weight>* first;
  Real<Weight>* second;
  Real<Weight>* second_peak;
  Rescaling<Real<Weight>> rescaling;
  Coefficients<Real<Weight>> coefficients;
};

template <class Weight, class Grad>
LOCKSTEP_INLINE Operands<Weight, Grad> operands_of(const Task& task, double multiplier,
                                                   double clip_value) {
  using T = Real<Weight>;
  return {static_cast<const Grad*>(task.grad),
          static_cast<Weight*>(task.weight),
          task.master,
          static_cast<T*>(task.first),
          static_cast<T*>(task.second),
          static_cast<T*>(task.second_peak),
          make_rescaling<T>(multiplier, clip_value),
          narrow<T>(task.coefficients)};
}

/// Calls `fn` with a Flow's Blending, unless its launch is skipped.
template <class Fn>
LOCKSTEP_INLINE void with_blending(const Task& task, const Blend& how, const Fn& fn) {
  if (how.skip != nullptr && *how.skip != 0) return;
  if (how.only_if != nullptr && *how.only_if == 0) return;
  const void* kept = how.overwrite != nullptr && *how.overwrite != 0 ? nullptr : task.first;
  with_types(task.grad_type, task.onto_type != task.grad_type, [&](auto from, auto onto) {
    with_type(task.weight_type, [&](auto to) {
      using From = std::decay_t<decltype(from)>;
      using Onto = std::decay_t<decltype(onto)>;
      using To = decltype(to);
      if constexpr (std::is_same_v<Real<To>, Real<Onto>>) {
        fn(Blending<From, Onto, To>{static_cast<const From*>(task.grad),
                                    static_cast<const Onto*>(kept), static_cast<To*>(task.weight),
                                    how.mix, static_cast<Real<To>>(how.rate),
                                    static_cast<Real<To>>(how.divisor)});
      }
    });
  });
}

}  // namespace lockstep::kernels
