#include <lockstep/reference_models/flowavenet.h>

#include <array>
#include <cmath>
#include <numbers>
#include <optional>

#include "flow_steps.h"
#include "flowavenet_layers.h"
#include "whitening.h"

namespace lockstep::reference_models {
namespace {

constexpr int64_t kPriorLayers = 2;

// From audio towards noise, and back.
constexpr detail::CouplingForm kFlow{.inverse = true, .log_scale_first = true, .swaps = true};
constexpr detail::CouplingForm kFlowBack{
    .log_scale_first = true, .keeps_first = false, .swaps = true};
constexpr detail::CouplingForm kPrior{.inverse = true};

at::Tensor swap_halves(const at::Tensor& condition) {
  const auto halves = condition.chunk(2);
  return at::cat({halves[1], halves[0]});
}

/// Each flow swaps the condition's halves. Within a block they read them by turns instead, so only
/// a block with an odd number of flows moves any data, at its end.
int64_t first_condition(const at::Tensor& condition, size_t flow) {
  return flow % 2 == 0 ? 0 : condition.size(0) / 2;
}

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

  at::Tensor condition(const at::Tensor& mel, const detail::Precision& precision) const {
    const auto upsampled =
        upsamplers[1](upsamplers[0](mel.transpose(0, 1).to(precision.likelihood)));
    return upsampled.to(precision.compute);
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
    condition = detail::fold_time(condition, 2);
    const bool together = !initialize && detail::couples_together(x);
    std::vector<detail::Coupling> waiting;
    for (size_t f = 0; f < block.flows.size(); ++f) {
      const ActNormFlow& flow = block.flows[f];
      if (initialize) flow.actnorm.initialize(x);
      waiting.push_back(flow.actnorm.before(flow.coupling, first_condition(condition, f)));
      if (together && f + 1 < block.flows.size()) continue;
      const auto coupled = detail::couple_for_loss(recomputes, waiting, x, condition, kFlow);
      waiting.clear();
      x = coupled.signal;
      condition = coupled.condition;
      logdets.push_back(coupled.logdet);
    }
    if (block.flows.size() % 2 == 1) condition = swap_halves(condition);
    if (block.prior) {
      const auto standardized =
          detail::couple_for_loss(recomputes, {{&*block.prior}}, x, condition, kPrior);
      const auto halves = standardized.signal.chunk(2);
      x = halves[0];
      condition = standardized.condition;
      densities.push_back(standardized.logdet);
      score(halves[1]);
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

  // Walk forward to find each block's condition, and its prior's noise.
  auto x = noise.unsqueeze(0).to(precision.likelihood);
  const bool odd = config().flows % 2 == 1;
  std::vector<at::Tensor> conditions, prior_noise;
  for (const FlowBlock& block : layers_->blocks) {
    x = detail::fold_time(x, 2);
    condition = detail::fold_time(condition, 2);
    if (conditions.empty() ? exchange_condition : odd) condition = swap_halves(condition);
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
      x = detail::couple(*prior, at::cat({x, prior_noise.back()}),
                         odd ? swap_halves(condition) : condition, {})
              .signal;
      prior_noise.pop_back();
    }
    for (size_t f = block->flows.size(); f-- > 0;) {
      const ActNormFlow& flow = block->flows[f];
      x = flow.actnorm.invert(
          detail::couple(flow.coupling, x, condition, kFlowBack, first_condition(condition, f))
              .signal);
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
