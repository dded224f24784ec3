#include "training/run_folder.h"

#include <lockstep/plugin/saved.h>
#include <sys/file.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <thread>

namespace lockstep::vocoder {
namespace {

/// A killed rank may hold its lock for a moment after its launcher has gone.
bool lock_patiently(std::FILE* file) {
  for (int attempt = 0; attempt < 40; ++attempt) {
    // Any other failure means a file system without locks, on which the run may still go on.
    if (::flock(::fileno(file), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return false;
}

/// Others' files in the same folders stay.
void remove_starting_with(const fs::path& folder, std::string_view prefix) {
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    if (entry.path().filename().native().starts_with(prefix)) fs::remove_all(entry.path());
  }
}

/// A name with a line break is put in quotes, with C's escapes. No other starts with a quote.
std::string as_line(const std::string& name) {
  if (name.find_first_of("\n\r") == std::string::npos) return name;
  std::string line = "\"";
  for (const char c : name) {
    if (std::string_view("\n\r\"\\").find(c) != std::string_view::npos) line += '\\';
    line += c == '\n' ? 'n' : c == '\r' ? 'r' : c;
  }
  return line + '"';
}

void write_lines(const fs::path& path, const auto& lines) {
  std::string text;
  for (const std::string& line : lines) text += as_line(line) + '\n';
  write_file(path, text);
}

/// A folder that no run has begun in may have the user's own files under a run's names.
void require_free_names(const RunPaths& paths) {
  std::vector<fs::path> files{paths.settings(), paths.validation(), paths.held_out(),
                              paths.skipped(),  paths.report(),     paths.recording()};
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(paths.samples(), error)) {
    if (entry.path().filename().native().starts_with("step-")) files.push_back(entry.path());
  }
  for (const fs::path& file : files) {
    if (!fs::is_regular_file(file, error) || fs::is_empty(file, error)) continue;
    throw UsageError("the run would replace " + file.string() +
                     "; give another --out, or --overwrite to let it");
  }
}

}  // namespace

fs::path RunPaths::sample(int64_t step) const {
  std::string digits = std::to_string(step);
  if (digits.size() < 8) digits.insert(0, 8 - digits.size(), '0');
  return samples() / ("step-" + digits + ".wav");
}

bool RunPaths::holds_run() const {
  std::error_code error;
  try {
    return !list_saved(checkpoints()).empty() ||
           (fs::exists(metrics(), error) && !fs::is_empty(metrics(), error));
  } catch (const CheckpointError& unreadable) {
    throw UsageError(unreadable.what());
  }
}

RunFolder::RunFolder(RunPaths paths, StartMode mode, const LaunchMarks& marks)
    : paths_(std::move(paths)), mode_(mode), marks_(marks.own) {
  const std::string out = "--out " + paths_.root.string();
  is_new_ = prepare_folder(paths_.root);
  lock_.reset(std::fopen((paths_.root / ".lock").c_str(), "ae"));
  folder_.reset(std::fopen(paths_.root.c_str(), "re"));
  if (!lock_ || !folder_) throw UsageError("cannot write in " + out + ": " + std::strerror(errno));
  if (!lock_patiently(lock_.get())) {
    throw UsageError("another run is writing to " + out + "; stop it, or give another folder");
  }
  std::ifstream file(paths_.launches());
  std::set<std::string> stored{std::istream_iterator<std::string>(file), {}};
  const bool holds_run = paths_.holds_run();
  if (!file.is_open() && holds_run) stored.insert(kUnmarked);
  if (!file.is_open() && !holds_run && mode_ != StartMode::overwrite) require_free_names(paths_);
  is_restart_ =
      std::ranges::any_of(stored, [&](const auto& mark) { return marks.earlier.contains(mark); });
  if (is_restart_) mode_ = StartMode::resume;
  if (mode_ == StartMode::resume) marks_.merge(stored);
  if (mode_ == StartMode::fresh && holds_run) {
    throw UsageError(out +
                     " already holds a run; add --resume to go on with it or --overwrite to "
                     "delete it, or give another folder");
  }
}

/// A run that was refused before it began leaves no folder behind.
RunFolder::~RunFolder() {
  if (!is_new_) return;
  std::error_code ignored;
  fs::remove(paths_.root / ".lock", ignored);
  fs::remove(paths_.root, ignored);
}

std::string RunFolder::stored_config() const {
  if (mode_ != StartMode::resume || !paths_.holds_run()) return "";
  return read_text(paths_.settings(), "run's settings", 1 << 20);
}

void RunFolder::begin(const std::string& config, const std::vector<std::string>& held_out,
                      const std::vector<std::string>& skipped) {
  is_new_ = false;
  // First, so that after a kill the other files are known to be a run's.
  if (!fs::exists(paths_.launches()) && !paths_.holds_run()) write_file(paths_.launches(), "");
  if (mode_ == StartMode::overwrite) {
    remove_starting_with(paths_.checkpoints(), "step-");
    remove_starting_with(paths_.samples(), "step-");
    remove_starting_with(paths_.tensorboard(), "events.out.tfevents.");
    for (const auto& file : {paths_.metrics(), paths_.validation(), paths_.report()}) {
      fs::remove(file);
      fs::remove(RunPaths::dropped(file));
    }
  }
  fs::create_directories(paths_.samples());
  write_file(paths_.settings(), config);
  write_lines(paths_.held_out(), held_out);
  skipped.empty() ? void(fs::remove(paths_.skipped())) : write_lines(paths_.skipped(), skipped);
  // Last: a restart must not take what is left of the old run for its own.
  write_lines(paths_.launches(), marks_);
}

fs::path RunFolder::anchor() const {
  return "/proc/self/fd/" + std::to_string(::fileno(folder_.get()));
}

fs::path RunFolder::present_name(const fs::path& last) const {
  std::error_code error;
  for (const fs::path& name : {last, fs::read_symlink(anchor(), error)}) {
    if (fs::equivalent(anchor(), name, error)) return name;
  }
  return {};
}

}  // namespace lockstep::vocoder
