#pragma once

// Compact state to and from fp32, on 1-D tensors. See Note [Remainders] and Note [Coded moments].

#include <ATen/core/Tensor.h>

#include <array>
#include <utility>

namespace lockstep::amp::detail {

inline bool is_remainder(const at::Tensor& master) {
  return master.defined() && master.scalar_type() == c10::kShort;
}

at::Tensor join_master(const at::Tensor& weight, const at::Tensor& remainder);
/// The bf16 weight and the remainder.
std::pair<at::Tensor, at::Tensor> split_master(const at::Tensor& master);

/// One of a parameter's moments, which have `size` elements.
at::Tensor decode_moment(const std::array<at::Tensor, 3>& codes, int moment, std::int64_t size);
void encode_moments(const std::array<at::Tensor, 3>& values,
                    const std::array<at::Tensor, 3>& codes);

}  // namespace lockstep::amp::detail
