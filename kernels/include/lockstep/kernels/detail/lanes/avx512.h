#pragma once

// Only for units that are compiled for this instruction set.

#include <immintrin.h>
#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Doubles [[gnu::vector_size(64)]] = double;
  using Bits [[gnu::vector_size(64)]] = std::uint32_t;
  using Words [[gnu::vector_size(64)]] = std::uint64_t;

  static Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
  static Doubles sqrt(Doubles x) { return _mm512_sqrt_pd(x); }
  static Doubles low(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
  static Doubles high(Floats x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }

  static __m256i read_halves(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
  static void write_halves(void* to, __m256i x) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), x);
  }

  static Bits load_bits(const std::uint16_t* from) {
    return reinterpret<Bits>(_mm512_cvtepu16_epi32(read_halves(from)));
  }
  static Bits load_bits(const std::uint8_t* from) {
    return reinterpret<Bits>(
        _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
  }
  static void store_bits(std::uint16_t* to, Bits x) {
    write_halves(to, _mm512_cvtepi32_epi16(reinterpret<__m512i>(x)));
  }
  static void store_halves(std::uint16_t* upper, std::uint16_t* lower, Bits x) {
    store_bits(upper, x >> 16U);
    store_bits(lower, x);
  }
  static void store_bytes(std::uint8_t* to, const Bits* all) {
    for (int i = 0; i < 2; ++i) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to) + i,
                       _mm512_cvtepi32_epi8(reinterpret<__m512i>(all[i])));
    }
  }

  static std::uint32_t largest(Bits x) { return _mm512_reduce_max_epu32(reinterpret<__m512i>(x)); }

  static Floats load_half(const BFloat16* from) {
    return decode<Floats>(BFloat16{}, load_bits(&from->bits));
  }
  static void store_half(BFloat16* to, Floats x) {
    store_bits(&to->bits, encode<Bits>(BFloat16{}, x));
  }
  static Floats round(BFloat16 format, Floats x) {
    return decode<Floats>(format, encode<Bits>(format, x));
  }

  static __m256i to_float16(Floats x) {
    return _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
  }
  static Floats load_half(const Float16* from) { return _mm512_cvtph_ps(read_halves(from)); }
  static void store_half(Float16* to, Floats x) { write_halves(to, to_float16(x)); }
  static Floats round(Float16 /*format*/, Floats x) { return _mm512_cvtph_ps(to_float16(x)); }
};

}  // namespace lockstep::kernels
