#include <lockstep/reference_models/waveglow.h>

#include "convolution.h"
#include "layers.h"

namespace lockstep::reference_models {
namespace {

constexpr int64_t kUpsampleTaps = 4;

/// The network that gives a flow its shift and log scale.
class GlowCoupling {
 public:
  GlowCoupling(const detail::Scope& scope, int64_t in, const ModelConfig& config)
      : dilated_(make_dilated(scope / "in_layers", config)),
        residual_skip_(make_residual_skip(scope / "res_skip_layers", config)),
        start_(scope / "start", {config.width, in, 1}),
        end_(scope / "end", config.width, 2 * in),
        condition_(scope / "cond_layer",
                   {2 * config.width * config.layers, config.mels * config.group, 1}) {}

  /// The two halves of the output, in the type of `x`. The layers run in that of `condition`.
  std::vector<at::Tensor> operator()(const at::Tensor& x, const at::Tensor& condition) const {
    const auto dtype = condition.scalar_type();
    const auto layers = static_cast<int64_t>(dilated_.size());
    const auto condition_weights = condition_.weight(dtype).chunk(layers);
    const auto condition_biases = condition_.bias(dtype).chunk(layers);

    auto hidden = start_(x.to(dtype));
    at::Tensor sum;
    for (int64_t n = 0; n < layers; ++n) {
      const detail::GateWeights weights{.hidden = dilated_[n].weight(dtype),
                                        .condition = condition_weights[n],
                                        .bias = dilated_[n].bias(dtype) + condition_biases[n]};
      auto skip =
          residual_skip_[n](detail::gated_convolve(hidden, condition, weights, int64_t{1} << n));
      if (n + 1 < layers) {
        const auto halves = skip.chunk(2);
        hidden = hidden + halves[0];
        skip = halves[1];
      }
      sum = n == 0 ? skip : sum + skip;
    }
    return end_(sum).to(x.scalar_type()).chunk(2);
  }

  const at::Tensor& any_weight() const { return dilated_.front().direction(); }

 private:
  using Convs = std::vector<detail::NormalizedConv>;

  static Convs make_dilated(const detail::Scope& scope, const ModelConfig& config) {
    Convs convs;
    for (int64_t n = 0; n < config.layers; ++n) {
      convs.push_back({scope / n, {2 * config.width, config.width, config.kernel}});
    }
    return convs;
  }

  static Convs make_residual_skip(const detail::Scope& scope, const ModelConfig& config) {
    Convs convs;
    for (int64_t n = 0; n < config.layers; ++n) {
      const int64_t out = n + 1 < config.layers ? 2 * config.width : config.width;
      convs.push_back({scope / n, {out, config.width, 1}});
    }
    return convs;
  }

  Convs dilated_, residual_skip_;
  detail::NormalizedConv start_;
  detail::ZeroConv end_;
  detail::NormalizedConv condition_;
};

struct GlowFlow {
  /// How many channels leave for z before this flow.
  int64_t early;
  GlowCoupling coupling;
  at::Tensor mixing;
};

at::Tensor random_rotation(int64_t size) {
  auto matrix = std::get<0>(at::linalg_qr(at::randn({size, size})));
  if (at::linalg_det(matrix).item<float>() < 0) matrix.select(1, 0).neg_();
  return matrix.contiguous().view({size, size, 1});
}

at::Tensor mix_channels(const at::Tensor& matrix, const at::Tensor& x) {
  return at::mm(matrix, x.flatten(1)).view(x.sizes());
}

}  // namespace

struct WaveGlow::Layers {
  at::Tensor upsample_weight, upsample_bias;
  std::vector<GlowFlow> flows;

