#include "flowavenet_layers.h"

#include <cmath>

#include "convolution.h"

namespace lockstep::reference_models::detail {
namespace {

/// A [1, channels, 1] parameter, shaped and typed to broadcast over the signal `x`.
at::Tensor per_channel(const at::Tensor& parameter, const at::Tensor& x) {
  return parameter.view({-1, 1, 1}).to(x.scalar_type());
}

}  // namespace

WaveNet::WaveNet(const Scope& scope, int64_t in, int64_t condition, int64_t width, int64_t layers)
    : front_(scope / "front_conv.0.conv", {width, in, 3}),
      layers_(make_layers(scope / "res_blocks", condition, width, layers)),
      final_(scope / "final_conv.1.conv", {width, width, 1}),
      scale_((scope / "final_conv.3").parameter("scale", at::zeros({1, 2 * in, 1}))),
      output_(scope / "final_conv.3.conv", width, 2 * in) {}

std::vector<WaveNet::Layer> WaveNet::make_layers(const Scope& scope, int64_t condition,
                                                 int64_t width, int64_t count) {
  std::vector<Layer> layers;
  for (int64_t n = 0; n < count; ++n) {
    const Scope layer = scope / n;
    layers.push_back({.filter{layer / "filter_conv.conv", {width, width, 3}},
                      .gate{layer / "gate_conv.conv", {width, width, 3}},
                      .residual{layer / "res_conv", {width, width, 1}},
                      .skip{layer / "skip_conv", {width, width, 1}},
                      .filter_condition{layer / "filter_conv_c", {width, condition, 1}},
                      .gate_condition{layer / "gate_conv_c", {width, condition, 1}}});
  }
  return layers;
}

std::vector<at::Tensor> WaveNet::operator()(const at::Tensor& x,
                                            const at::Tensor& condition) const {
  const auto dtype = condition.scalar_type();
  auto hidden = front_(x.to(dtype)).relu_();

  // The first skip product adds all the layers' biases, and the others accumulate onto it.
  auto skip_bias = layers_.front().skip.bias(dtype);
  for (size_t n = 1; n < layers_.size(); ++n) skip_bias = skip_bias + layers_[n].skip.bias(dtype);

  at::Tensor sum;
  for (size_t n = 0; n < layers_.size(); ++n) {
    const Layer& layer = layers_[n];
    const GateWeights weights{
        .hidden = at::cat({layer.filter.weight(dtype), layer.gate.weight(dtype)}),
        .condition =
            at::cat({layer.filter_condition.weight(dtype), layer.gate_condition.weight(dtype)}),
        .bias = at::cat({layer.filter.bias(dtype) + layer.filter_condition.bias(dtype),
                         layer.gate.bias(dtype) + layer.gate_condition.bias(dtype)})};
    const auto gated = gated_convolve(hidden, condition, weights, int64_t{1} << n);
    const auto skip = layer.skip.weight(dtype);
    sum = n == 0 ? convolve(gated, skip, skip_bias) : add_convolved(sum, gated, skip);
    // Nothing reads the last layer's residual, so its parameters never get a gradient.
    if (n + 1 < layers_.size()) hidden = layer.residual(gated).add_(hidden).mul_(std::sqrt(0.5));
  }
  // The log-scales add straight into the loss, so their small convolution is not rounded to half.
  const auto output = output_(final_(sum.relu_()).relu_().to(x.scalar_type()));
  return (output * (per_channel(scale_, x) * 3).exp()).chunk(2);
}

ActNorm::ActNorm(const Scope& scope, int64_t channels)
    : loc_(scope.parameter("loc", at::zeros({1, channels, 1}))),
      scale_(scope.parameter("scale", at::ones({1, channels, 1}))) {}

void ActNorm::initialize(const at::Tensor& x) const {
  const at::NoGradGuard no_grad;
  const auto [deviation, mean] = at::std_mean(x.flatten(1), 1, /*unbiased=*/true);
  loc_.copy_(mean.neg().view_as(loc_));
  scale_.copy_((deviation + 1e-6).reciprocal().view_as(scale_));
}

at::Tensor ActNorm::operator()(const at::Tensor& x) const {
  return per_channel(scale_, x) * (x + per_channel(loc_, x));
}

at::Tensor ActNorm::logdet(const at::Tensor& x) const {
  return scale_.to(x.scalar_type()).abs().log().sum() * (x.size(1) * x.size(2));
}

at::Tensor ActNorm::invert(const at::Tensor& y) const {
  return y / per_channel(scale_, y) - per_channel(loc_, y);
}

at::Tensor Upsampler::operator()(const at::Tensor& mel) const {
  // Each frame's 16 outputs depend on the 3x3 patch around it. With the kernel padded to three
  // strides, that is one matrix product; LibTorch's one-channel transposed convolution is far
  // slower. A transposed convolution meets its input back to front, hence the flip.
  const auto dtype = mel.scalar_type();
  const auto kernel = at::constant_pad_nd(conv_.weight(dtype).view({3, 32}), {8, 8})
                          .view({3, 3, 16})
                          .flip({0, 1})
                          .reshape({9, 16});
  const auto padded = at::constant_pad_nd(mel, {1, 1, 0, 0, 1, 1});
  std::vector<at::Tensor> patches;
  for (int64_t band = 0; band < 3; ++band) {
    for (int64_t frame = 0; frame < 3; ++frame) {
      patches.push_back(padded.narrow(0, band, mel.size(0)).narrow(2, frame, mel.size(2)));
    }
  }
  auto output = at::addmm(conv_.bias(dtype), at::stack(patches).view({9, -1}).t(), kernel);
  return at::leaky_relu_(output, 0.4).view({mel.size(0), mel.size(1), -1});
}

}  // namespace lockstep::reference_models::detail
