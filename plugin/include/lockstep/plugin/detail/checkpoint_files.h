// Checkpoint folders, as docs/checkpoint-format.md describes them. One process at a time writes
// under a root. Failures are CheckpointErrors that name the file and the cause.
#pragma once

#include <lockstep/core/error.h>
#include <lockstep/core/state_dict.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace lockstep::detail {

struct Retention {
  /// How many of the latest checkpoints stay, the new one included. 0 keeps all.
  int keep_last = 3;
  /// The new checkpoint's score. The one with the lowest stays as the best. NaN and infinity count
  /// as none.
  std::optional<double> metric{};
};

struct Checkpoint {
  std::filesystem::path path;
  int64_t step = 0;
  std::optional<double> metric;
  StateDict state;
};

/// Publishes `root/step-NNNNNNNN` atomically and durably, replacing one of that step, and then
/// prunes earlier steps. Tensors named "model/NAME" go to model.safetensors as NAME.
std::filesystem::path write_checkpoint(const std::filesystem::path& root, int64_t step,
                                       const StateDict& state, const Retention& retention);

/// Reads one checkpoint into CPU tensors, and checks every byte of it.
Checkpoint read_checkpoint(const std::filesystem::path& one);

/// The checkpoints under `root`, highest step first, damaged ones included. None if it is missing.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& root);

/// The checkpoint with the lowest metric, and the latest of equals, among those whose manifest is
/// intact and whose files have the right sizes.
std::optional<std::filesystem::path> best_checkpoint(const std::filesystem::path& root);

/// Whether `path` is one checkpoint, sound or damaged, as opposed to a root or anything else.
bool is_checkpoint(const std::filesystem::path& path);

}  // namespace lockstep::detail
