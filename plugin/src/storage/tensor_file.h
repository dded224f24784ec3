#pragma once

#include <lockstep/core/state_dict.h>

#include "file.h"

namespace lockstep::storage {

/// Reads a safetensors file to its last byte. Throws Fault.
StateDict read_tensors(File& file);

/// Writes a new safetensors file. All calls throw Fault.
class TensorWriter {
 public:
  /// A tensor on the meta device only gets its place, for put() to fill.
  TensorWriter(const std::filesystem::path& path, const StateDict& state);

  void put(const std::string& name, const at::Tensor& tensor);
  /// Syncs and closes the file.
  Digest finish();

 private:
  File file_;
  /// Where each starts, and its length.
  std::map<std::string, std::pair<uint64_t, size_t>> gaps_;
};

}  // namespace lockstep::storage
