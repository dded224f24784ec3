#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep::reference_models::detail {

/// left * right, contiguous. It is not differentiable.
at::Tensor matrix_product(const at::Tensor& left, const at::Tensor& right);

}  // namespace lockstep::reference_models::detail
