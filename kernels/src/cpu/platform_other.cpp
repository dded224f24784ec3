#include <array>
#include <cfenv>

#include <lockstep/kernels/detail/float_mode.h>
#include <lockstep/kernels/detail/stream_bytes.h>
#include "cpu/loops.h"

namespace lockstep::kernels {

#ifdef __aarch64__

FloatMode::FloatMode() {
  constexpr std::uint64_t kFlushToZero = 1U << 24U;
  asm volatile("mrs %0, fpcr" : "=r"(saved_));
  asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
}

FloatMode::~FloatMode() {
  asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory");
}

#else

// Standard C++ reaches only the rounding, so subnormals stay as they are on every thread.
FloatMode::FloatMode() : saved_(std::fegetround()) {
  std::fesetround(FE_TONEAREST);
}

FloatMode::~FloatMode() {
  std::fesetround(static_cast<int>(saved_));
}

#endif

void stream_bytes(void* to, const void* from, std::size_t bytes) {
  if (bytes > 0) memcpy(to, from, bytes);
}

std::span<const Loops* const> supported_loops() {
  static constexpr std::array kSupported{&kBaselineLoops};
  return kSupported;
}

}  // namespace lockstep::kernels