  /// The transposed convolution as one matrix product: a frame's samples come from the last four
  /// frames.
  at::Tensor condition(const at::Tensor& mel, int64_t group, at::ScalarType dtype) const {
    const int64_t batch = mel.size(0);
    const int64_t mels = mel.size(1);
    const int64_t frames = mel.size(2);
    const auto recent = at::constant_pad_nd(mel.to(dtype), {kUpsampleTaps - 1, 0})
                            .unfold(2, kUpsampleTaps, 1)
                            .flip(3)
                            .transpose(1, 2)
                            .reshape({batch * frames, mels * kUpsampleTaps});
    const auto weight = upsample_weight.to(dtype)
                            .view({mels, mels, kUpsampleTaps, kHop})
                            .transpose(1, 2)
                            .reshape({mels * kUpsampleTaps, mels * kHop});
    const auto upsampled =
        at::mm(recent, weight).view({batch, frames, mels, kHop}).permute({2, 0, 1, 3}) +
        upsample_bias.to(dtype).view({mels, 1, 1, 1});
    return detail::fold_time(upsampled.reshape({mels, batch, frames * kHop}), group);
  }
};

WaveGlow::WaveGlow(const ModelConfig& config)
    : Vocoder(config), layers_(std::make_unique<Layers>()) {
  const detail::Scope root(*this);
  const int64_t kernel = kUpsampleTaps * kHop;
  const int64_t fan_in = config.mels * kernel;
  const auto upsample = root / "upsample";
  layers_->upsample_weight = upsample.parameter(
      "weight", detail::default_init({config.mels, config.mels, kernel}, fan_in));
  layers_->upsample_bias = upsample.parameter("bias", detail::default_init({config.mels}, fan_in));

  int64_t channels = config.group;
  for (int64_t k = 0; k < config.flows; ++k) {
    const int64_t early = k > 0 && k % config.early_every == 0 ? config.early_size : 0;
    channels -= early;
    layers_->flows.push_back(
        {.early = early,
         .coupling{root / "WN" / k, channels / 2, config},
         .mixing = (root / "convinv" / k / "conv").parameter("weight", random_rotation(channels))});
  }
}

WaveGlow::~WaveGlow() = default;

WaveGlow::Encoding WaveGlow::encode(const at::Tensor& audio, const at::Tensor& mel) {
  check_input(audio, mel);
  const detail::Precision precision(layers_->flows[0].coupling.any_weight());
  const auto condition = layers_->condition(mel, config().group, precision.compute);

  auto x = detail::fold_time(audio.unsqueeze(0).to(precision.likelihood), config().group);
  const int64_t positions = x.size(1) * x.size(2);
  auto logdet = at::zeros({}, x.options());
  std::vector<at::Tensor> outputs;
  for (const GlowFlow& flow : layers_->flows) {
    if (flow.early > 0) {
      const auto parts = x.split_with_sizes({flow.early, x.size(0) - flow.early});
      outputs.push_back(parts[0]);
      x = parts[1];
    }
    const auto mixing = flow.mixing.squeeze(2).to(precision.likelihood);
    const auto halves = mix_channels(mixing, x).chunk(2);
    const auto affine = flow.coupling(halves[0], condition);
    x = at::cat({halves[0], halves[1] * affine[1].exp() + affine[0]});
    // log|det|, since training may carry the determinant through zero.
    logdet = logdet + (std::get<1>(at::linalg_slogdet(mixing)) * positions + affine[1].sum());
  }
  outputs.push_back(x);
  const auto z = at::cat(outputs);
  return {.z = z.transpose(0, 1), .loss = (z.square().sum() * 0.5 - logdet) / z.numel()};
}

at::Tensor WaveGlow::loss(const at::Tensor& audio, const at::Tensor& mel) {
  return encode(audio, mel).loss;
}

at::Tensor WaveGlow::synthesize(const at::Tensor& mel, const at::Tensor& noise) {
  check_input(noise, mel);
  const detail::Precision precision(layers_->flows[0].coupling.any_weight());
  const auto condition = layers_->condition(mel, config().group, precision.compute);

  const auto z = detail::fold_time(noise.unsqueeze(0).to(precision.likelihood), config().group);
  int64_t unused = config().group - layers_->flows.back().mixing.size(0);
  auto x = z.slice(0, unused);
  for (auto flow = layers_->flows.rbegin(); flow != layers_->flows.rend(); ++flow) {
    const auto halves = x.chunk(2);
    const auto affine = flow->coupling(halves[0], condition);
    x = mix_channels(at::linalg_inv(flow->mixing.squeeze(2).to(precision.likelihood)),
                     at::cat({halves[0], (halves[1] - affine[0]) * affine[1].neg().exp()}));
    if (flow->early > 0) {
      unused -= flow->early;
      x = at::cat({z.narrow(0, unused, flow->early), x});
    }
  }
  return detail::unfold_time(x, config().group).squeeze(0);
}

int64_t WaveGlow::context_frames() const {
  const int64_t steps = (config().kernel / 2) * ((int64_t{1} << config().layers) - 1);
  return (steps * config().flows * config().group + kHop - 1) / kHop + kUpsampleTaps - 1;
}

std::vector<std::string> WaveGlow::fp32_parameters() const {
  return {"convinv.*"};
}

}  // namespace lockstep::reference_models
