#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep::detail {

/// XXH3, which unlike std::hash is the same in every process. Nothing stored depends on it.
class Hash {
 public:
  Hash& add(std::string_view bytes);
  Hash& add(std::uint64_t word);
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
