#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::reference_models::detail {

/// left * right, plus `addend` if that is defined: a matrix, or a column that is repeated. The
/// result is contiguous. It is not differentiable.
at::Tensor matrix_product(const at::Tensor& left, const at::Tensor& right,
                          const at::Tensor& addend = {});

}  // namespace lockstep::reference_models::detail
