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
  return fs::file_size(folder / kModelFile, missing) == manifest.model.bytes &&
         fs::file_size(folder / kStateFile, missing) == manifest.state.bytes;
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

std::string StepFolder::rescuer() const {
  if (!manifest || !manifest->values.contains(detail::kRescuer)) return {};
  return manifest->values.at(detail::kRescuer);
}

std::vector<StepFolder> step_folders(const fs::path& root) {
  std::vector<StepFolder> folders;
  if (!fs::exists(root)) return folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(root)) {
    const auto step = step_in_name(entry.path().filename().string());
    if (!step || !entry.is_directory()) continue;
    if (entry.path().extension() == kReplacedSuffix && fs::exists(root / entry.path().stem())) {
      continue;
    }
    if (detail::is_abandoned(entry.path())) continue;
    const auto manifest = intact_manifest(entry.path());
    folders.push_back(
        {*step, entry.path(), manifest, manifest && has_sizes(entry.path(), *manifest)});
  }
  std::sort(folders.begin(), folders.end(),
            [](const StepFolder& a, const StepFolder& b) { return a.step > b.step; });
  return folders;
}

Manifest read_manifest(const fs::path& folder) {
  return reading(folder / kManifestFile, [&] {
    File file(folder / kManifestFile, File::Mode::Read);
    if (file.size() > storage::kMaxJsonBytes) throw Fault("it is over the limit of 64 MiB");
    std::string text(file.size(), '\0');
    file.read(text.data(), text.size());
    return storage::parse_manifest(text);
  });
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

}  // namespace lockstep::storage
