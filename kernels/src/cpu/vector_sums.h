#pragma once

// The CPU's sums of squares. See Note [One source for all processors].

#include <lockstep/kernels/detail/lanes/vector.h>

#include "cpu/loops.h"
#include "cpu/prefetch.h"

namespace lockstep::kernels {

template <class Target>
class VectorSums {
 public:
  template <bool kFollowPeak, class Grad>
  static Partial measure(const Grad* grad, Range range) {
    // Plain arrays, since std::array's members would be shared among the targets.
    Doubles sums[kRegisters];
    Doubles peaks[kRegisters];
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) sums[r] = peaks[r] = Doubles{};
    std::int64_t i = range.begin;
    for (; i + kLanes <= range.end; i += kLanes) {
#pragma GCC unroll 4
      for (std::size_t line = 0; line < kLanes * sizeof(Grad); line += 64)
        prefetch(grad + i, kAheadAlone + line);
#pragma GCC unroll 8
      for (int r = 0; r < kRegisters; r += 2)
        add_pair<kFollowPeak>(grad + i + r * kPerRegister, sums + r, peaks + r);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRegisters; r += 2) {
      if (i + kPair <= range.end) {
        add_pair<kFollowPeak>(grad + i, sums + r, peaks + r);
      } else if (i < range.end) {
        Grad padded[kPair] = {};
        memcpy(padded, grad + i, (range.end - i) * sizeof(Grad));
        add_pair<kFollowPeak>(padded, sums + r, peaks + r);
      }
      i += kPair;
    }
    // Fold the upper half of the lanes onto the lower until one is left.
#pragma GCC unroll 4
    for (int half = kRegisters / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int r = 0; r < half; ++r) {
        sums[r] += sums[r + half];
        if constexpr (kFollowPeak) peaks[r] = raise_peak(peaks[r], peaks[r + half]);
      }
    }
    Partial lanes[kPerRegister];
#pragma GCC unroll 8
    for (int lane = 0; lane < kPerRegister; ++lane) lanes[lane] = {sums[0][lane], peaks[0][lane]};
#pragma GCC unroll 4
    for (int half = kPerRegister / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
      for (int lane = 0; lane < half; ++lane)
        lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
    return make_partial<kFollowPeak>(lanes[0].sum_of_squares, lanes[0].peak);
  }

 private:
  using Wide = Vector<Target>;
  using Doubles = typename Target::Doubles;

  // Element i of a chunk is summed in lane i % kLanes, however many lanes a register holds.
  static constexpr int kLanes = 32;
  static constexpr int kPerRegister = sizeof(Doubles) / sizeof(double);
  static constexpr int kRegisters = kLanes / kPerRegister;
  static constexpr int kPair = 2 * kPerRegister;

  /// Adds to two registers.
  template <bool kFollowPeak, class Grad>
  LOCKSTEP_INLINE static void add_pair(const Grad* from, Doubles* sums, Doubles* peaks) {
    if constexpr (std::is_same_v<Grad, double>) {
      accumulate<kFollowPeak>(sums[0], peaks[0], Wide::load(from));
      accumulate<kFollowPeak>(sums[1], peaks[1], Wide::load(from + kPerRegister));
    } else {
      const auto values = Wide::load(from);
      accumulate<kFollowPeak>(sums[0], peaks[0], Target::low(values));
      accumulate<kFollowPeak>(sums[1], peaks[1], Target::high(values));
    }
  }
};

}  // namespace lockstep::kernels
