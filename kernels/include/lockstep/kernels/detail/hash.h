#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::detail {

/// A hash that is the same in every process and on every platform, which std::hash is not.
class Hash {
 public:
  Hash& add(std::uint64_t word) {
    // SplitMix64's finaliser.
    std::uint64_t x = (state_ ^ word) + 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    state_ = x ^ (x >> 31);
    return *this;
  }
  Hash& add(std::string_view text) {
    for (const char c : text) add(static_cast<unsigned char>(c));
    return add(text.size());
  }
  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

template <typename Values>
std::uint64_t hash_all(const Values& values) {
  Hash hash;
  for (const auto& value : values) hash.add(value);
  return hash.value();
}

}  // namespace lockstep::detail
