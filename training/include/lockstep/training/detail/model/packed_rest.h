#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// What 1-D fp32 values have beyond their fp16 form, in about 2 bytes each.
struct PackedRest {
  /// Waits for the device.
  static PackedRest of(const at::Tensor& values, const at::Tensor& half);
  /// The values of `half`, which is the run of those that starts at element `first`.
  at::Tensor unpack(const at::Tensor& half, std::int64_t first) const;
  std::size_t nbytes() const { return steps.nbytes() + places.nbytes() + outliers.nbytes(); }

  /// How many fp32 values each lies from its half form.
  at::Tensor steps;
  /// Those for which that is too many, since they are outside fp16's normal range.
  at::Tensor places;
  at::Tensor outliers;
};

}  // namespace lockstep::detail
