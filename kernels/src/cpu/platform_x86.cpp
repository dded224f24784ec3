#include <emmintrin.h>

#include <algorithm>
#include <vector>

#include <lockstep/kernels/detail/float_mode.h>
#include <lockstep/kernels/detail/stream_bytes.h>
#include "cpu/loops.h"

namespace lockstep::kernels {

FloatMode::FloatMode() : saved_(_mm_getcsr()) {
  constexpr unsigned kDenormalsAreZero = 0x40;
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | kDenormalsAreZero);
}

FloatMode::~FloatMode() {
  _mm_setcsr(static_cast<unsigned>(saved_));
}

void stream_bytes(void* to, const void* from, std::size_t bytes) {
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 2048;
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  std::size_t done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::copy_n(in, done, out);
  for (; done + kLine <= bytes; done += kLine) {
    if (done + kAhead < bytes) __builtin_prefetch(in + done + kAhead);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kLine; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out + done + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + done + i)));
    }
  }
  std::copy_n(in + done, bytes - done, out + done);
  _mm_sfence();
}

std::span<const Loops* const> supported_loops() {
  static const std::vector<const Loops*> supported = [] {
    __builtin_cpu_init();
    std::vector<const Loops*> loops{&kBaselineLoops};
    // F16C is older than AVX2, and every processor with the latter has it.
    if (__builtin_cpu_supports("avx2")) loops.push_back(&kAvx2Loops);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      loops.push_back(&kAvx512Loops);
    }
    return loops;
  }();
  return supported;
}

}  // namespace lockstep::kernels
