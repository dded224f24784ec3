#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace lockstep::vocoder {

/// SplitMix64. The standard distributions differ between libraries, which would change the
/// generated corpus and the synthesis noise from one platform to the next.
class Random {
 public:
  explicit Random(uint64_t seed, uint64_t stream = 0) : state_(seed) { state_ = bits() ^ stream; }

  uint64_t bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }
  int64_t below(int64_t limit) { return static_cast<int64_t>(bits() % limit); }
  double uniform(double low = 0, double high = 1) {
    return low + (high - low) * static_cast<double>(bits() >> 11) * 0x1p-53;
  }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - uniform()));
    return radius * std::cos(2 * std::numbers::pi * uniform());
  }

 private:
  uint64_t state_;
};

/// The same on every platform, unlike std::hash.
inline uint64_t stable_hash(std::string_view text, uint64_t seed = 0) {
  for (const unsigned char c : text) seed = (seed ^ c) * 0x100000001B3 + 1;
  return Random(seed).bits();
}

}  // namespace lockstep::vocoder
