#pragma once

#include <ATen/core/Tensor.h>

// Convolutions with "same" padding over [channels, batch, time] signals; see Note [Channel-major
// signals]. A weight is [out, in * kernel] with an odd kernel, and all arguments share one type.

namespace lockstep::reference_models::detail {

at::Tensor convolve(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

/// sum + weight * x, for a kernel of 1.
at::Tensor add_convolved(const at::Tensor& sum, const at::Tensor& x, const at::Tensor& weight);

/// The weights of one WaveNet layer. Each has the filter's rows, then the gate's.
struct GateWeights {
  at::Tensor hidden;
  at::Tensor condition;
  at::Tensor bias;
};

/// tanh(filter) * sigmoid(gate), where both are a dilated convolution of `hidden` plus a 1x1
/// convolution of `condition`. It is one autograd node, which can be differentiated once.
at::Tensor gated_convolve(const at::Tensor& hidden, const at::Tensor& condition,
                          const GateWeights& weights, int64_t dilation);

}  // namespace lockstep::reference_models::detail
