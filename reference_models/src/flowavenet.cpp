#include <lockstep/reference_models/flowavenet.h>

#include <array>
#include <cmath>
#include <numbers>
#include <optional>

#include "flowavenet_layers.h"
#include "whitening.h"

namespace lockstep::reference_models {
namespace {

constexpr int64_t kPriorLayers = 2;

// From audio towards noise. A flow also swaps the halves.
constexpr detail::CouplingForm kFlow{.inverse = true, .log_scale_first = true, .kept_first = false};
constexpr detail::CouplingForm kPrior{.inverse = true};

/// The condition, kept as its two channel halves. Squeezing does not mix them, so the swap that
/// follows each flow moves no data.
struct SplitCondition {
  at::Tensor first, second;

  void swap() { std::swap(first, second); }
  void squeeze() {
    first = detail::fold_time(first, 2);
    second = detail::fold_time(second, 2);
  }
  at::Tensor whole() const { return at::cat({first, second}); }
};

struct ActNormFlow {
  detail::ActNorm actnorm;
  detail::GatedNetwork coupling;
};

struct FlowBlock {
  std::vector<ActNormFlow> flows;
  std::optional<detail::GatedNetwork> prior{};
};

/// The smaller of the two closest even factors of a multiple of 4.
int64_t first_stride(int64_t hop) {
  int64_t stride = 2;
  for (int64_t s = 4; s * s <= hop; s += 2) {
    if (hop % (2 * s) == 0) stride = s;
  }
  return stride;
}

}  // namespace

struct FloWaveNet::Layers {
  std::vector<FlowBlock> blocks;
  std::array<detail::Upsampler, 2> upsamplers;
  detail::Whitening whitening;

  const at::Tensor& any_weight() const { return blocks[0].flows[0].coupling.any_weight(); }

