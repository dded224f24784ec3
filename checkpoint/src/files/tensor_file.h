// The safetensors format. All calls throw Fault.
#pragma once

#include "json_formats.h"

namespace lockstep::storage {

inline constexpr const char* kHowToConvert =
    "Convert what Python saved with `lockstep-convert FILE model.safetensors`. Load a script with "
    "torch::jit::load, and a file of torch::save with torch::load";

at::ScalarType dtype_named(const std::string& dtype, const std::string& tensor);
std::string name_of(at::ScalarType dtype, const std::string& tensor);
int64_t bytes_of(const TensorEntry& entry);

/// Its tensors fill the rest of the file exactly. Their offsets count from the file's start.
Header read_header(InputFile& file);

/// A tensor to be written, and what passes its bytes on in row-major order.
struct Output {
  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
  Fill fill;
};

/// Keeps the order of tensors whose elements are equally wide.
void write_tensors(std::vector<Output> tensors, const std::map<std::string, std::string>& values,
                   const Write& write);

/// The bytes of a contiguous CPU tensor.
inline std::string_view bytes_in(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

/// An item that is not split.
Output whole_output(const detail::Snapshot& snapshot, const detail::Snapshot::Item& item);

}  // namespace lockstep::storage
