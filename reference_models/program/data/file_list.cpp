#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <unordered_map>

#include "data/audio_file.h"
#include "data/clip_list.h"

// A list's layout is not declared, so it is found by trial: the delimiter and column under which
// the most of the first rows name existing recordings.

namespace lockstep::vocoder {
namespace {

constexpr size_t kTrialRows = 200;
constexpr size_t kTrialColumns = 32;
/// A line break stands for "the whole line is the path".
constexpr std::string_view kDelimiters = "|\t,;\n";

/// A quote opens a field only if its partner closes it: LJSpeech has unbalanced ones.
std::optional<std::string> take_quoted(std::string_view& rest, char delimiter) {
  size_t at = rest.find_first_not_of(' ');
  if (at == std::string_view::npos || (rest[at] != '"' && rest[at] != '\'')) return std::nullopt;
  const char quote = rest[at];
  std::string field;
  for (++at; at < rest.size(); ++at) {
    if (rest[at] == quote && (at + 1 == rest.size() || rest[at + 1] != quote)) {
      const size_t end = rest.find_first_not_of(' ', at + 1);
      if (end != std::string_view::npos && rest[end] != delimiter) break;
      rest.remove_prefix(end == std::string_view::npos ? rest.size() : end + 1);
      return field;
    }
    if (rest[at] == quote) ++at;
    field += rest[at];
  }
  return std::nullopt;
}

std::string take_until(std::string_view& rest, char delimiter) {
  const std::string_view field = rest.substr(0, rest.find(delimiter));
  rest.remove_prefix(std::min(rest.size(), field.size() + 1));
  return std::string(field);
}

bool mentions_audio(std::string_view text) {
  while (!text.empty()) {
    const std::string_view cell = text.substr(0, text.find_first_of(kDelimiters));
    if (has_audio_extension(trim(cell))) return true;
    text.remove_prefix(std::min(text.size(), cell.size() + 1));
  }
  return false;
}

/// A line, or several where a spreadsheet has quoted a cell with line breaks in it.
std::string take_row(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find('\n'));
  size_t end = line.size();
  // LJSpeech's rows, with their bars and stray quotes, never go on.
  if (line.find('|') == std::string_view::npos && std::ranges::count(line, '"') % 2 == 1) {
    size_t close = rest.find('"', end);
    while (close != std::string_view::npos && rest.substr(close).starts_with("\"\"")) {
      close = rest.find('"', close + 2);
    }
    const bool closes_cell =
        close != std::string_view::npos &&
        (close + 1 == rest.size() || kDelimiters.find(rest[close + 1]) != std::string_view::npos);
    // Two stray quotes must not swallow the clips between them.
    if (closes_cell && !mentions_audio(rest.substr(end, close - end))) {
      end = std::min(rest.find('\n', close), rest.size());
    }
  }
  if (end > kMaxRowBytes) {
    throw UsageError(c10::str("the file list has a row of ", end, " bytes, which starts with '",
                              line.substr(0, 60), "', and the limit is ", kMaxRowBytes,
                              "; list one recording a line"));
  }
  std::string row(rest.substr(0, end));
  rest.remove_prefix(std::min(rest.size(), end + 1));
  return row;
}

struct ListLayout {
  char delimiter = '\n';
  size_t column = 0;

  std::string field(std::string_view row) const {
    std::string value;
    for (size_t n = 0; n <= column; ++n) {
      auto quoted = take_quoted(row, delimiter);
      value = quoted ? std::move(*quoted) : take_until(row, delimiter);
    }
    return std::string(trim(value));
  }
};

/// Finds the recording that a field names.
class ClipFinder {
 public:
  explicit ClipFinder(fs::path root) : root_(std::move(root)) {}

  std::optional<std::string> operator()(std::string name) {
    if (name.empty() || name.size() > PATH_MAX) return std::nullopt;
    if (auto found = in_usual_folders(name)) return found;
    if (name.find('\\') == std::string::npos) return std::nullopt;
    std::ranges::replace(name, '\\', '/');
    return in_usual_folders(name);
  }

 private:
  std::optional<std::string> in_usual_folders(const std::string& name) {
    // LJSpeech keeps its audio in wavs/, and Common Voice in clips/.
    for (const char* folder : {"", "wavs", "clips"}) {
      const fs::path path = (fs::path(folder) / name).lexically_normal();
      std::error_code error;
      if (has_audio_extension(name)) {
        if (fs::exists(root_ / path, error)) return path.string();
        continue;
      }
      const auto& files = by_stem(path.parent_path());
      if (const auto file = files.find(path.filename()); file != files.end()) {
        return path.parent_path() / file->second;
      }
    }
    return std::nullopt;
  }

