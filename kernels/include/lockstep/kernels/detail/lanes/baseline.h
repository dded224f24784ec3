#pragma once

// 16-byte vectors with no intrinsics: SSE2 on x86-64, and whatever other processors have.

#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

struct Baseline {
  using Floats [[gnu::vector_size(16)]] = float;
  using Doubles [[gnu::vector_size(16)]] = double;
  using Bits [[gnu::vector_size(16)]] = std::uint32_t;
  using Words [[gnu::vector_size(16)]] = std::uint64_t;
  using Halves [[gnu::vector_size(8)]] = std::uint16_t;

  static Floats sqrt(Floats x) {
    return Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])};
  }
  static Doubles sqrt(Doubles x) { return Doubles{::sqrt(x[0]), ::sqrt(x[1])}; }
  static Doubles low(Floats x) { return Doubles{x[0], x[1]}; }
  static Doubles high(Floats x) { return Doubles{x[2], x[3]}; }

  template <class Small>
  LOCKSTEP_INLINE static Bits load_bits(const Small* from) {
    return Bits{from[0], from[1], from[2], from[3]};
  }

  static void store_bits(std::uint16_t* to, Bits x) {
    const auto halves = __builtin_convertvector(x, Halves);
    memcpy(to, &halves, sizeof halves);
  }

  static void store_halves(std::uint16_t* upper, std::uint16_t* lower, Bits x) {
    store_bits(upper, x >> 16U);
    store_bits(lower, x);
  }

  static void store_bytes(std::uint8_t* to, const Bits* all) {
    for (int i = 0; i < kBlockSize; ++i) to[i] = static_cast<std::uint8_t>(all[i / 4][i % 4]);
  }

  static std::uint32_t largest(Bits x) {
    const Bits other{x[2], x[3], x[0], x[1]};
    x = x > other ? x : other;
    return x[0] > x[1] ? x[0] : x[1];
  }

  template <class Half>
  LOCKSTEP_INLINE static Floats load_half(const Half* from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return decode<Floats>(Half{}, __builtin_convertvector(halves, Bits));
  }

  template <class Half>
  LOCKSTEP_INLINE static void store_half(Half* to, Floats x) {
    store_bits(&to->bits, encode<Bits>(Half{}, x));
  }

  template <class Half>
  LOCKSTEP_INLINE static Floats round(Half format, Floats x) {
    return decode<Floats>(format, encode<Bits>(format, x));
  }
};

}  // namespace lockstep::kernels
