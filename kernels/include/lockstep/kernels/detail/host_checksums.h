#pragma once

#include <lockstep/kernels/detail/passes.h>

#include <cstdint>
#include <vector>

namespace lockstep::kernels {

/// checksums() of tensors with any strides, on the host. Waits for the device unless there are
/// none.
inline std::vector<std::int64_t> host_checksums(std::vector<at::Tensor> tensors,
                                                c10::Device device) {
  if (tensors.empty()) return {};
  for (at::Tensor& tensor : tensors) {
    if (!tensor.is_non_overlapping_and_dense()) tensor = tensor.detach().contiguous();
  }
  const at::Tensor sums = checksums(tensors, device).cpu();
  return {sums.const_data_ptr<std::int64_t>(), sums.const_data_ptr<std::int64_t>() + sums.numel()};
}

}  // namespace lockstep::kernels
