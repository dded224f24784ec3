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

  static __m128i narrow(Bits x) {
    const auto bits = reinterpret<__m256i>(x);
    return _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
  }
  static Bits load_bits(const std::uint16_t* from) {
    return reinterpret<Bits>(_mm256_cvtepu16_epi32(read_halves(from)));
  }
  static Bits load_bits(const std::uint8_t* from) {
    return reinterpret<Bits>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }
  static void store_bits(std::uint16_t* to, Bits x) { write_halves(to, narrow(x)); }
  static void store_halves(std::uint16_t* upper, std::uint16_t* lower, Bits x) {
    const __m128i apart = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i sorted = _mm256_permute4x64_epi64(
        _mm256_shuffle_epi8(reinterpret<__m256i>(x), _mm256_broadcastsi128_si256(apart)), 0xd8);
    write_halves(lower, _mm256_castsi256_si128(sorted));
    write_halves(upper, _mm256_extracti128_si256(sorted, 1));
  }
  static void store_bytes(std::uint8_t* to, const Bits* all) {
    const auto at = [&](int i) { return reinterpret<__m256i>(all[i]); };
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packus_epi32(at(0), at(1)), _mm256_packus_epi32(at(2), at(3)));
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(to),
        _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }

  static std::uint32_t largest(Bits x) {
    const auto bits = reinterpret<__m256i>(x);
    __m128i half = _mm_max_epu32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
    half = _mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0xb1)));
  }

  static Floats load_half(const BFloat16* from) {
    return decode<Floats>(BFloat16{}, load_bits(&from->bits));
  }
  static void store_half(BFloat16* to, Floats x) {
    store_bits(&to->bits, encode<Bits>(BFloat16{}, x));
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
