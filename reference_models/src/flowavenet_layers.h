#pragma once

#include <vector>

#include "layers.h"

namespace lockstep::reference_models::detail {

/// The non-causal WaveNet of FloWaveNet's couplings and priors.
class WaveNet {
 public:
  /// Maps `in` channels to twice as many.
  WaveNet(const Scope& scope, int64_t in, int64_t condition, int64_t width, int64_t layers);

  /// The two halves of the output, in the type of `x`. The layers run in that of `condition`.
  std::vector<at::Tensor> operator()(const at::Tensor& x, const at::Tensor& condition) const;

  const at::Tensor& any_weight() const { return layers_.front().filter.direction(); }

 private:
  struct Layer {
    NormalizedConv filter, gate, residual, skip, filter_condition, gate_condition;
  };
  static std::vector<Layer> make_layers(const Scope& scope, int64_t condition, int64_t width,
                                        int64_t count);

  NormalizedConv front_;
  std::vector<Layer> layers_;
  NormalizedConv final_;
  at::Tensor scale_;
  ZeroConv output_;
};

/// y = scale * (x + loc) for each channel, in the type of its input.
class ActNorm {
 public:
  ActNorm(const Scope& scope, int64_t channels);

  /// Sets the parameters that give `x` zero mean and unit deviation.
  void initialize(const at::Tensor& x) const;
  at::Tensor operator()(const at::Tensor& x) const;
  at::Tensor logdet(const at::Tensor& x) const;
  at::Tensor invert(const at::Tensor& y) const;

 private:
  at::Tensor loc_, scale_;
};

/// A transposed convolution (kernel 3x32, stride 1x16) and a leaky ReLU, over bands and time.
class Upsampler {
 public:
  explicit Upsampler(const Scope& scope) : conv_(scope, {1, 1, 3, 32}) {}
  at::Tensor operator()(const at::Tensor& mel) const;

 private:
  NormalizedConv conv_;
};

}  // namespace lockstep::reference_models::detail
