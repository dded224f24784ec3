#pragma once

#include <cstddef>
#include <string>
#include <utility>

namespace lockstep {

/// Where a collective was called. It fills itself in; pass a string to give the call a tag.
///
/// Reductions match only when all ranks call them from the same line or with the same tag, so that
/// two different metrics are never added together.
struct CallSite {
  // The builtins work on compilers that lack std::source_location.
  // NOLINTBEGIN(google-explicit-constructor)
  CallSite(const char* name = "", const char* in_file = __builtin_FILE(),
           int at_line = __builtin_LINE())
      : tag(name), file(in_file), line(at_line) {}
  CallSite(std::string name, const char* in_file = __builtin_FILE(), int at_line = __builtin_LINE())
      : tag(std::move(name)), file(in_file), line(at_line) {}
  // NOLINTEND(google-explicit-constructor)
  /// Keeps a stray 0, as for a dimension, from passing for a tag.
  CallSite(std::nullptr_t) = delete;

  std::string tag;
  const char* file;
  int line;
};

}  // namespace lockstep
