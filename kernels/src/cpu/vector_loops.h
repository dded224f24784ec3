#pragma once

// The CPU's loops, written once. See Note [One source for all processors].

#include <lockstep/kernels/detail/lanes/vector.h>

#include "cpu/loops.h"

namespace lockstep::kernels {

template <class Target>
class VectorLoops {
 public:
  static constexpr Loops named(const char* name) {
    return {name, &measure, &update, &rescale, &blend, &checksum};
  }

 private:
  using Wide = Vector<Target>;
  using Doubles = typename Target::Doubles;
  using Words = typename Target::Words;

  // Element i of a chunk is summed in lane i % kLanes, however many lanes a register holds.
  static constexpr int kLanes = 32;
  static constexpr int kPerRegister = sizeof(Doubles) / sizeof(double);
  static constexpr int kRegisters = kLanes / kPerRegister;

  // The processor's own prefetcher stops at each page. These distances, in bytes, took a tenth off
  // both passes on Zen 5. Pass 2 looks less far because it follows four or five arrays at once.
  static constexpr std::uintptr_t kMeasureAhead = 4096;
  static constexpr std::uintptr_t kUpdateAhead = 2048;

  /// The address may lie past the array's end, where a prefetch is harmless.
  LOCKSTEP_INLINE static void prefetch(const void* position, std::uintptr_t ahead) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(position) + ahead));
  }

  // Plain arrays, since std::array's members would be shared among the targets.
  template <bool kFollowPeak, class Grad>
  LOCKSTEP_INLINE static void accumulate_row(const Grad* row, Doubles* sums, Doubles* peaks) {
#pragma GCC unroll 8
    for (int r = 0; r < kRegisters; r += 2) {
      const Grad* from = row + r * kPerRegister;
      if constexpr (std::is_same_v<Grad, double>) {
        accumulate<kFollowPeak>(sums[r], peaks[r], Wide::load(from));
        accumulate<kFollowPeak>(sums[r + 1], peaks[r + 1], Wide::load(from + kPerRegister));
      } else {
        const auto values = Wide::load(from);
        accumulate<kFollowPeak>(sums[r], peaks[r], Target::low(values));
        accumulate<kFollowPeak>(sums[r + 1], peaks[r + 1], Target::high(values));
      }
    }
  }

  template <bool kFollowPeak, class Grad>
  static Partial measure_as(const Grad* grad, Range range) {
    Doubles sums[kRegisters] = {};
    Doubles peaks[kRegisters] = {};
    std::int64_t i = range.begin;
    for (; i + kLanes <= range.end; i += kLanes) {
#pragma GCC unroll 4
      for (std::size_t line = 0; line < kLanes * sizeof(Grad); line += 64)
        prefetch(grad + i, kMeasureAhead + line);
      accumulate_row<kFollowPeak>(grad + i, sums, peaks);
    }
    if (i < range.end) {
      Grad padded[kLanes] = {};
      memcpy(padded, grad + i, (range.end - i) * sizeof(Grad));
      accumulate_row<kFollowPeak>(padded, sums, peaks);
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
    for (int lane = 0; lane < kPerRegister; ++lane) lanes[lane] = {sums[0][lane], peaks[0][lane]};
    for (int half = kPerRegister / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane)
        lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
    return make_partial<kFollowPeak>(lanes[0].sum_of_squares, lanes[0].peak);
  }

  static Partial measure(const Task& task, Range range, Norm norm) {
    return with_type(task.grad_type, [&](auto stored) {
      using Grad = decltype(stored);
      const auto* grad = static_cast<const Grad*>(task.grad);
      return norm == Norm::l2 ? measure_as<!kSumShowsOverflow<Grad>>(grad, range)
                              : measure_as<true>(grad, range);
    });
  }

  template <class Weight, class Grad>
  LOCKSTEP_INLINE static void prefetch_at(const Operands<Weight, Grad>& x, std::int64_t i) {
    const int states = x.coefficients.form.states;
    prefetch(x.grad + i, kUpdateAhead);
    prefetch(x.weight + i, kUpdateAhead);
    if (kIsHalf<Weight> && x.master) prefetch(x.master + i, kUpdateAhead);
    if (states > 0) prefetch(x.first + i, kUpdateAhead);
    if (states > 1) prefetch(x.second + i, kUpdateAhead);
    if (states > 2) prefetch(x.second_peak + i, kUpdateAhead);
  }

  template <class Lanes, class Weight, class Grad>
  LOCKSTEP_INLINE static void update_at(const Operands<Weight, Grad>& x, std::int64_t i) {
    const int states = x.coefficients.form.states;
    auto weight = Lanes::load(x.weight + i);
    using Value = decltype(weight);
    if constexpr (kIsHalf<Weight>) {
      if (x.master) weight = reconcile<Lanes>(Weight{}, weight, Lanes::load(x.master + i));
    }
    Value first = states > 0 ? Lanes::load(x.first + i) : Value{};
    Value second = states > 1 ? Lanes::load(x.second + i) : Value{};
    Value second_peak = states > 2 ? Lanes::load(x.second_peak + i) : Value{};
    const Value grad = x.rescaling(Lanes::load(x.grad + i));
    weight = optimize<Lanes>(x.coefficients, grad, weight, first, second, second_peak);
    if (states > 0) Lanes::store(x.first + i, first);
    if (states > 1) Lanes::store(x.second + i, second);
    if (states > 2) Lanes::store(x.second_peak + i, second_peak);
    if constexpr (kIsHalf<Weight>) {
      if (x.master) Lanes::store(x.master + i, weight);
    }
    Lanes::store(x.weight + i, weight);
  }

  template <class Weight, class Grad>
  static void update_as(const Task& task, Range range, double multiplier, double clip_value) {
    constexpr std::int64_t kWidth = Wide::template kWidth<Weight>;
    const auto operands = operands_of<Weight, Grad>(task, multiplier, clip_value);
    std::int64_t i = range.begin;
    for (; i + kWidth <= range.end; i += kWidth) {
      prefetch_at(operands, i);
      update_at<Wide>(operands, i);
    }
    for (; i < range.end; ++i) update_at<Scalar>(operands, i);
  }

  static void update(const Task& task, Range range, double multiplier, double clip_value) {
    with_types(task.weight_type, task.grad_type != task.weight_type, [&](auto weight, auto grad) {
      update_as<decltype(weight), decltype(grad)>(task, range, multiplier, clip_value);
    });
  }

  static void rescale(const Task& task, Range range, double multiplier, double clip_value) {
    with_types(task.grad_type, task.grad_type != task.weight_type, [&](auto grad, auto result) {
      using Grad = decltype(grad);
      constexpr std::int64_t kWidth = Wide::template kWidth<Grad>;
      const auto rescaling = make_rescaling<Real<Grad>>(multiplier, clip_value);
      const auto* from = static_cast<const Grad*>(task.grad);
      auto* to = static_cast<decltype(result)*>(task.weight);
      const std::int64_t end = range.end;
      std::int64_t i = range.begin;
      for (; i + kWidth <= end; i += kWidth) Wide::store(to + i, rescaling(Wide::load(from + i)));
      for (; i < end; ++i) Scalar::store(to + i, rescaling(Scalar::load(from + i)));
    });
  }

  template <class Lanes, class Operands>
  LOCKSTEP_INLINE static void blend_at(const Operands& x, std::int64_t i) {
    using Values = decltype(Lanes::load(x.to));
    Lanes::store(x.to + i, x.apply(Lanes{}, x.from ? Lanes::load(x.from + i) : Values{},
                                   x.onto ? Lanes::load(x.onto + i) : Values{}));
  }

  static void blend(const Task& task, Range range, const Blend& how) {
    with_blending(task, how, [range](const auto x) {
      constexpr std::int64_t kWidth = Wide::template kWidth<typename decltype(x)::Value>;
      std::int64_t i = range.begin;
      for (; i + kWidth <= range.end; i += kWidth) blend_at<Wide>(x, i);
      for (; i < range.end; ++i) blend_at<Scalar>(x, i);
    });
  }

  static std::uint64_t checksum(const Task& task, Range range) {
    constexpr std::int64_t kBytes = sizeof(Words);
    const auto* data = static_cast<const unsigned char*>(task.grad);
    Words offsets{};
    for (int lane = 0; lane < kPerRegister; ++lane) offsets[lane] = range.begin + 8L * lane;
    Words sums{};
    std::int64_t i = range.begin;
    for (; i + kBytes <= range.end; i += kBytes, offsets += sizeof(Words)) {
      sums += hash_word(Wide::template read<Words>(data + i), offsets, task.size);
    }
    std::uint64_t sum = 0;
    for (int lane = 0; lane < kPerRegister; ++lane) sum += sums[lane];
    for (; i < range.end; i += 8) sum += hash_bytes(data, i, task.size);
    return sum;
  }
};

}  // namespace lockstep::kernels
