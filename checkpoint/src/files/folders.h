// The checkpoints under a root, as far as their names and manifests tell.
#pragma once

#include <lockstep/checkpoint/detail/checkpoint_files.h>

#include "json_formats.h"

namespace lockstep::storage {

inline constexpr std::string_view kReplacedSuffix = ".replaced";
/// An empty file in a checkpoint that the run has left behind.
inline constexpr const char* kAbandonedFile = "abandoned";

std::string step_folder_name(int64_t step);
std::optional<int64_t> step_in_name(std::string_view name);

struct StepFolder {
  int64_t step;
  std::filesystem::path path;
  /// If it is intact, and could be read.
  std::optional<Manifest> manifest{};
  /// The files also have the sizes that it gives.
  bool complete = false;
  /// Its line is empty if that cannot be told. One that records none is a line by itself.
  detail::Descent descent{};
  bool records_descent = false;

  bool is_rescue() const { return manifest && manifest->values.contains(detail::kRescuer); }
};

StepFolder look_at(const std::filesystem::path& folder, int64_t step);
/// Highest step first, without abandoned ones and those that it is to `skip`.
std::vector<StepFolder> step_folders(const std::filesystem::path& root,
                                     const std::set<int64_t>& skip = {});
/// Whether a checkpoint's folder has a file of that name, and whether `path` leads to one.
bool is_checkpoint_file(const std::string& name);
bool is_in_checkpoint(const std::filesystem::path& path);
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
