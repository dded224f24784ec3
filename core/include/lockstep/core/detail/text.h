#pragma once

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>
#include <lockstep/core/error.h>

#include <array>
#include <charconv>
#include <exception>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Throws UsageError, with the parts as its message, unless `condition` holds.
template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw UsageError(c10::str(parts...));
}

/// The message of an exception, without LibTorch's stack trace.
inline std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& thrown) {
    return thrown.what_without_backtrace();
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "an exception that is no std::exception";
  }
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
