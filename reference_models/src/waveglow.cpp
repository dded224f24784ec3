#include <lockstep/reference_models/waveglow.h>

#include "coupling.h"
#include "flow_steps.h"
#include "mel_scale.h"
#include "whitening.h"

namespace lockstep::reference_models {
namespace {

constexpr int64_t kUpsampleTaps = 4;

/// The network that gives a flow its shift and log scale.
detail::GatedNetwork make_coupling(const detail::Scope& scope, int64_t in,
                                   const ModelConfig& config) {
  const int64_t width = config.width;
  std::vector<detail::Conv> dilated;
  for (int64_t n = 0; n < config.layers; ++n) {
    dilated.push_back(normalized_conv(scope / "in_layers" / n, {2 * width, width, config.kernel}));
  }
  detail::GatedNetwork::Parts parts;
  for (int64_t n = 0; n < config.layers; ++n) {
    const int64_t residuals = n + 1 < config.layers ? width : 0;
    const auto both = normalized_conv(scope / "res_skip_layers" / n, {residuals + width, width, 1});
    parts.layers.push_back({{dilated[n]}, {both, residuals, width}, std::nullopt});
    if (residuals > 0) parts.layers.back().residual.emplace(both, 0, residuals);
  }
  parts.front = normalized_conv(scope / "start", {width, in, 1});
  parts.output = zero_conv(scope / "end", width, 2 * in);
  const int64_t condition =
      config.mels * (config.upsampling == Upsampling::fixed ? 1 : config.group);
  parts.condition = {
      normalized_conv(scope / "cond_layer", {2 * width * config.layers, condition, 1})};
  return detail::GatedNetwork(parts);
}

struct GlowFlow {
  /// How many channels leave for z before this flow.
  int64_t early;
  detail::GatedNetwork coupling;
  at::Tensor mixing;
  bool keeps_first;

  detail::CouplingForm form(bool inverse) const {
    return {.inverse = inverse, .keeps_first = keeps_first};
  }
};

at::Tensor random_rotation(int64_t size) {
  auto matrix = std::get<0>(at::linalg_qr(at::randn({size, size})));
  if (at::linalg_det(matrix).item<float>() < 0) matrix.select(1, 0).neg_();
  return matrix.contiguous().view({size, size, 1});
}

at::Tensor mix_channels(const at::Tensor& matrix, const at::Tensor& x) {
  // In fp32 a GPU may round the audio to TF32, which the log-determinant would not account for.
  return at::mm(matrix.to(at::kDouble), x.flatten(1).to(at::kDouble))
      .to(x.scalar_type())
      .view(x.sizes());
}

}  // namespace

struct WaveGlow::Layers {
  detail::Whitening whitening;
  at::Tensor upsample_weight{}, upsample_bias{};
  std::vector<GlowFlow> flows{};

  void add_upsampler(const detail::Scope& scope, const ModelConfig& config) {
    const int64_t kernel = kUpsampleTaps * config.audio.hop;
    auto weight = detail::default_init({config.mels, config.mels, kernel}, config.mels * kernel);
    auto bias = detail::default_init({config.mels}, config.mels * kernel);
    if (config.upsampling == Upsampling::repeat) {
      weight.zero_().diagonal().slice(0, 0, config.audio.hop).fill_(1 / detail::kLogMelDeviation);
      bias.fill_(-detail::kLogMelMean / detail::kLogMelDeviation);
    }
    upsample_weight = scope.parameter("weight", weight);
    upsample_bias = scope.parameter("bias", bias);
  }

