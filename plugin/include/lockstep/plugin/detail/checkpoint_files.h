// Checkpoint folders, as docs/checkpoint-format.md describes them. One process at a time writes
// under a root. Failures are CheckpointErrors that name the file and the cause.
#pragma once

#include <lockstep/core/error.h>
#include <lockstep/core/state_dict.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

namespace lockstep::detail {

/// The files are not as they were written. Any other failure to read may pass.
struct DamageError : CheckpointError {
  using CheckpointError::CheckpointError;
};

/// The value that marks a rescue checkpoint. It holds Retention::run.
inline constexpr const char* kRescuer = "rescued_by";

struct Retention {
  /// How many of the latest checkpoints stay, the new one included. 0 keeps all.
  int keep_last = 3;
  /// The new checkpoint's score. The one with the lowest stays as the best. NaN and infinity count
  /// as none.
  std::optional<double> metric{};
  /// The last step under the root that is in the new checkpoint's past; by default its own. Later
  /// ones are abandoned, unless this `run` has rescued them.
  std::optional<int64_t> follows{};
  std::string run{};
};

/// Passes its argument the values of the tensors that are on the meta device, in any order.
using Put = std::function<void(const std::string&, const at::Tensor&)>;
using Fill = std::function<void(const Put&)>;

struct Checkpoint {
  std::filesystem::path path;
  int64_t step = 0;
  std::optional<double> metric;
  StateDict state;
};

/// `root/step-NNNNNNNN`
std::filesystem::path checkpoint_path(const std::filesystem::path& root, int64_t step);
/// Publishes that folder atomically and durably, replacing one of that step, and then
/// prunes earlier steps. Tensors named "model/NAME" go to model.safetensors as NAME.
std::filesystem::path write_checkpoint(const std::filesystem::path& root, int64_t step,
                                       const StateDict& state, const Retention& retention,
                                       const Fill& fill = {});
/// Whether this run's history has a checkpoint of that step or a later one.
bool has_reached(const std::filesystem::path& root, int64_t step, const Retention& retention);
/// Makes an absolute path's folders.
void create_durably(const std::filesystem::path& folder);

/// Reads one checkpoint into CPU tensors, and checks every byte of it.
Checkpoint read_checkpoint(const std::filesystem::path& one);

/// The checkpoints under `root`, highest step first, damaged ones included and abandoned ones not.
/// None if it is missing.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& root);

/// The checkpoint with the lowest metric, and the latest of equals, among those whose manifest is
/// intact and whose files have the right sizes.
std::optional<std::filesystem::path> best_checkpoint(const std::filesystem::path& root);

bool is_abandoned(const std::filesystem::path& one);

/// Whether `path` is one checkpoint, sound or damaged, as opposed to a root or anything else.
bool is_checkpoint(const std::filesystem::path& path);

}  // namespace lockstep::detail
