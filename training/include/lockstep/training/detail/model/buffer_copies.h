#pragma once

#include <lockstep/training/detail/model/named_tensor.h>

namespace lockstep::detail {

/// Makes `copies` hold the buffers' values now. Where they fit it keeps their memory, and copies
/// all of those on `device` in one launch.
void copy_buffers_into(std::vector<NamedTensor>& copies, const std::vector<NamedTensor>& buffers,
                       c10::Device device);

/// The way back, for the buffers that have a copy.
void put_buffers_back(const std::vector<NamedTensor>& copies,
                      const std::vector<NamedTensor>& buffers, c10::Device device);

}  // namespace lockstep::detail
