#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace lockstep::detail {

/// An fp32 tensor with the shape and strides of `like`, which takes no memory until an operator
/// uses it. `make` then gives its values, in memory of their own on `beside`'s device. It needs the
/// fallback of Note [Operators on weights].
at::Tensor deferred(const at::Tensor& like, const at::Tensor& beside,
                    std::function<at::Tensor()> make);
/// Does nothing to any other tensor.
void make_if_deferred(const at::Tensor& tensor);

}  // namespace lockstep::detail
