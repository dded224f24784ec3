#pragma once

// Views of dense tensors in memory order, which is the order that the kernels work in.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <cstdint>

namespace lockstep::detail {

inline bool is_half(c10::ScalarType dtype) {
  return dtype == c10::kHalf || dtype == c10::kBFloat16;
}

/// To the kernels, a complex element is two real ones.
inline std::int64_t real_count(const at::Tensor& tensor) {
  return tensor.is_complex() ? 2 * tensor.numel() : tensor.numel();
}

inline c10::ScalarType real_type(const at::Tensor& tensor) {
  return c10::toRealValueType(tensor.scalar_type());
}

/// Safetensors has no complex type of 128 bits, so such a tensor is stored as pairs.
inline at::Tensor to_stored(const at::Tensor& value) {
  return value.scalar_type() == c10::kComplexDouble ? at::view_as_real(value) : value;
}

inline at::Tensor from_stored(const at::Tensor& stored, const at::Tensor& like) {
  const bool pairs = like.is_complex() && stored.scalar_type() == c10::kDouble &&
                     stored.dim() > 0 && stored.size(-1) == 2;
  return pairs ? at::view_as_complex(stored.contiguous()) : stored;
}

/// Writes through this view bump no version counter of `dense`.
inline at::Tensor flat(const at::Tensor& dense) {
  return dense.variable_data().as_strided({dense.numel()}, {1});
}

inline at::Tensor bytes_of(const at::Tensor& dense) {
  return flat(dense).view(c10::kByte);
}

/// The start of `run` with the shape and strides of `like`. Autograd does not take it for a view,
/// so it can be a `.grad`, and it has a version counter of its own.
inline at::Tensor shaped(const at::Tensor& run, const at::Tensor& like) {
  return run.as_strided(like.sizes(), like.strides()).variable_data();
}

/// A copy of `value` with the strides and the device of `like`.
inline at::Tensor laid_out(const at::Tensor& value, const at::Tensor& like, c10::ScalarType dtype) {
  return at::empty_strided(like.sizes(), like.strides(), like.options().dtype(dtype))
      .copy_(value.detach());
}

/// A contiguous CPU copy that shares nothing with `value`.
inline at::Tensor snapshot(const at::Tensor& value, c10::ScalarType dtype) {
  return value.detach().to(c10::Device(c10::kCPU), dtype, false, true,
                           c10::MemoryFormat::Contiguous);
}

/// Runs in flat buffers start on a cache line, which also suits 16-byte device accesses.
inline std::int64_t padded(std::int64_t elements) {
  return (elements + 31) / 32 * 32;
}

}  // namespace lockstep::detail