  const std::unordered_map<std::string, std::string>& by_stem(const fs::path& folder) {
    const auto [files, is_new] = folders_.try_emplace(folder);
    if (!is_new) return files->second;
    std::error_code error;
    for (const auto& entry : fs::directory_iterator(root_ / folder, error)) {
      const std::string name = entry.path().filename();
      if (!has_audio_extension(name)) continue;
      // Of several formats, WAV sorts last, and one that is read beats one that is not.
      const auto rank = [](const std::string& one) {
        return std::tuple(has_readable_extension(one), lowercase(one), one);
      };
      std::string& chosen = files->second[entry.path().stem()];
      if (rank(name) > rank(chosen)) chosen = name;
    }
    return files->second;
  }

  fs::path root_;
  std::map<fs::path, std::unordered_map<std::string, std::string>> folders_;
};

bool is_blank_row(std::string_view row) {
  return trim(row).find_first_not_of("|\t,; \"") == std::string_view::npos;
}

bool is_comment_row(std::string_view row) {
  return trim(row).starts_with('#');
}

size_t count_entries(std::string_view text) {
  size_t count = 0;
  while (!text.empty() && count <= kMaxClips) {
    const std::string row = take_row(text);
    if (!is_blank_row(row) && !is_comment_row(row)) ++count;
  }
  return count;
}

ListLayout find_layout(std::string_view text, ClipFinder& find, const fs::path& list,
                       std::vector<std::string>& notes) {
  std::vector<std::string> rows;
  while (!text.empty() && rows.size() < kTrialRows) {
    if (auto row = take_row(text); !is_blank_row(row)) rows.push_back(std::move(row));
  }
  if (rows.empty()) throw UsageError(list.string() + " is empty; list one recording a line");

  ListLayout best;
  ptrdiff_t most = 0;
  bool tied = false;
  for (const char delimiter : kDelimiters) {
    for (size_t column = 0; column < kTrialColumns; ++column) {
      const ListLayout layout{delimiter, column};
      const auto found = std::ranges::count_if(
          rows, [&](const std::string& row) { return find(layout.field(row)).has_value(); });
      if (found > most) {
        best = layout;
        most = found;
        tied = false;
      } else if (found == most && delimiter == best.delimiter) {
        tied = tied || std::ranges::any_of(rows, [&](const std::string& row) {
                 return find(layout.field(row)) != find(best.field(row));
               });
      }
    }
  }
  if (most == 0) {
    throw UsageError("none of the first " + count_of(std::ssize(rows), "line") + " of " +
                     list.string() + ", such as '" + rows.back().substr(0, 80) +
                     "', names a recording that exists; paths are relative to the list's folder");
  }
  if (tied) {
    notes.push_back(list.string() + " names recordings in several columns; using column " +
                    std::to_string(best.column + 1));
  }
  return best;
}

}  // namespace

ClipList read_file_list(const fs::path& list) {
  const std::string text = read_text(list, "file list", kMaxListBytes);
  ClipList clips{list.has_parent_path() ? list.parent_path() : "."};
  ClipFinder find(clips.root);
  const ListLayout layout = find_layout(text, find, list, clips.notes);

  std::string_view rest = text;
  size_t missing = 0;
  for (int64_t line = 1; !rest.empty() && clips.names.size() <= kMaxClips; ++line) {
    const std::string row = take_row(rest);
    line += std::ranges::count(row, '\n');
    if (is_blank_row(row)) continue;
    const std::string field = layout.field(row);
    const auto found = find(field);
    // A file's own name may start with '#'.
    if (is_comment_row(row) && !(found && field.starts_with('#'))) continue;
    if (found || has_audio_extension(field) || !clips.names.empty()) {
      // After the headers every row is a clip, and counting them is far quicker than finding them.
      if (clips.names.empty()) check_clip_count(list, 1 + count_entries(rest));
      missing = found ? 0 : missing + 1;
      if (missing > kMaxMissingInARow) {
        throw UsageError(c10::str("more than ", kMaxMissingInARow, " rows of ", list.string(),
                                  " in a row name no recording that exists, up to line ", line,
                                  " ('", row.substr(0, 80),
                                  "'); mend their paths, or remove them"));
      }
      // What does not exist stays in the list, to be reported with the other unusable clips.
      clips.names.push_back(found.value_or(field.empty() ? std::string(trim(row)) : field));
    } else {
      clips.notes.push_back("line " + std::to_string(line) + " of " + list.string() + " ('" +
                            row.substr(0, 60) + "') names no recording, and is taken for a header");
    }
  }
  return clips;
}

}  // namespace lockstep::vocoder
