#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::amp::detail {

/// Which slices of a tensor stay along one dimension, and which are added behind them.
struct Resize {
  /// Checks Plugin::resize()'s arguments, and copies them to the parameter's device. Throws
  /// UsageError.
  Resize(const at::Tensor& parameter, const at::Tensor& keep, const at::Tensor& add,
         std::int64_t along);

  /// For the weights or their like, and for moments, whose added slices are zero.
  at::Tensor values(const at::Tensor& whole) const;
  at::Tensor moments(const at::Tensor& whole) const;

  std::int64_t dim;
  /// Indices.
  at::Tensor kept;
  at::Tensor added;
};

}  // namespace lockstep::amp::detail
