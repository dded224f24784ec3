#pragma once

#include <vector>

#include "text.h"

namespace lockstep::vocoder {

inline constexpr size_t kMaxClips = 2'000'000;
inline constexpr size_t kMaxRowBytes = 64 << 10;
inline constexpr size_t kMaxMissingInARow = 10'000;
inline constexpr uintmax_t kMaxListBytes = uintmax_t{512} << 20;

/// The files that `--data` names. They have not been opened, and need not exist.
struct ClipList {
  fs::path root;
  /// Relative to `root`, or absolute. Strings, since an fs::path takes several times the memory.
  std::vector<std::string> names{};
  /// Choices made in reading the list, which the user should see.
  std::vector<std::string> notes{};
};

/// `data` is a folder, an LJSpeech tree, a file list or one recording. A search passes over hidden
/// files and the samples of any run. Throws UsageError if `data` names no file.
ClipList list_clips(const fs::path& data);

/// The files below `root` whose names are `wanted`, sorted, and one more than kMaxClips at most.
/// Its notes tell of all others, unless they are text.
ClipList search_folder(const fs::path& root, bool (*wanted)(std::string_view name));

/// Throws UsageError if `data` has more than kMaxClips.
void check_clip_count(const fs::path& data, size_t count);

/// Reads a list with a path or an LJSpeech-style identifier in any one column.
ClipList read_file_list(const fs::path& list);

}  // namespace lockstep::vocoder
