#pragma once

#include <ATen/core/Tensor.h>

// The invertible steps, each one launch forward and one backward. They take signals
// (see Note [Channel-major signals]), in fp32 or fp64 unless they only move values, and can be
// differentiated once.

namespace lockstep::reference_models::detail {

struct Transformed {
  at::Tensor signal;
  /// A term of the log-determinant for each transformed channel.
  at::Tensor logdet;
};

/// scale * (x + loc), with parameters of one element for each channel.
Transformed normalize(const at::Tensor& x, const at::Tensor& loc, const at::Tensor& scale);

struct CouplingForm {
  /// (x - shift) * exp(-log_scale) rather than x * exp(log_scale) + shift.
  bool inverse = false;
  /// The order of the halves of `affine`, and of the result.
  bool log_scale_first = false;
  bool kept_first = true;
};

/// Joins `kept` to `x` transformed by the two halves of `affine`.
Transformed couple(const at::Tensor& kept, const at::Tensor& x, const at::Tensor& affine,
                   CouplingForm form);

/// Moves time into channels: channel factor * k + j at time t is channel k at time factor * t + j.
at::Tensor fold_time(const at::Tensor& x, int64_t factor);
at::Tensor unfold_time(const at::Tensor& x, int64_t factor);

/// log |det matrix|, with shape [1].
at::Tensor log_determinant(const at::Tensor& matrix);

}  // namespace lockstep::reference_models::detail
