#pragma once

// Compact moments to and from fp32, on 1-D tensors. See Note [Coded moments].

#include <ATen/core/Tensor.h>

#include <array>
#include <utility>

namespace lockstep::amp::detail {

/// A run of one of a parameter's moments. Runs start with a block, and end with one or with all.
at::Tensor decode_moment(const std::array<at::Tensor, 3>& codes, int moment, std::int64_t first,
                         std::int64_t count);
void encode_moments(const std::array<at::Tensor, 3>& values, std::int64_t first,
                    const std::array<at::Tensor, 3>& codes);

}  // namespace lockstep::amp::detail
