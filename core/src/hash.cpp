#include <lockstep/core/detail/hash.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace lockstep::detail {

Hash& Hash::add(std::string_view bytes) {
  state_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), state_);
  return *this;
}

Hash& Hash::add(std::uint64_t word) {
  state_ = XXH3_64bits_withSeed(&word, sizeof word, state_);
  return *this;
}

}  // namespace lockstep::detail
