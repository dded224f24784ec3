#pragma once

// The precise value behind a half weight. See Note [One source for all processors].
//
// Note [Remainders]
//
// A bf16 weight is the upper half of an fp32 number, so its master needs only 16 more bits. Half a
// bf16 step is added to the master's bits before they are cut in two. That rounds the weight to
// nearest, with ties away from zero, and gives each master exactly one pair.
//
// A write to the weight cannot be noticed. The old remainder stays, and moves the written value by
// at most half a step. Zero and infinity have no such step, so their remainders are ignored.

#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

/// The master, unless the host has written to the half weight since that was rounded from it.
template <class Lanes, class Half, class Value>
LOCKSTEP_INLINE Value reconcile(Half format, Value weight, Value master) {
  return Lanes::round(format, master) == weight ? master : weight;
}

enum class Master : std::uint8_t { none, full, remainder };

/// Weights with their masters, of which `form` says which pointer is in use.
template <class Weight>
struct WeightArrays {
  static constexpr std::uint32_t kHalfStep = 0x8000U;

  Weight* weight;
  float* master;
  std::uint16_t* remainder;
  Master form;

  /// These two move several neighbouring vectors, so that the form is looked at once for all.
  template <class Lanes, class Value, int kCount>
  LOCKSTEP_INLINE void load(std::int64_t i, Value (&values)[kCount]) const {
    constexpr std::int64_t kWidth = Lanes::template kWidth<Weight>;
    LOCKSTEP_UNROLL
    for (int k = 0; k < kCount; ++k) values[k] = Lanes::load(weight + i + k * kWidth);
    if constexpr (kIsHalf<Weight>) {
      if (form == Master::full) {
        LOCKSTEP_UNROLL
        for (int k = 0; k < kCount; ++k) {
          values[k] = reconcile<Lanes>(Weight{}, values[k], Lanes::load(master + i + k * kWidth));
        }
      } else if (has_remainder()) {
        LOCKSTEP_UNROLL
        for (int k = 0; k < kCount; ++k) {
          const auto joined = reinterpret<typename Lanes::Bits>(values[k]) +
                              Lanes::load_bits(remainder + i + k * kWidth) - kHalfStep;
          values[k] = values[k] + values[k] == values[k] ? values[k] : reinterpret<Value>(joined);
        }
      }
    }
  }

  template <class Lanes, class Value, int kCount>
  LOCKSTEP_INLINE void store(std::int64_t i, const Value (&values)[kCount]) const {
    constexpr std::int64_t kWidth = Lanes::template kWidth<Weight>;
    if constexpr (kIsHalf<Weight>) {
      if (has_remainder()) {
        using Bits = typename Lanes::Bits;
        LOCKSTEP_UNROLL
        for (int k = 0; k < kCount; ++k) {
          // The sum would turn some NaNs into zeros. NOLINTNEXTLINE(misc-redundant-expression)
          const auto is_number = values[k] == values[k];
          const Bits raised =
              is_number ? reinterpret<Bits>(values[k]) + kHalfStep : Bits{} + 0x7fc08000U;
          Lanes::store_halves(&weight[i + k * kWidth].bits, remainder + i + k * kWidth, raised);
        }
        return;
      }
      LOCKSTEP_UNROLL
      for (int k = 0; k < kCount; ++k) {
        if (form == Master::full) Lanes::store(master + i + k * kWidth, values[k]);
      }
    }
    LOCKSTEP_UNROLL
    for (int k = 0; k < kCount; ++k) Lanes::store(weight + i + k * kWidth, values[k]);
  }

  LOCKSTEP_INLINE bool has_remainder() const {
    return std::is_same_v<Weight, BFloat16> && form == Master::remainder;
  }
};

/// recode() for the masters at element `i`.
template <class Lanes>
LOCKSTEP_INLINE void recode_master(const WeightArrays<BFloat16>& weights, const Recoding& plain,
                                   std::int64_t i) {
  typename Lanes::Floats value[1];
  if (plain.packs) {
    value[0] = Lanes::load(plain.master + i);
    weights.store<Lanes>(i, value);
  } else {
    weights.load<Lanes>(i, value);
    Lanes::store(plain.master + i, value[0]);
  }
}

template <class Weight>
LOCKSTEP_INLINE WeightArrays<Weight> weights_of(const Segment& segment) {
  const Master form = segment.remainder ? Master::remainder : Master::full;
  return {static_cast<Weight*>(segment.weight), static_cast<float*>(segment.master),
          static_cast<std::uint16_t*>(segment.master),
          segment.master != nullptr ? form : Master::none};
}

}  // namespace lockstep::kernels
