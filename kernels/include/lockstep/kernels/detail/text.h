#pragma once

#include <c10/util/StringUtil.h>
#include <lockstep/kernels/error.h>

#include <array>
#include <charconv>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Throws UsageError, with the parts as its message, unless `condition` holds.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw UsageError(c10::str(parts...));
}

/// The shortest text that reads back as exactly `value`.
inline std::string exact(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

/// The first `limit` names, and how many more there are.
inline std::string list_names(const std::vector<std::string>& names, std::size_t limit) {
  std::string text;
  for (std::size_t i = 0; i < names.size() && i < limit; ++i) {
    text += (i > 0 ? ", " : "") + names[i];
  }
  if (names.size() > limit) text += c10::str(" and ", names.size() - limit, " more");
  return text;
}

}  // namespace lockstep::detail
