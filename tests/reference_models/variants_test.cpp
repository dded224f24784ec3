// Models with other audio, upsamplers and priors than their authors'.

#include <lockstep/plugin/safetensors.h>
#include <lockstep/reference_models/features.h>

#include "checks.h"
#include "fixtures.h"
#include "flowavenet_layers.h"
#include "mel_scale.h"
#include "whitening.h"

namespace lockstep::vocoder {
namespace {

using reference_models::MelFeatures;
using reference_models::Prior;
using reference_models::detail::Whitening;

TEST(Features, MatchLibrosaAtCommonRates) {
  auto expected = read_safetensors(VOCODER_TEST_DIR "/librosa_mels.safetensors").tensors;
  const auto sound = expected.extract("sound").mapped();
  ASSERT_EQ(expected.size(), 8);
  for (const auto& [name, mel] : expected) {
    ModelConfig config;
    auto& [rate, fft_size, window, hop, fmin, fmax] = config.audio;
    std::string model;
    std::istringstream(name) >> model >> rate >> fft_size >> window >> hop >> fmin >> fmax;
    if (model == "waveglow") config.architecture = Architecture::WaveGlow;
    const auto example = MelFeatures(config)(sound);
    ASSERT_EQ(example.mel.sizes(), mel.sizes()) << name;
    EXPECT_LT(relative_error(example.mel, mel), 1e-5) << name;
    EXPECT_EQ(example.audio.numel(), mel.size(1) * hop) << name;
  }
  EXPECT_THAT(usage_error([] { MelFeatures({.audio = {.hop = 0}}); }), HasSubstr("hop is 0"));
}

TEST(Upsamplers, FloWaveNetsIsATransposedConvolutionAtAnyStride) {
  const auto mel = at::rand({5, 2, 3});
  for (const int64_t stride : {2, 10, 30}) {
    torch::nn::Module owner;
    const reference_models::detail::Scope root(owner);
    const reference_models::detail::Upsampler random(root / "a", stride, false);
    const auto weights = owner.named_parameters();
    const auto expected =
        at::conv_transpose2d(mel.transpose(0, 1).unsqueeze(1),
                             at::_weight_norm(weights["a.weight_v"], weights["a.weight_g"]),
                             weights["a.bias"], {1, stride}, {1, stride / 2});
    EXPECT_LT(relative_error(random(mel), at::leaky_relu(expected, 0.4).squeeze(1).transpose(0, 1)),
              1e-5);
    const reference_models::detail::Upsampler repeating(root / "b", stride, true);
    EXPECT_LT(relative_error(repeating(mel), mel.repeat_interleave(stride, 2)), 1e-6);
  }
}

TEST(Upsamplers, WaveGlowsMayStartByRepeatingOrInterpolate) {
  const auto weights = reference_models::make_vocoder(variant_models()[2])->named_parameters();
  const auto mel = at::randn({1, 8, 3});
  const auto repeated =
      at::conv_transpose1d(mel, weights["upsample.weight"], weights["upsample.bias"], 275);
  EXPECT_LT(relative_error(repeated.slice(2, 0, 825), (mel.repeat_interleave(275, 2) + 5) / 2.5),
            1e-6);

  // Frame n is centred on sample 256 n.
  const auto steps =
      reference_models::detail::interpolate_frames(variant_models()[4], at::tensor({0.F, 8.F}), 64);
  EXPECT_TRUE(steps.equal(at::tensor({1.F, 3.F, 5.F, 7.F, 8.F, 8.F, 8.F, 8.F})));
}

TEST(Priors, TheLossIsTheAudiosDensityAndSynthesisInvertsIt) {
  for (ModelConfig config : variant_models()) {
    config.audio.hop = 20;
    config.split_every = config.blocks;
    const auto model = lively_model(config);
    model->to(at::kDouble);
    model->mark_initialized();
    const auto mel = at::rand({1, 8, 2}, at::kDouble);
    const auto noise = at::randn({1, 40}, at::kDouble) * 0.5;
    const at::NoGradGuard no_grad;
    const auto nudges = at::eye(40, at::kDouble) * 1e-6;
    const auto sounds = [&](const at::Tensor& z) {
      return model->synthesize(mel.expand({40, -1, -1}), z);
    };
    const auto jacobian = (sounds(noise + nudges) - sounds(noise - nudges)) / 2e-6;
    // WaveGlow's loss leaves out the Gaussian's constant.
    const double constant =
        config.architecture == Architecture::FloWaveNet ? std::log(2 * M_PI) / 2 : 0;
    const auto expected =
        noise.square().mean() / 2 + constant + std::get<1>(jacobian.slogdet()) / 40;
    EXPECT_NEAR(model->loss(model->synthesize(mel, noise), mel).item<double>(),
                expected.item<double>(), 1e-6)
        << config.audio.sample_rate;
  }
}

TEST(Priors, PreEmphasisAloneIsThatFilter) {
  const auto x = at::randn({2, 512});
  const auto white = Whitening({.pre_emphasis = 0.8})(x, at::rand({2, 80, 2})).signal;
  EXPECT_LT(relative_error(white.slice(1, 1), x.slice(1, 1) - x.slice(1, 0, -1) * 0.8), 1e-6);
  EXPECT_LT(relative_error(white.select(1, 0), x.select(1, 0) * 0.6), 1e-6);
}

TEST(Priors, TurnTheNoiseThatTheyExpectWhiteAtAnyLevel) {
  at::manual_seed(0);
  const auto flat = at::randn({1, 64 * 256});
  const auto dull = Whitening({.pre_emphasis = 0.9}).invert(flat, at::zeros({1, 80, 64}))[0];
  const auto swelling = dull * at::logspace(-2, -1, dull.numel());
  for (const auto architecture : {Architecture::FloWaveNet, Architecture::WaveGlow}) {
    for (const auto& [prior, emphasis] : {std::pair{Prior::energy, 0.9}, {Prior::spectrum, 0.0}}) {
      const ModelConfig config{
          .architecture = architecture, .prior = prior, .pre_emphasis = emphasis};
      const auto [audio, mel] = MelFeatures(config)(swelling);
      const auto white = Whitening(config)(audio.unsqueeze(0), mel.unsqueeze(0)).signal[0];
      for (const auto& part : white.slice(0, 512, -512).chunk(4)) {
        EXPECT_NEAR(part.std().item<double>(), 1, 0.15) << to_string(architecture) << emphasis;
        EXPECT_NEAR((part.slice(0, 1) * part.slice(0, 0, -1)).mean().item<double>(), 0, 0.15);
      }
    }
  }
}

// Users' weights depend on these values. Never compute them again.
TEST(Priors, StayAsTheyWereReleased) {
  const auto file = read_safetensors(VOCODER_TEST_DIR "/librosa_mels.safetensors").tensors;
  std::vector<double> values;
  for (const auto architecture : {Architecture::FloWaveNet, Architecture::WaveGlow}) {
    const auto mel =
        file.at(to_string(architecture) + " 22050 1024 1024 256 0 8000").slice(1, 0, 8);
    for (const auto& [prior, emphasis] : {std::pair{Prior::energy, 0.9}, {Prior::spectrum, 0.0}}) {
      Whitening whitening({.architecture = architecture, .prior = prior, .pre_emphasis = emphasis});
      const auto white =
          whitening(file.at("sound").slice(0, 0, 2048).unsqueeze(0), mel.unsqueeze(0));
      values.insert(values.end(), {white.logdet.item<double>() / 2048,
                                   white.signal.square().mean().item<double>()});
    }
  }
  EXPECT_THAT(values, ::testing::Pointwise(::testing::DoubleNear(2e-5),
                                           {2.5689, 0.248358, 2.82446, 1.18863, 3.28179, 1.03286,
                                            3.84398, 0.942387}));
}

TEST(Priors, StayFiniteOnSilenceAndOnPureTones) {
  const ModelConfig config{.architecture = Architecture::WaveGlow, .prior = Prior::spectrum};
  const auto tone = (at::arange(4000) * 0.05).sin();
  const auto [audio, mel] =
      MelFeatures(config)(at::cat({at::zeros({4000}), tone, at::zeros({4000})}));
  Whitening whitening(config);
  const auto white = whitening(audio.unsqueeze(0), mel.unsqueeze(0));
  EXPECT_TRUE(white.logdet.isfinite().item<bool>());
  EXPECT_LT(relative_error(whitening.invert(white.signal, mel.unsqueeze(0))[0], audio), 1e-4);
  const auto sound = whitening.invert(at::randn_like(white.signal), mel.unsqueeze(0));
  EXPECT_LT(sound.abs().max().item<double>(), 8);
}

}  // namespace
}  // namespace lockstep::vocoder
