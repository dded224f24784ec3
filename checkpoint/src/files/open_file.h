#pragma once

#include <lockstep/checkpoint/detail/saved_files.h>

#include "folders.h"
#include "tensor_file.h"

namespace lockstep::detail {

struct SavedFiles::File {
  explicit File(std::filesystem::path of) : path(std::move(of)), input(path) {}

  std::filesystem::path path;
  storage::InputFile input;
  storage::Header header;
  /// Only a checkpoint's files have one.
  std::optional<storage::Digest> digest;
  /// The rank that wrote it, if it is a part.
  std::optional<int> part;
};

}  // namespace lockstep::detail