  at::Tensor condition(const at::Tensor& mel, const ModelConfig& config,
                       at::ScalarType dtype) const {
    if (config.upsampling == Upsampling::fixed) {
      const auto centred = (mel.transpose(0, 1) - detail::kLogMelMean) / detail::kLogMelDeviation;
      return detail::interpolate_frames(config, centred, config.group).to(dtype).contiguous();
    }
    // The transposed convolution as one matrix product: a frame's samples come from the last four
    // frames.
    const int64_t hop = config.audio.hop;
    const int64_t batch = mel.size(0);
    const int64_t mels = mel.size(1);
    const int64_t frames = mel.size(2);
    const auto recent = at::constant_pad_nd(mel.to(dtype), {kUpsampleTaps - 1, 0})
                            .unfold(2, kUpsampleTaps, 1)
                            .flip(3)
                            .transpose(1, 2)
                            .reshape({batch * frames, mels * kUpsampleTaps});
    const auto weight = upsample_weight.to(dtype)
                            .view({mels, mels, kUpsampleTaps, hop})
                            .transpose(1, 2)
                            .reshape({mels * kUpsampleTaps, mels * hop});
    const auto upsampled =
        at::mm(recent, weight).view({batch, frames, mels, hop}).permute({2, 0, 1, 3}) +
        upsample_bias.to(dtype).view({mels, 1, 1, 1});
    return detail::fold_time(upsampled.reshape({mels, batch, frames * hop}), config.group);
  }
};

WaveGlow::WaveGlow(const ModelConfig& config)
    : Vocoder(config), layers_(std::make_unique<Layers>(Layers{detail::Whitening(config)})) {
  const detail::Scope root(*this);
  if (config.upsampling != Upsampling::fixed) layers_->add_upsampler(root / "upsample", config);

  int64_t channels = config.group;
  for (int64_t k = 0; k < config.flows; ++k) {
    const int64_t early = k > 0 && k % config.early_every == 0 ? config.early_size : 0;
    channels -= early;
    layers_->flows.push_back(
        {.early = early,
         .coupling = make_coupling(root / "WN" / k, channels / 2, config),
         .mixing = (root / "convinv" / k / "conv").parameter("weight", random_rotation(channels)),
         .keeps_first = !config.alternate_halves || k % 2 == 0});
  }
}

WaveGlow::~WaveGlow() = default;

WaveGlow::Encoding WaveGlow::encode(const at::Tensor& audio, const at::Tensor& mel) {
  check_input(audio, mel);
  const detail::Precision precision(layers_->flows[0].coupling.any_weight());
  auto condition = layers_->condition(mel, config(), precision.compute);

  std::vector<at::Tensor> outputs, mixing_logdets, coupling_logdets;
  auto x = audio.to(precision.likelihood);
  if (layers_->whitening.active()) {
    const auto white = layers_->whitening(x, mel);
    x = white.signal;
    coupling_logdets.push_back(white.logdet);
  }
  x = detail::fold_time(x.unsqueeze(0), config().group);
  const int64_t positions = x.size(1) * x.size(2);
  for (const GlowFlow& flow : layers_->flows) {
    if (flow.early > 0) {
      const auto parts = x.split_with_sizes({flow.early, x.size(0) - flow.early});
      outputs.push_back(parts[0]);
      x = parts[1];
    }
    const auto mixing = flow.mixing.squeeze(2).to(precision.likelihood);
    const auto coupled = detail::couple_for_loss(
        recomputes, {{&flow.coupling}}, mix_channels(mixing, x), condition, flow.form(false));
    x = coupled.signal;
    condition = coupled.condition;
    coupling_logdets.push_back(coupled.logdet);
    // log|det|, since training may carry the determinant through zero.
    mixing_logdets.push_back(detail::log_determinant(mixing));
  }
  outputs.push_back(x);
  const auto z = at::cat(outputs);
  coupling_logdets.push_back(at::cat(mixing_logdets) * positions);
  // Dividing first gives the terms contiguous gradients, which saves a copy for each.
  return {.z = z.transpose(0, 1),
          .loss = z.square().mean() * 0.5 - (at::cat(coupling_logdets) / z.numel()).sum()};
}

at::Tensor WaveGlow::loss(const at::Tensor& audio, const at::Tensor& mel) {
  return encode(audio, mel).loss;
}

at::Tensor WaveGlow::synthesize(const at::Tensor& mel, const at::Tensor& noise) {
  check_input(noise, mel);
  const detail::Precision precision(layers_->flows[0].coupling.any_weight());
  const auto condition = layers_->condition(mel, config(), precision.compute);

  const auto z = detail::fold_time(noise.unsqueeze(0).to(precision.likelihood), config().group);
  int64_t unused = config().group - layers_->flows.back().mixing.size(0);
  auto x = z.slice(0, unused);
  for (auto flow = layers_->flows.rbegin(); flow != layers_->flows.rend(); ++flow) {
    x = mix_channels(at::linalg_inv(flow->mixing.squeeze(2).to(precision.likelihood)),
                     detail::couple(flow->coupling, x, condition, flow->form(true)).signal);
    if (flow->early > 0) {
      unused -= flow->early;
      x = at::cat({z.narrow(0, unused, flow->early), x});
    }
  }
  x = detail::unfold_time(x, config().group).squeeze(0);
  return layers_->whitening.active() ? layers_->whitening.invert(x, mel) : x;
}

int64_t WaveGlow::context_frames() const {
  const int64_t steps = (config().kernel / 2) * ((int64_t{1} << config().layers) - 1);
  const int64_t hop = config().audio.hop;
  return (steps * config().flows * config().group + hop - 1) / hop + kUpsampleTaps - 1 +
         layers_->whitening.context_frames();
}

std::vector<std::string> WaveGlow::fp32_parameters() const {
  return {"convinv.*"};
}

}  // namespace lockstep::reference_models
