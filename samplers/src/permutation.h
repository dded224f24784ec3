#pragma once

#include <lockstep/samplers/random_stream.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

namespace lockstep::samplers {

/// A shuffle of 0 to size - 1 that takes no memory: a Feistel network over the next power of four,
/// applied again until the result is in range. Checkpoints depend on every constant here.
class Permutation {
 public:
  Permutation(int64_t size, RandomStream random)
      : size_(size), half_bits_(std::max<int>(kLeastHalfBits, (bit_count(size_) + 1) / 2)) {
    for (uint64_t& key : keys_) key = random();
  }

  int64_t operator()(int64_t position) const {
    const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
    auto value = static_cast<uint64_t>(position);
    do {
      uint64_t left = value >> half_bits_;
      uint64_t right = value & mask;
      for (const uint64_t key : keys_) {
        left ^= RandomStream(key + right)() & mask;
        std::swap(left, right);
      }
      value = left << half_bits_ | right;
    } while (value >= size_);
    return static_cast<int64_t>(value);
  }

 private:
  // Narrower halves mix too slowly, and favour some orders.
  static constexpr int kLeastHalfBits = 4;

  static int bit_count(uint64_t size) { return static_cast<int>(std::bit_width(size - 1)); }

  uint64_t size_;
  int half_bits_;
  std::array<uint64_t, 8> keys_{};
};

}  // namespace lockstep::samplers