  /// The condition as the first block sees it.
  SplitCondition condition(const at::Tensor& mel, const detail::Precision& precision) const {
    const auto upsampled =
        upsamplers[1](upsamplers[0](mel.transpose(0, 1).to(precision.likelihood)));
    const auto halves = detail::fold_time(upsampled.to(precision.compute), 2).chunk(2);
    return {halves[0], halves[1]};
  }
};

FloWaveNet::FloWaveNet(const ModelConfig& config) : Vocoder(config) {
  const detail::Scope root(*this);
  std::vector<FlowBlock> blocks(config.blocks);
  int64_t channels = 1;
  int64_t condition = config.mels;
  for (int64_t b = 0; b < config.blocks; ++b) {
    const auto block = root / "blocks" / b;
    channels *= 2;
    condition *= 2;
    for (int64_t f = 0; f < config.flows; ++f) {
      const auto flow = block / "flows" / f;
      blocks[b].flows.push_back(
          {.actnorm{flow / "actnorm", channels},
           .coupling = detail::make_wavenet(flow / "coupling.net", channels / 2, condition / 2,
                                            config.width, config.layers)});
    }
    if ((b + 1) % config.split_every == 0 && b + 1 < config.blocks) {
      channels /= 2;
      blocks[b].prior.emplace(
          detail::make_wavenet(block / "prior", channels, condition, config.width, kPriorLayers));
    }
  }
  const int64_t stride = first_stride(config.audio.hop);
  const bool repeat = config.upsampling == Upsampling::repeat;
  layers_ = std::make_unique<Layers>(
      Layers{std::move(blocks),
             {detail::Upsampler(root / "upsample_conv.0", stride, repeat),
              detail::Upsampler(root / "upsample_conv.2", config.audio.hop / stride, repeat)},
             detail::Whitening(config)});
  initialized_ = register_buffer("actnorm_initialized", at::zeros({1}, at::kLong));
}

FloWaveNet::~FloWaveNet() = default;

FloWaveNet::Likelihood FloWaveNet::likelihood(const at::Tensor& audio, const at::Tensor& mel) {
  check_input(audio, mel);
  const detail::Precision precision(layers_->any_weight());
  const bool initialize = !is_initialized();

  auto condition = layers_->condition(mel, precision);
  auto x = audio.unsqueeze(0).to(precision.likelihood);
  // Terms of the log-determinant, and of the log density without its constant.
  std::vector<at::Tensor> logdets, densities;
  if (layers_->whitening.active()) {
    const auto white = layers_->whitening(x[0], mel);
    x = white.signal.unsqueeze(0);
    logdets.push_back(white.logdet);
  }
  const auto score = [&](const at::Tensor& noise) {
    densities.push_back(noise.square().sum().view(1) * -0.5);
  };
  for (const FlowBlock& block : layers_->blocks) {
    x = detail::fold_time(x, 2);
    if (&block != &layers_->blocks.front()) condition.squeeze();
    for (const ActNormFlow& flow : block.flows) {
      if (initialize) flow.actnorm.initialize(x);
      const auto normalized = flow.actnorm(x);
      const auto halves = normalized.signal.chunk(2);
      const auto coupled =
          detail::couple(halves[0], halves[1], flow.coupling(halves[0], condition.first), kFlow);
      logdets.insert(logdets.end(), {normalized.logdet, coupled.logdet});
      x = coupled.signal;
      condition.swap();
    }
    if (block.prior) {
      const auto halves = x.chunk(2);
      const auto standardized = detail::couple(
          halves[0], halves[1], (*block.prior)(halves[0], condition.whole()), kPrior);
      densities.push_back(standardized.logdet);
      score(standardized.signal.chunk(2)[1]);
      x = halves[0];
    }
  }
  if (initialize) mark_initialized();
  score(x);
  const auto samples = static_cast<double>(audio.numel());
  // Dividing first gives the terms contiguous gradients, which saves a copy for each.
  return {.log_p = (at::cat(densities) / samples).sum() - 0.5 * std::log(2 * std::numbers::pi),
          .logdet = (at::cat(logdets) / samples).sum()};
}

at::Tensor FloWaveNet::loss(const at::Tensor& audio, const at::Tensor& mel) {
  const auto terms = likelihood(audio, mel);
  return -(terms.log_p + terms.logdet);
}

at::Tensor FloWaveNet::synthesize(const at::Tensor& mel, const at::Tensor& noise) {
  return invert(mel, noise, /*exchange_condition=*/false);
}

at::Tensor FloWaveNet::synthesize_as_published(const at::Tensor& mel, const at::Tensor& noise) {
  return invert(mel, noise, config().blocks * config().flows % 2 == 1);
}

at::Tensor FloWaveNet::invert(const at::Tensor& mel, const at::Tensor& noise,
                              bool exchange_condition) {
  check_input(noise, mel);
  const detail::Precision precision(layers_->any_weight());
  auto condition = layers_->condition(mel, precision);
  if (exchange_condition) condition.swap();

  // Walk forward to find what each block ends with: its condition, and its prior's noise.
  auto x = noise.unsqueeze(0).to(precision.likelihood);
  std::vector<SplitCondition> conditions;
  std::vector<at::Tensor> prior_noise;
  for (const FlowBlock& block : layers_->blocks) {
    x = detail::fold_time(x, 2);
    if (!conditions.empty()) condition.squeeze();
    if (block.flows.size() % 2 == 1) condition.swap();
    conditions.push_back(condition);
    if (block.prior) {
      const auto halves = x.chunk(2);
      x = halves[0];
      prior_noise.push_back(halves[1]);
    }
  }

  for (auto block = layers_->blocks.rbegin(); block != layers_->blocks.rend(); ++block) {
    condition = conditions.back();
    conditions.pop_back();
    if (const auto& prior = block->prior) {
      x = detail::couple(x, prior_noise.back(), (*prior)(x, condition.whole()), {}).signal;
      prior_noise.pop_back();
    }
    for (auto flow = block->flows.rbegin(); flow != block->flows.rend(); ++flow) {
      condition.swap();
      const auto halves = x.chunk(2);
      const auto affine = flow->coupling(halves[1], condition.first);
      x = flow->actnorm.invert(
          detail::couple(halves[1], halves[0], affine, {.log_scale_first = true}).signal);
    }
    x = detail::unfold_time(x, 2);
  }
  return layers_->whitening.active() ? layers_->whitening.invert(x[0], mel) : x.squeeze(0);
}

int64_t FloWaveNet::context_frames() const {
  // A WaveNet of L layers reaches 2^L steps, and a step of block b is 2^(b + 1) samples.
  int64_t samples = 0;
  int64_t step = 1;
  for (const FlowBlock& block : layers_->blocks) {
    step *= 2;
    samples += step * (config().flows << config().layers);
    if (block.prior) samples += step << kPriorLayers;
  }
  const int64_t hop = config().audio.hop;
  // Upsampling reaches less than one frame.
  return (samples + hop - 1) / hop + 1 + layers_->whitening.context_frames();
}

std::vector<std::string> FloWaveNet::fp32_parameters() const {
  return {"*.actnorm.*", "*.final_conv.3.*", "upsample_conv.*"};
}

void FloWaveNet::mark_initialized() {
  initialized_.fill_(1);
  known_initialized_ = true;
}

bool FloWaveNet::is_initialized() {
  if (!known_initialized_) known_initialized_ = initialized_.item<bool>();
  return known_initialized_;
}

}  // namespace lockstep::reference_models
