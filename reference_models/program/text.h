#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep::vocoder {

namespace fs = std::filesystem;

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

/// Without surrounding white space, no-break spaces included.
std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
/// With U+FFFD for each byte that is not UTF-8, as a file's name may have.
std::string valid_utf8(std::string_view bytes);

std::string fixed(double value, int decimals);
std::string significant(double value, int digits = 3);
/// "1 clip", "2 clips".
std::string count_of(int64_t count, const std::string& noun);

}  // namespace lockstep::vocoder
