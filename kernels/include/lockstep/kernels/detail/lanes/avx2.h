#pragma once

// Only for units that are compiled for this instruction set.

#include <immintrin.h>
#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Doubles [[gnu::vector_size(32)]] = double;
  using Bits [[gnu::vector_size(32)]] = std::uint32_t;
  using Words [[gnu::vector_size(32)]] = std::uint64_t;

  static Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
  static Doubles sqrt(Doubles x) { return _mm256_sqrt_pd(x); }
  static Doubles low(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
  static Doubles high(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

  static __m128i read_halves(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
  }
  static void write_halves(void* to, __m128i x) { _mm_storeu_si128(static_cast<__m128i*>(to), x); }

  static Floats load_half(const BFloat16* from) {
    return decode<Floats>(BFloat16{}, reinterpret<Bits>(_mm256_cvtepu16_epi32(read_halves(from))));
  }
  static void store_half(BFloat16* to, Floats x) {
    const auto bits = reinterpret<__m256i>(encode<Bits>(BFloat16{}, x));
    write_halves(to,
                 _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
  }
  static Floats round(BFloat16 format, Floats x) {
    return decode<Floats>(format, encode<Bits>(format, x));
  }

  static __m128i to_float16(Floats x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static Floats load_half(const Float16* from) { return _mm256_cvtph_ps(read_halves(from)); }
  static void store_half(Float16* to, Floats x) { write_halves(to, to_float16(x)); }
  static Floats round(Float16 /*format*/, Floats x) { return _mm256_cvtph_ps(to_float16(x)); }
};

}  // namespace lockstep::kernels
