#pragma once

#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

// The processor's own prefetcher stops at each page. These distances, in bytes, took a tenth off
// both passes on Zen 5. A loop that follows several arrays at once looks less far.
constexpr std::uintptr_t kAheadAlone = 4096;
constexpr std::uintptr_t kAheadAmongOthers = 2048;

/// The address may lie past the array's end, where a prefetch is harmless.
LOCKSTEP_INLINE void prefetch(const void* position, std::uintptr_t ahead = kAheadAmongOthers) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(position) + ahead));
}

}  // namespace lockstep::kernels
