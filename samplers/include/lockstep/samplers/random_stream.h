#pragma once

#include <lockstep/core/error.h>

#include <cstdint>
#include <limits>
#include <string>

namespace lockstep::samplers {

/// Random numbers that are the same on every platform (SplitMix64). The standard library's
/// distributions accept it too, but their results differ between libraries.
class RandomStream {
 public:
  using result_type = uint64_t;

  explicit RandomStream(uint64_t seed) : state_(seed) {}

  static constexpr uint64_t min() { return 0; }
  static constexpr uint64_t max() { return std::numeric_limits<uint64_t>::max(); }

  /// The next 64 bits. They can seed one of LibTorch's generators.
  uint64_t operator()() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  /// Uniform over 0 to `bound - 1`. Throws UsageError unless `bound` is positive.
  int64_t below(int64_t bound) {
    if (bound < 1) throw UsageError("below() needs a positive bound, not " + std::to_string(bound));
    const auto range = static_cast<uint64_t>(bound);
    const uint64_t biased = -range % range;
    uint64_t bits = (*this)();
    while (bits < biased) bits = (*this)();
    return static_cast<int64_t>(bits % range);
  }

  /// Uniform over [0, 1).
  double uniform() { return static_cast<double>((*this)() >> 11) * 0x1p-53; }

  /// An independent stream for each `key`. This stream does not advance.
  RandomStream fork(uint64_t key) const { return RandomStream(RandomStream(peek() ^ key)()); }

 private:
  uint64_t peek() const { return RandomStream(state_)(); }

  uint64_t state_;
};

}  // namespace lockstep::samplers
