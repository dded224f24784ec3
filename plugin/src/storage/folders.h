// The checkpoints under a root, as far as their names and manifests tell.
#pragma once

#include <lockstep/plugin/detail/checkpoint_files.h>

#include "json_formats.h"

namespace lockstep::storage {

inline constexpr std::string_view kReplacedSuffix = ".replaced";
inline constexpr std::string_view kModelTensorPrefix = "model/";
/// An empty file in a checkpoint that the run has left behind.
inline constexpr const char* kAbandonedFile = "abandoned";

std::string step_folder_name(int64_t step);
std::optional<int64_t> step_in_name(std::string_view name);

struct StepFolder {
  int64_t step;
  std::filesystem::path path;
  /// If it is intact, and could be read.
  std::optional<Manifest> manifest;
  /// The files also have the sizes that it gives.
  bool complete;

  /// The mark of the run that rescued it; empty for a regular checkpoint.
  std::string rescuer() const;
};

/// Highest step first, without abandoned ones.
std::vector<StepFolder> step_folders(const std::filesystem::path& root);
std::optional<std::filesystem::path> lowest_metric_among(const std::vector<StepFolder>& folders);

Manifest read_manifest(const std::filesystem::path& folder);
std::optional<Manifest> intact_manifest(const std::filesystem::path& folder);

/// naming_file() for reading, which throws DamageError where that is proven.
template <typename Work>
auto reading(const std::filesystem::path& path, const Work& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    const std::string message = "cannot read " + path.string() + ": " + fault.what();
    if (fault.proves_damage) throw detail::DamageError(message);
    throw CheckpointError(message);
  }
}

}  // namespace lockstep::storage
