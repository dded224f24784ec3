#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// What 1-D fp32 values have beyond their fp16 form, in about 2 bytes each.
class PackedRest {
 public:
  /// Waits for the device.
  PackedRest(const at::Tensor& values, const at::Tensor& half);
  /// The values of `half`, which is the run of those that starts at element `first`.
  at::Tensor unpack(const at::Tensor& half, std::int64_t first) const;
  std::size_t nbytes() const { return steps_.nbytes() + places_.nbytes() + outliers_.nbytes(); }

 private:
  /// How many fp32 values each lies from its half form.
  at::Tensor steps_;
  /// Those for which that is too many, since they are outside fp16's normal range.
  at::Tensor places_;
  at::Tensor outliers_;
};

}  // namespace lockstep::detail
