#pragma once

// Reads what Plugin::save wrote, with no World and no Plugin: for inference and for tools.

#include <lockstep/core/error.h>
#include <lockstep/core/state_dict.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// The checkpoints under `path`, newest first, or `path` alone if it is one. They are not checked.
/// Those that the run has abandoned by going back are left out.
std::vector<std::filesystem::path> list_saved(const std::filesystem::path& path);

/// The checkpoint under `root` that was saved with the lowest metric, if any had one.
std::optional<std::filesystem::path> best_saved(const std::filesystem::path& root);

/// The parameters and buffers in a checkpoint, on the CPU. Reads and checks all of the checkpoint,
/// and throws CheckpointError.
StateDict read_saved_weights(const std::filesystem::path& checkpoint);

/// The same for the state that Plugin::add_state stored under `name` on that rank; empty if there
/// is none.
StateDict read_saved_state(const std::filesystem::path& checkpoint, const std::string& name,
                           int rank = 0);

}  // namespace lockstep
