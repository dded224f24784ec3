#pragma once

// How a CUDA block's threads share out a chunk, and move its elements.

#include "task.h"

namespace lockstep::kernels {

// A chunk then gives each thread 8 to 32 accesses to an array, which pays for finding its task,
// and a large model still has many more blocks than the device holds at once.
constexpr int kBlockThreads = 256;

/// How many elements fill a 16-byte access.
template <class Stored>
constexpr int kPackSize = 16 / sizeof(Stored);

template <class Stored, int kCount>
constexpr std::size_t kPackAlignment = sizeof(Stored) * kCount < 16 ? sizeof(Stored) * kCount : 16;

template <class Stored, int kCount>
struct alignas(kPackAlignment<Stored, kCount>) Pack {
  Stored items[kCount];  // device code cannot index std::array
};

/// Moves a full, aligned pack in as few accesses as there can be.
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
    LOCKSTEP_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (k < available) pack.items[k] = from[k];
    }
    return pack;
  }
  template <class Stored>
  LOCKSTEP_INLINE void store(Stored* to, const Pack<Stored, kCount>& pack) const {
    LOCKSTEP_UNROLL
    for (int k = 0; k < kCount; ++k) {
      if (k < available) to[k] = pack.items[k];
    }
  }
};

template <int kCount, class... Stored>
LOCKSTEP_INLINE bool are_aligned(const Stored*... arrays) {
  return ((reinterpret_cast<std::uintptr_t>(arrays) % kPackAlignment<Stored, kCount>) | ...) == 0;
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

}  // namespace lockstep::kernels
