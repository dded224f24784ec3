#pragma once

#include "values.h"

namespace lockstep::vocoder {

/// Reads a text file as UTF-8 with "\n" line ends, whether it was saved as UTF-8, UTF-16 or
/// Windows-1252, with or without a byte-order mark. Throws UsageError, calling the file `what`.
std::string read_text(const fs::path& path, const std::string& what, uintmax_t max_bytes);

/// Replaces `path` in one step, so that a kill leaves the old file or the new one.
void write_file(const fs::path& path, std::string_view bytes);

/// Creates the folder for `--out` if need be, and returns whether it did. Throws UsageError if it
/// cannot be written in.
bool prepare_folder(const fs::path& folder);

/// Whether `path` is `folder` or lies below it, once links are followed. Neither need exist.
bool is_within(const fs::path& path, const fs::path& folder);

/// With U+FFFD for each byte that is not UTF-8, as a file's name may have.
std::string valid_utf8(std::string_view bytes);

}  // namespace lockstep::vocoder
