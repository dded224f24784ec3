#include "data/clip_list.h"

#include <algorithm>
#include <deque>
#include <set>

#include "data/audio_file.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {
namespace {

/// A run that is kept among the data holds a copy of a held-out clip and a model's own output.
bool is_run_output(const fs::path& file) {
  const RunPaths run{file.parent_path() / ".."};
  const bool has_the_name = file.filename() == run.recording().filename() ||
                            file.filename().native().starts_with("step-");
  std::error_code error;
  return has_the_name && fs::exists(run.held_out(), error) &&
         fs::equivalent(file.parent_path(), run.samples(), error);
}

ClipList find_clips(const fs::path& data) {
  std::error_code error;
  const auto status = fs::status(data, error);
  if (error) throw UsageError("cannot read --data " + data.string() + ": " + error.message());
  if (!fs::is_directory(status)) {
    if (has_audio_extension(data.string())) return {data.parent_path(), {data.filename()}};
    return read_file_list(data);
  }
  if (fs::is_regular_file(data / "metadata.csv", error)) {
    auto list = read_file_list(data / "metadata.csv");
    list.notes.push_back("using the clips listed in " + (data / "metadata.csv").string());
    return list;
  }
  return search_folder(data, has_audio_extension);
}

}  // namespace

// Follows links, and enters each folder once. Sorting makes the result independent of the order
// in which the file system lists entries.
ClipList search_folder(const fs::path& root, bool (*wanted)(std::string_view name)) {
  ClipList list{root};
  std::error_code error;
  std::set<fs::path> visited;
  for (std::deque<std::string> pending{""}; !pending.empty(); pending.pop_front()) {
    const std::string& prefix = pending.front();
    if (!visited.insert(fs::canonical(root / prefix, error)).second) {
      continue;
    }
    std::set<std::string> folders;
    const fs::directory_iterator entries(root / prefix, error);
    if (error) {
      const auto problem = "cannot read " + (root / prefix).string() + ": " + error.message();
      if (prefix.empty()) throw UsageError(problem);
      list.notes.push_back(problem);
    }
    for (const auto& entry : entries) {
      const std::string name = entry.path().filename();
      if (name.starts_with('.')) continue;
      if (entry.is_directory(error)) {
        folders.insert(prefix + name + "/");
      } else if (wanted(name) && !is_run_output(entry.path())) {
        list.names.push_back(prefix + name);
      }
      if (list.names.size() > kMaxClips) return list;
    }
    pending.insert(pending.end(), folders.begin(), folders.end());
  }
  std::ranges::sort(list.names);
  return list;
}

void check_clip_count(const fs::path& data, size_t count) {
  if (count <= kMaxClips) return;
  throw UsageError(data.string() + " has more than " + count_of(kMaxClips, "clip") +
                   "; give a list of a part of them");
}

ClipList list_clips(const fs::path& data) {
  ClipList list = find_clips(data);
  if (list.names.empty()) {
    throw UsageError("there is no audio in " + data.string() +
                     "; give a folder with WAV, FLAC, Ogg or MP3 files, or a list of them");
  }
  check_clip_count(data, list.names.size());
  return list;
}

}  // namespace lockstep::vocoder
