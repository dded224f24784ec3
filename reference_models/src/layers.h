#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/nn/module.h>

#include <string>

#include "fused/weight_bodies.h"

// Note [Channel-major signals]
// Inside the models a signal is [channels, batch, time]. Every convolution is then one matrix
// product over the whole batch, which on a CPU is much faster than Conv1d at these sizes, and a
// range of channels is a contiguous view.

namespace lockstep::reference_models::detail {

/// A place in a module tree, under which parameters are registered by dotted name. This gives
/// parameters the authors' names without a class for each of their wrapper modules.
class Scope {
 public:
  explicit Scope(torch::nn::Module& module) : module_(&module) {}

  /// The descendant at a path such as "front_conv.0.conv", created if need be.
  Scope operator/(const std::string& path) const;
  Scope operator/(int64_t index) const { return *this / std::to_string(index); }

  at::Tensor parameter(const std::string& name, const at::Tensor& value) const {
    return module_->register_parameter(name, value);
  }

 private:
  torch::nn::Module* module_;
};

/// Picks the types of one pass, and turns autocast off for its lifetime: the models cast
/// explicitly, which keeps the likelihood in fp32 on every device and at every opt level.
struct Precision {
  /// `weight` is any weight of a gated layer.
  explicit Precision(const at::Tensor& weight);

  at::ScalarType compute;
  at::ScalarType likelihood;

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_;
};

/// A convolution's parameters. The weight's shape starts with the number of output channels.
struct Conv {
  at::Tensor weight, bias, gain{};
  fused::Scaling scaling = fused::Scaling::none;
};

/// One whose weight is g * v / |v|.
Conv normalized_conv(const Scope& scope, at::IntArrayRef shape);

/// A 1x1 convolution that starts at zero, so that a new flow is the identity.
Conv zero_conv(const Scope& scope, int64_t in, int64_t out);

/// Draws as LibTorch's convolutions do, uniformly within 1 / sqrt(fan_in).
at::Tensor default_init(at::IntArrayRef shape, int64_t fan_in);

}  // namespace lockstep::reference_models::detail
