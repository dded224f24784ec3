#include "data/clip_list.h"

#include <algorithm>
#include <deque>
#include <fstream>
#include <set>
#include <span>
#include <unordered_set>

#include "data/audio_file.h"
#include "data/mel_files.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {
namespace {

constexpr size_t kMaxNotes = 100;

/// A run that is kept among the data holds a copy of a held-out clip and a model's own output.
bool is_run_output(const fs::path& file) {
  const RunPaths run{file.parent_path() / ".."};
  const bool has_the_name = file.filename() == run.recording().filename() ||
                            file.filename().native().starts_with("step-");
  std::error_code error;
  return has_the_name && fs::exists(run.held_out(), error) &&
         fs::equivalent(file.parent_path(), run.samples(), error);
}

/// The files of one extension that a search has not taken.
struct PassedOver {
  std::string first;
  int64_t count = 0;

  void add(const std::string& name) {
    if (count++ == 0 || name < first) first = name;
  }
  std::string note(const fs::path& root, const std::string& why) const {
    return c10::str("passing over ", (root / first).string(),
                    count > 1 ? c10::str(" and ", count - 1, " more like it") : "", ": ", why);
  }
};

/// Transcripts and notes, which are no input of any kind.
bool is_text(const fs::path& file) {
  std::string start(512, ' ');
  if (std::error_code error; fs::is_regular_file(file, error))
    std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return start.find('\0') == std::string::npos;
}

/// Mels beside recordings are found by their names later.
ClipList search_recordings(const fs::path& folder) {
  ClipList list = search_folder(
      folder, [](std::string_view name) { return has_audio_extension(name) || is_npy(name); });
  check_clip_count(folder, list.names.size());
  const auto mels = std::ranges::stable_partition(list.names, std::not_fn(is_npy));
  std::unordered_set<std::string_view> stems;
  for (const std::string_view name : std::span(list.names.begin(), mels.begin())) {
    if (!mels.empty()) stems.insert({name, name.substr(0, name.rfind('.'))});
  }
  PassedOver strays;
  for (const std::string_view mel : mels) {
    if (!mel.ends_with(".npy") || !stems.contains(mel.substr(0, mel.rfind('.'))))
      strays.add(std::string(mel));
  }
  list.names.erase(mels.begin(), mels.end());
  if (strays.count > 0) {
    list.notes.push_back(
        strays.note(folder, "only NAME.npy beside a recording is used, or one in --mel-data"));
  }
  return list;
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
  return search_recordings(data);
}

}  // namespace

// Follows links, and enters each folder once. Sorting makes the result independent of the order
// in which the file system lists entries.
ClipList search_folder(const fs::path& root, bool (*wanted)(std::string_view name)) {
  ClipList list{root};
  std::error_code error;
  std::set<fs::path> visited;
  std::map<std::string, PassedOver> others;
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
      } else if (!wanted(name)) {
        others[lowercase(entry.path().extension().native())].add(prefix + name);
      } else if (!is_run_output(entry.path())) {
        list.names.push_back(prefix + name);
      }
      if (list.names.size() > kMaxClips) return list;
    }
    pending.insert(pending.end(), folders.begin(), folders.end());
  }
  std::ranges::sort(list.names);
  for (const auto& [extension, files] : others) {
    if (is_text(root / files.first) || list.notes.size() >= kMaxNotes) continue;
    list.notes.push_back(files.note(
        root, is_pytorch_mel(extension) ? "if it is a mel, lockstep-convert makes a .npy of it"
                                        : "it is not of a kind that is read here"));
  }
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
                     (list.notes.empty() ? "" : " (" + list.notes[0] + ")") +
                     "; give a folder with WAV, FLAC, Ogg or MP3 files, or a list of them");
  }
  check_clip_count(data, list.names.size());
  return list;
}

}  // namespace lockstep::vocoder
