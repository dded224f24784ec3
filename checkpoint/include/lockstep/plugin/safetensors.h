#pragma once

#include <lockstep/core/error.h>
#include <lockstep/core/state_dict.h>

#include <filesystem>

namespace lockstep {

/// Reads a safetensors file into CPU tensors; its `__metadata__` becomes `values`. The path may
/// also be a model in Hugging Face's form: a NAME.safetensors.index.json with its shards beside it,
/// or a folder that has a model.safetensors, or else one such index.
///
/// The whole header is checked before any tensor is allocated, and the tensors never take more
/// memory than the file's size. A header may have up to 64 MiB, and a tensor up to 64 dimensions.
/// Throws CheckpointError, with the file and the cause.
StateDict read_safetensors(const std::filesystem::path& path);

/// Writes `state` as a safetensors file in an existing folder. After a crash at any moment `path`
/// is either what it was or the whole new file; on return it is on the disk. A file that it
/// replaces passes on its mode. One that belongs to a checkpoint is refused.
///
/// Tensors may be on any device and have any strides. They are copied piece by piece where needed,
/// which waits for the device. Throws CheckpointError, with the file and the cause.
void write_safetensors(const std::filesystem::path& path, const StateDict& state);

}  // namespace lockstep
