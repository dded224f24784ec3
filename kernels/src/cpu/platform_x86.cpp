#include <xmmintrin.h>

#include <vector>

#include "cpu/float_mode.h"
#include "cpu/loops.h"

namespace lockstep::kernels {

FloatMode::FloatMode() : saved_(_mm_getcsr()) {
  constexpr unsigned kDenormalsAreZero = 0x40;
  _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON | kDenormalsAreZero);
}

FloatMode::~FloatMode() {
  _mm_setcsr(static_cast<unsigned>(saved_));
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
