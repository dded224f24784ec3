#pragma once

#include "flow_steps.h"
#include "gated_network.h"

namespace lockstep::reference_models::detail {

/// The network of FloWaveNet's couplings and priors, from `in` channels to twice as many.
GatedNetwork make_wavenet(const Scope& scope, int64_t in, int64_t condition, int64_t width,
                          int64_t layers);

/// y = scale * (x + loc) for each channel, in the type of its input.
class ActNorm {
 public:
  ActNorm(const Scope& scope, int64_t channels);

  /// Sets the parameters that give `x` zero mean and unit deviation.
  void initialize(const at::Tensor& x) const;
  Transformed operator()(const at::Tensor& x) const { return normalize(x, loc_, scale_); }
  at::Tensor invert(const at::Tensor& y) const;

 private:
  at::Tensor loc_, scale_;
};

/// A transposed convolution (kernel 3x32, stride 1x16) and a leaky ReLU, over bands and time.
class Upsampler {
 public:
  explicit Upsampler(const Scope& scope) : conv_(normalized_conv(scope, {1, 1, 3, 32})) {}
  at::Tensor operator()(const at::Tensor& mel) const;

 private:
  Conv conv_;
};

}  // namespace lockstep::reference_models::detail
