#pragma once

// What one CUDA thread does in the block that owns a chunk. Threads do not communicate here, so
// tests run these on the host for every block and thread. `Lanes` is Scalar or like it.

#include "math/reduction.h"
#include "task.h"

namespace lockstep::kernels {

// A chunk then gives each thread 8 to 32 accesses to an array, which pays for finding its task,
// and a large model still has many more blocks than the device holds at once.
constexpr int kBlockThreads = 256;

/// A checksum's chunk is read by one warp.
constexpr int kChecksumThreads = 32;

/// How many elements fill a 16-byte access.
template <class Stored>
constexpr int kPackSize = 16 / sizeof(Stored);

template <class Stored, int kCount>
struct alignas(sizeof(Stored) * kCount) Pack {
  Stored items[kCount];  // device code cannot index std::array
};

/// Moves a full, aligned pack in one access.
template <int kCount>
struct WholeAccess {
  template <class Stored>
  LOCKSTEP_INLINE Pack<Stored, kCount> load(const Stored* from) const {
    return *reinterpret_cast<const Pack<Stored, kCount>*>(from);
  }
  template <class Stored>
  LOCKSTEP_INLINE void store(Stored* to, const Pack<Stored, kCount>& pack) const {
    *reinterpret_cast<Pack<Stored, kCount>*>(to) = pack;
  }
};

/// Moves at most `available` elements, one by one. The rest of a loaded pack is zero.
template <int kCount>
struct PiecewiseAccess {
  std::int64_t available;

  template <class Stored>
  LOCKSTEP_INLINE Pack<Stored, kCount> load(const Stored* from) const {
    Pack<Stored, kCount> pack{};
    for (int k = 0; k < kCount; ++k) {
      if (k < available) pack.items[k] = from[k];
    }
    return pack;
  }
  template <class Stored>
  LOCKSTEP_INLINE void store(Stored* to, const Pack<Stored, kCount>& pack) const {
    for (int k = 0; k < kCount; ++k) {
      if (k < available) to[k] = pack.items[k];
    }
  }
};

template <int kCount, class... Stored>
LOCKSTEP_INLINE bool are_aligned(const Stored*... arrays) {
  return ((reinterpret_cast<std::uintptr_t>(arrays) % (sizeof(Stored) * kCount)) | ...) == 0;
}

/// Calls `fn(access, i)` for the thread's packs. Neighbouring threads get neighbouring packs, so a
/// warp's accesses coalesce. Alignment does not change who gets which, and so not a sum's rounding.
template <int kCount, class Fn>
LOCKSTEP_INLINE void for_each_pack(Range range, int thread, bool aligned, const Fn& fn) {
  constexpr int kStride = kBlockThreads * kCount;
  std::int64_t i = range.begin + std::int64_t{thread} * kCount;
  if (aligned) {
    for (; i + kCount <= range.end; i += kStride) fn(WholeAccess<kCount>{}, i);
  }
  for (; i < range.end; i += kStride) fn(PiecewiseAccess<kCount>{range.end - i}, i);
}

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

/// Not part of the lambda below, where nvcc 12.1 would compile the branch that is discarded.
template <class Lanes, class Weight>
LOCKSTEP_INLINE Real<Weight> precise_weight(const Weight& weight, [[maybe_unused]] bool has_master,
                                            [[maybe_unused]] float master) {
  if constexpr (kIsHalf<Weight>) {
    if (has_master) return reconcile<Lanes>(Weight{}, Lanes::load(&weight), master);
  }
  return Lanes::load(&weight);
}

template <class Lanes, class Weight, class Grad>
LOCKSTEP_INLINE void update_thread_as(const Operands<Weight, Grad>& x, Range range, int thread) {
  using T = Real<Weight>;
  // Packs are sized for the states, which are most of the traffic. Halves then move 8 bytes at a
  // time; 16 would split each state's pack into two accesses that do not coalesce.
  constexpr int kCount = kPackSize<T>;
  const int states = x.coefficients.form.states;
  const bool aligned =
      are_aligned<kCount>(x.grad, x.weight, x.master, x.first, x.second, x.second_peak);
  for_each_pack<kCount>(range, thread, aligned, [&](auto access, std::int64_t i) {
    const auto grad = access.load(x.grad + i);
    auto weight = access.load(x.weight + i);
    Pack<float, kCount> master{};
    Pack<T, kCount> first{};
    Pack<T, kCount> second{};
    Pack<T, kCount> second_peak{};
    if constexpr (kIsHalf<Weight>) {
      if (x.master) master = access.load(x.master + i);
    }
    if (states > 0) first = access.load(x.first + i);
    if (states > 1) second = access.load(x.second + i);
    if (states > 2) second_peak = access.load(x.second_peak + i);

    for (int k = 0; k < kCount; ++k) {
      T value = precise_weight<Lanes>(weight.items[k], x.master != nullptr, master.items[k]);
      value = optimize<Lanes>(x.coefficients, x.rescaling(Lanes::load(&grad.items[k])), value,
                              first.items[k], second.items[k], second_peak.items[k]);
      if constexpr (kIsHalf<Weight>) master.items[k] = value;
      Lanes::store(&weight.items[k], value);
    }

    access.store(x.weight + i, weight);
    if constexpr (kIsHalf<Weight>) {
      if (x.master) access.store(x.master + i, master);
    }
    if (states > 0) access.store(x.first + i, first);
    if (states > 1) access.store(x.second + i, second);
    if (states > 2) access.store(x.second_peak + i, second_peak);
  });
}

template <class Lanes>
LOCKSTEP_INLINE void update_thread(const Task& task, Range range, int thread, const Status& status,
                                   double clip_value) {
  if (status.overflow != 0) return;
  with_types(task.weight_type, task.grad_type != task.weight_type, [&](auto weight, auto grad) {
    update_thread_as<Lanes>(
        operands_of<decltype(weight), decltype(grad)>(task, status.multiplier, clip_value), range,
        thread);
  });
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
      sum +=
          hash_word<std::uint64_t>(*reinterpret_cast<const std::uint64_t*>(data + i), i, task.size);
    }
  }
  for (; i < range.end; i += kStride) sum += hash_bytes(data, i, task.size);
  return sum;
}

}  // namespace lockstep::kernels
