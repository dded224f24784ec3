#pragma once

// An archive is a ZIP file with a pickle, tensors' bytes and TorchScript. LibTorch's reader runs
// that script, and trusts every size. This one takes only the data, and throws CheckpointError.

#include <torch/serialize/input-archive.h>

#include <map>
#include <string_view>

namespace lockstep::detail {

/// The members that are not compressed, without the folder that all are in.
std::map<std::string_view, std::string_view> stored_members(std::string_view zip);

/// Its values take at most a fixed multiple of its size. An object that only its own script could
/// restore comes back empty.
torch::serialize::InputArchive read_as_data(std::string_view zip, c10::Device device);

}  // namespace lockstep::detail
