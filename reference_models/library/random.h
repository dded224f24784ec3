#pragma once

#include <lockstep/samplers/random_stream.h>

#include <cmath>
#include <numbers>
#include <string_view>

// The standard distributions and std::hash differ between libraries, which would change the
// generated corpus, the held-out split and the synthesis noise from one platform to the next.

namespace lockstep::vocoder {

class Random : public samplers::RandomStream {
 public:
  explicit Random(uint64_t seed, uint64_t stream = 0)
      : RandomStream(RandomStream(seed).fork(stream)) {}

  double between(double low, double high) { return low + (high - low) * uniform(); }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }
};

inline uint64_t stable_hash(std::string_view text, uint64_t seed = 0) {
  for (const unsigned char c : text) seed = (seed ^ c) * 0x100000001B3 + 1;
  return Random(seed)();
}

}  // namespace lockstep::vocoder
