#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace lockstep::detail {

/// Stands in `.grad` for a gradient that is in parts on all ranks, so that zero_grad() shows and
/// clipping does not pass in silence. It has the layout of `like` and no values. Any operator but
/// zero_() and detach() throws UsageError.
at::Tensor placeholder(const std::string& name, const at::Tensor& like);

bool is_placeholder(const at::Tensor& tensor);
/// Whether it has been zeroed since the last call.
bool take_zeroing(const at::Tensor& placeholder);

}  // namespace lockstep::detail
