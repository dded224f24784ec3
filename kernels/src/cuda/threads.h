#pragma once

// What one CUDA thread does in the block that owns a chunk. Threads do not communicate here, so
// tests run these on the host for every block and thread. `Lanes` is Scalar or like it.

#include "cuda/packs.h"
#include "math/reduction.h"

namespace lockstep::kernels {

/// A checksum's chunk is read by one warp.
constexpr int kChecksumThreads = 32;

template <class Lanes, bool kFollowPeak, class Grad>
LOCKSTEP_INLINE Partial measure_thread_as(const Grad* grad, Range range, int thread) {
  constexpr int kCount = kPackSize<Grad>;
  double sum_of_squares = 0;
  double peak = 0;
  for_each_pack<kCount>(range, thread, are_aligned<kCount>(grad), [&](auto access, std::int64_t i) {
    const auto pack = access.load(grad + i);
    for (int k = 0; k < kCount; ++k) {
      accumulate<kFollowPeak, double>(sum_of_squares, peak, Lanes::load(&pack.items[k]));
    }
  });
  return make_partial<kFollowPeak>(sum_of_squares, peak);
}

template <class Lanes>
LOCKSTEP_INLINE Partial measure_thread(const Task& task, Range range, int thread, Norm norm) {
  return with_type(task.grad_type, [&](auto stored) {
    using Grad = decltype(stored);
    const auto* grad = static_cast<const Grad*>(task.grad);
    return norm == Norm::l2
               ? measure_thread_as<Lanes, !kSumShowsOverflow<Grad>>(grad, range, thread)
               : measure_thread_as<Lanes, true>(grad, range, thread);
  });
}

/// A thread's share of the chunks' results, in the single block that ends pass 1.
LOCKSTEP_INLINE Partial gather_thread(const Partial* partials, std::int64_t chunks, int thread) {
  Partial total{};
  for (std::int64_t i = thread; i < chunks; i += kBlockThreads) total = combine(total, partials[i]);
  return total;
}

template <class Lanes>
LOCKSTEP_INLINE void rescale_thread(const Task& task, Range range, int thread, const Status& status,
                                    double clip_value) {
  with_types(task.grad_type, task.grad_type != task.weight_type, [&](auto grad, auto result) {
    using Grad = decltype(grad);
    using Result = decltype(result);
    constexpr int kCount = kPackSize<Result>;
    const auto rescaling = make_rescaling<Real<Grad>>(status.multiplier, clip_value);
    const auto* from = static_cast<const Grad*>(task.grad);
    auto* to = static_cast<Result*>(task.weight);
    const bool aligned = are_aligned<kCount>(from, to);
    for_each_pack<kCount>(range, thread, aligned, [&](auto access, std::int64_t i) {
      const auto stored = access.load(from + i);
      Pack<Result, kCount> rescaled{};
      for (int k = 0; k < kCount; ++k) {
        Lanes::store(&rescaled.items[k], rescaling(Lanes::load(&stored.items[k])));
      }
      access.store(to + i, rescaled);
    });
  });
}

template <class Lanes, class From, class Onto, class To>
LOCKSTEP_INLINE void blend_thread_as(const Blending<From, Onto, To>& x, Range range, int thread) {
  constexpr int kCount = kPackSize<Real<To>>;
  const bool aligned = are_aligned<kCount>(x.from, x.onto, x.to);
  for_each_pack<kCount>(range, thread, aligned, [&](auto access, std::int64_t i) {
    Pack<From, kCount> fresh{};
    Pack<Onto, kCount> old{};
    Pack<To, kCount> result{};
    if (x.from) fresh = access.load(x.from + i);
    if (x.onto) old = access.load(x.onto + i);
    for (int k = 0; k < kCount; ++k) {
      Lanes::store(&result.items[k],
                   x.apply(Lanes{}, Lanes::load(&fresh.items[k]), Lanes::load(&old.items[k])));
    }
    access.store(x.to + i, result);
  });
}

template <class Lanes>
LOCKSTEP_INLINE void blend_thread(const Task& task, Range range, int thread, const Blend& how) {
  with_blending(task, how, [&](const auto& x) { blend_thread_as<Lanes>(x, range, thread); });
}

LOCKSTEP_INLINE void copy_thread(const Task& task, Range range, int thread) {
  const auto* from = static_cast<const unsigned char*>(task.grad);
  auto* to = static_cast<unsigned char*>(task.weight);
  for_each_pack<16>(range, thread, are_aligned<16>(from, to), [&](auto access, std::int64_t i) {
    access.store(to + i, access.load(from + i));
  });
}

LOCKSTEP_INLINE std::uint64_t checksum_thread(const Task& task, Range range, int thread) {
  constexpr int kStride = 8 * kChecksumThreads;
  const auto* data = static_cast<const unsigned char*>(task.grad);
  std::uint64_t sum = 0;
  std::int64_t i = range.begin + std::int64_t{8} * thread;
  if (are_aligned<8>(data)) {
    for (; i + 8 <= range.end; i += kStride) {
      sum += hash_word(*reinterpret_cast<const std::uint64_t*>(data + i), i, task.size);
    }
  }
  for (; i < range.end; i += kStride) sum += hash_bytes(data, i, task.size);
  return sum;
}

}  // namespace lockstep::kernels
