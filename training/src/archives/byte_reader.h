#pragma once

#include <lockstep/core/error.h>

#include <cstring>
#include <string_view>

namespace lockstep::detail {

inline void require_well_formed(bool condition) {
  if (!condition) throw CheckpointError("its archive is malformed");
}

/// Takes bytes from the front of `rest`.
struct ByteReader {
  std::string_view take(std::uint64_t count) {
    require_well_formed(count <= rest.size());
    return std::exchange(rest, rest.substr(count)).substr(0, count);
  }
  /// Little-endian.
  template <typename Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  ByteReader after(std::uint64_t count) const {
    ByteReader later = *this;
    later.take(count);
    return later;
  }

  std::string_view rest;
};

}  // namespace lockstep::detail
