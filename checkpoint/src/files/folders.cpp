#include "folders.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace lockstep::storage {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStepPrefix = "step-";

bool has_sizes(const fs::path& folder, const Manifest& manifest) {
  std::error_code missing;
  return std::ranges::all_of(manifest.files, [&](const auto& file) {
    return fs::file_size(folder / file.first, missing) == file.second.bytes;
  });
}

}  // namespace

std::string step_folder_name(int64_t step) {
  const std::string digits = std::to_string(step);
  return std::string(kStepPrefix) + std::string(8 - std::min<size_t>(digits.size(), 8), '0') +
         digits;
}

std::optional<int64_t> step_in_name(std::string_view name) {
  if (name.ends_with(kReplacedSuffix)) name.remove_suffix(kReplacedSuffix.size());
  if (!name.starts_with(kStepPrefix)) return std::nullopt;
  int64_t step = -1;
  std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  if (step < 0 || name != step_folder_name(step)) return std::nullopt;
  return step;
}

StepFolder look_at(const fs::path& folder, int64_t step) {
  StepFolder found{step, folder, intact_manifest(folder)};
  found.complete = found.manifest && has_sizes(folder, *found.manifest);
  std::error_code error;
  found.records_descent = fs::exists(folder / kDescentFile, error) || error;
  if (!found.records_descent) {
    if (found.manifest) found.descent.line = checksum_of(format_manifest(*found.manifest));
    return found;
  }
  try {
    found.descent = parse_descent(read_text(folder / kDescentFile));
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): its line stays unknown
  }
  return found;
}

std::vector<StepFolder> step_folders(const fs::path& root, const std::set<int64_t>& skip) {
  std::vector<StepFolder> folders;
  if (!fs::exists(root)) {
    // What lies behind a link to a disk that is not mounted is not known to be empty.
    for (fs::path part = root; part.has_relative_path() && !fs::exists(part);
         part = part.parent_path()) {
      if (!fs::is_symlink(part)) continue;
      throw Fault(part.string() + " is a link to " + fs::read_symlink(part).string() +
                  ", which is not there; mount or restore that, or remove the link");
    }
    return folders;
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    const auto step = step_in_name(entry.path().filename().native());
    if (!step || skip.contains(*step) || !entry.is_directory()) continue;
    if (entry.path().extension() == kReplacedSuffix && fs::exists(root / entry.path().stem())) {
      continue;
    }
    std::error_code unreadable;
    if (!fs::exists(entry.path() / kAbandonedFile, unreadable))
      folders.push_back(look_at(entry.path(), *step));
  }
  std::sort(folders.begin(), folders.end(),
            [](const StepFolder& a, const StepFolder& b) { return a.step > b.step; });
  return folders;
}

Manifest read_manifest(const fs::path& folder) {
  return reading(folder / kManifestFile,
                 [&] { return parse_manifest(read_text(folder / kManifestFile)); });
}

std::optional<Manifest> intact_manifest(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const CheckpointError&) {
    return std::nullopt;
  }
}

std::optional<fs::path> lowest_metric_among(const std::vector<StepFolder>& folders) {
  std::optional<fs::path> best;
  double lowest = INFINITY;
  for (const StepFolder& folder : folders) {
    const auto& manifest = folder.manifest;
    if (folder.complete && manifest && manifest->metric && *manifest->metric < lowest) {
      lowest = *manifest->metric;
      best = folder.path;
    }
  }
  return best;
}

bool is_checkpoint_file(const std::string& name) {
  return name == kManifestFile || name == kModelFile || name == kStateFile || name == kFrozenFile ||
         name == kDescentFile || rank_in_name(kPart, name) || rank_in_name(kOwn, name);
}

bool is_in_checkpoint(const fs::path& path) {
  const fs::path real = fs::weakly_canonical(fs::absolute(path));
  return is_checkpoint_file(real.filename()) && fs::exists(real.parent_path() / kManifestFile) &&
         detail::is_checkpoint(real.parent_path());
}

}  // namespace lockstep::storage

namespace lockstep::detail {

using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

bool is_checkpoint(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return false;
  // A root may hold exported weights, or another program's manifest, so neither decides alone.
  return step_in_name(fs::canonical(path, error).filename().string()) ||
         fs::exists(path / kStateFile, error) || intact_manifest(path);
}

bool has_reached(const fs::path& root, int64_t step, const Descent& descent) {
  return naming_file("list", root, [&] {
    return std::ranges::any_of(step_folders(root), [&](const StepFolder& folder) {
      return folder.step >= step && folder.complete &&
             descent.includes(folder.descent.line, folder.step);
    });
  });
}

std::map<std::string, int64_t> past_of(const fs::path& one) {
  return naming_file("list", one, [&] {
    const fs::path real = fs::canonical(one);
    const int64_t step = read_manifest(real).step;
    StepFolder loaded = look_at(real, step);
    auto& past = loaded.descent.earlier;
    past[loaded.descent.line] = step;
    if (loaded.records_descent || !step_in_name(real.filename().native()) ||
        fs::exists(real / kAbandonedFile))
      return past;
    // Releases that recorded no descent kept the checkpoints that count in a root on one line.
    for (const StepFolder& other : step_folders(real.parent_path())) {
      if (!other.records_descent && other.step < step) past[other.descent.line] = other.step;
    }
    return past;
  });
}

}  // namespace lockstep::detail
