#pragma once

// A buffer may be expanded, sparse, conjugated, or made in inference mode. Ordinary writes and
// files take none of these.

#include <ATen/core/Tensor.h>

#include <vector>

namespace lockstep::detail {

/// Strided views that together hold each of a tensor's numbers once: a sparse one's indices and
/// then its values, or an expanded one without its repeats.
std::vector<at::Tensor> parts_of(const at::Tensor& tensor);

/// Gives `tensor` these values, in its own type and on its own device. It keeps its memory if that
/// can hold them.
void assign(const at::Tensor& tensor, const at::Tensor& value);

/// `value`, or else a copy, in a form that safetensors has, and at least in fp32.
/// docs/contributing/checkpoint-format.md describes the forms.
at::Tensor to_stored(const at::Tensor& value);
/// The way back, for a value that is to go into `like`. Anything else is returned as it is.
at::Tensor from_stored(const at::Tensor& stored, const at::Tensor& like);

}  // namespace lockstep::detail
