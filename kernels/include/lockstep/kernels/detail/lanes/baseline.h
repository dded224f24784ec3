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

  template <class Half>
  LOCKSTEP_INLINE static Floats load_half(const Half* from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return decode<Floats>(Half{}, __builtin_convertvector(halves, Bits));
  }

  template <class Half>
  LOCKSTEP_INLINE static void store_half(Half* to, Floats x) {
    const auto halves = __builtin_convertvector(encode<Bits>(Half{}, x), Halves);
    memcpy(to, &halves, sizeof halves);
  }

  template <class Half>
  LOCKSTEP_INLINE static Floats round(Half format, Floats x) {
    return decode<Floats>(format, encode<Bits>(format, x));
  }
};

}  // namespace lockstep::kernels
