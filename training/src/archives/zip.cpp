// LibTorch's own ZIP reader inflates members of any size as it opens the file.

#include "archives/archive.h"
#include "archives/byte_reader.h"

namespace lockstep::detail {
namespace {

using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

/// Says that the number is in a ZIP64 record.
constexpr uint32_t kElsewhere = 0xFFFFFFFF;

ByteReader directory_of(const ByteReader& zip) {
  constexpr std::size_t kEndBytes = 22;
  constexpr std::size_t kLocatorBytes = 20;
  require_well_formed(zip.rest.size() >= kEndBytes + kLocatorBytes);
  const ByteReader locator = zip.after(zip.rest.size() - kEndBytes - kLocatorBytes);
  if (!locator.rest.starts_with("PK\6\7"))
    return zip.after(locator.after(kLocatorBytes + 16).number<uint32_t>());
  return zip.after(zip.after(locator.after(8).number<uint64_t>()).after(48).number<uint64_t>());
}

}  // namespace

std::map<std::string_view, std::string_view> stored_members(std::string_view bytes) {
  const ByteReader zip{bytes};
  std::map<std::string_view, std::string_view> members;
  for (ByteReader directory = directory_of(zip); directory.rest.starts_with("PK\1\2");) {
    const ByteReader entry{directory.take(46)};
    const std::string_view name = directory.take(entry.after(28).number<uint16_t>());
    ByteReader extra{directory.take(entry.after(30).number<uint16_t>())};
    directory.take(entry.after(32).number<uint16_t>());
    const auto wide_number = [&](std::size_t place) -> uint64_t {
      const auto number = entry.after(place).number<uint32_t>();
      return number != kElsewhere ? number : extra.number<uint64_t>();
    };
    if (!extra.rest.empty()) extra.take(4);
    const uint64_t size = wide_number(24);
    wide_number(20);
    const ByteReader local = zip.after(wide_number(42));
    if (entry.after(10).number<uint16_t>() != 0) continue;
    members[name.substr(name.find('/') + 1)] =
        local.after(30 + local.after(26).number<uint16_t>() + local.after(28).number<uint16_t>())
            .take(size);
  }
  return members;
}

}  // namespace lockstep::detail
