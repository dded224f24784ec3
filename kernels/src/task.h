#pragma once

#include <cstdint>

#include "math/blend.h"
#include "math/codes.h"

namespace lockstep::kernels {

LOCKSTEP_INLINE std::int64_t chunks_in(std::int64_t elements) {
  return (elements + kChunkSize - 1) / kChunkSize;
}

LOCKSTEP_INLINE bool is_half(Type type) {
  return type == Type::bf16 || type == Type::f16;
}

/// How a parameter is stored, as far as that changes how many elements a CUDA thread takes.
/// benchmarks/registers.py finds kernels by these numbers.
enum class Form : std::uint8_t { f32, f64, half, coded };
constexpr int kForms = 4;

/// Numbers each pair of a rule and a form, for which CUDA has a kernel of its own.
LOCKSTEP_INLINE constexpr int variant_of(int rule, Form form) {
  return rule * kForms + static_cast<int>(form);
}

/// A checked Segment, with its place among the others. A Flow or a Copy goes from `grad` to
/// `weight`, and a Flow's `onto` is the first state. A checksum and a Copy count bytes.
struct Task : Segment {
  std::int64_t first_chunk = 0;
  std::int64_t first_element = 0;
  /// Where the sums of its parameter's chunks start, or -1 if there are none.
  std::int32_t first_sum = -1;
  Type onto_type = Type::f32;
  /// Only in an update.
  std::uint8_t variant = 0;
};

LOCKSTEP_INLINE std::int64_t sums_of(const Task& task) {
  return task.first_sum < 0 ? 0 : chunks_in(task.before + task.size + task.after);
}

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

/// Where the sums of that range go.
LOCKSTEP_INLINE std::int64_t sum_at(const Task& task, Range range) {
  return task.first_sum + (task.before + range.begin) / kChunkSize;
}

/// What a Blend's flags on the device say.
struct BlendFlags {
  bool skips;
  bool overwrites;
};

LOCKSTEP_INLINE BlendFlags flags_of(const Blend& how) {
  return {(how.skip != nullptr && *how.skip != 0) || (how.only_if != nullptr && *how.only_if == 0),
          how.overwrite != nullptr && *how.overwrite != 0};
}

/// Calls `fn` with a Flow's Blending, unless its launch is skipped.
template <class Fn>
LOCKSTEP_INLINE void with_blending(const Task& task, const Blend& how, BlendFlags flags,
                                   const Fn& fn) {
  if (flags.skips) return;
  const void* kept = flags.overwrites ? nullptr : task.state[0];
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
