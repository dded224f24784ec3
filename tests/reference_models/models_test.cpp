#include <lockstep/core/detail/operator_watch.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/reference_models/features.h>
#include <lockstep/reference_models/flowavenet.h>
#include <lockstep/reference_models/waveglow.h>

#include "fixtures.h"
#include "verify.h"
#include "weights.h"

namespace lockstep::vocoder {
namespace {

using reference_models::kHop;
using reference_models::MelFeatures;
using Verify = InFolder;

TEST_F(Verify, BothModelsMatchTheAuthorsValues) {
  REQUIRE_TEST_DATA(data);
  for (const auto& [name, count] : {std::pair{"flowavenet", 8}, {"waveglow", 5}}) {
    const auto checks = verify(data / "reference" / (std::string(name) + "_tiny.safetensors"));
    EXPECT_TRUE(all_passed(checks)) << check_table(checks);
    EXPECT_EQ(std::ssize(checks), count);
  }
}

/// A reference file for another configuration, with values computed in fp64.
StateDict waveglow_reference() {
  const auto model = lively_model(test_models()[1]);
  StateDict file;
  file.values["config"] = R"({"n_mel_channels": 8, "n_flows": 4, "n_group": 8, "n_early_every": 2,
      "n_early_size": 2, "WN_config": {"n_layers": 3, "n_channels": 6, "kernel_size": 3}})";
  const auto audio = file.tensors["input/audio"] = at::randn({2, 2 * kHop}) * 0.3;
  const auto mel = file.tensors["input/mel"] = at::rand({2, 8, 2});
  model->to(at::kDouble);
  const auto encoding = dynamic_cast<reference_models::WaveGlow&>(*model).encode(audio, mel);
  encoding.loss.backward();
  file.tensors["expect/z"] = encoding.z.detach().to(at::kFloat);
  file.tensors["expect/loss"] = encoding.loss.detach().to(at::kFloat);
  for (const auto& parameter : model->named_parameters()) {
    file.tensors["weight/" + parameter.key()] = parameter->detach().to(at::kFloat);
    file.tensors["grad/" + parameter.key()] = parameter->grad().to(at::kFloat);
  }
  return file;
}

TEST_F(Verify, SaysWhatDiffers) {
  const auto failures = [&](const std::function<void(Tensors&)>& alter) {
    StateDict file = waveglow_reference();
    alter(file.tensors);
    write_safetensors(folder / "reference", file);
    std::string names;
    for (const Check& check : verify(folder / "reference")) {
      if (!check.passed()) names += check.name + " " + check.remark + "\n";
    }
    return names;
  };
  EXPECT_EQ(failures([](Tensors&) {}), "");
  EXPECT_EQ(failures([](Tensors& t) { t["expect/loss"] += 1e-4; }), "loss absolute\n");
  EXPECT_EQ(failures([](Tensors& t) { t["expect/z"][0][0][0] = NAN; }), "z relative L2\n");
  EXPECT_THAT(failures([](Tensors& t) { t["grad/WN.1.cond_layer.bias"] *= 1.01; }),
              HasSubstr("grad/WN.1.cond_layer.bias"));
  EXPECT_THAT(failures([](Tensors& t) { t.erase("grad/upsample.bias"); }),
              HasSubstr("one side only first: upsample.bias"));
  EXPECT_THAT(usage_error([&] { failures([](Tensors& t) { t.erase("expect/z"); }); }),
              HasSubstr("no tensor expect/z"));
  EXPECT_THAT(usage_error([&] { failures([](Tensors& t) { t["expect/y"] = at::ones(1); }); }),
              HasSubstr("expect/y is not a value"));
}

TEST(FloWaveNet, ActNormInitialisesAsTheAuthorsDoAndOnlyOnce) {
  REQUIRE_TEST_DATA(data);
  const auto file = read_safetensors(data / "reference/flowavenet_tiny.safetensors").tensors;
  reference_models::FloWaveNet model({});
  const at::NoGradGuard no_grad;
  for (const auto& parameter : model.named_parameters()) {
    if (parameter.key().find("actnorm") != std::string::npos) continue;
    parameter->copy_(file.at("weight/" + parameter.key()));
  }
  const auto audio = file.at("input/audio").squeeze(1);
  model.loss(audio, file.at("input/mel"));
  model.loss(audio * 3, file.at("input/mel"));
  for (const auto& parameter : model.named_parameters()) {
    EXPECT_TRUE(parameter->allclose(file.at("weight/" + parameter.key()), 1e-5, 1e-5))
        << parameter.key();
  }
}

TEST(FloWaveNet, PaperPresetHasTheAuthorsParameters) {
  REQUIRE_TEST_DATA(data);
  reference_models::FloWaveNet model(ModelConfig::preset(Architecture::FloWaveNet, "paper"));
  model.loss(at::randn({1, 2 * kHop}), at::rand({1, 80, 2})).backward();
  std::istringstream expected(contents(data / "reference/flowavenet_paper_parameters.tsv"));
  std::string row;
  std::getline(expected, row);
  for (const auto& parameter : model.named_parameters()) {
    std::getline(expected, row);
    ASSERT_EQ(c10::str(parameter.key(), '\t', c10::Join("x", parameter->sizes()), '\t',
                       parameter->grad().defined()),
              row);
  }
  EXPECT_FALSE(std::getline(expected, row)) << row;
}

TEST(WaveGlow, PaperPresetHasThePublishedSize) {
  const auto parameters =
      reference_models::make_vocoder(ModelConfig::preset(Architecture::WaveGlow, "paper"))
          ->parameters();
  int64_t elements = 0;
  for (const auto& parameter : parameters) elements += parameter.numel();
  EXPECT_EQ(parameters.size(), 686);
  EXPECT_EQ(elements, 87'879'272);
}

TEST(Models, GradientsMatchFiniteDifferences) {
  for (const ModelConfig& config : test_models()) {
    const auto model = lively_model(config);
    model->to(at::kDouble);
    const auto audio = at::randn({2, kHop}) * 0.3;
    const auto mel = at::rand({2, 8, 1});
    model->loss(audio, mel).backward();
    const at::NoGradGuard no_grad;
    for (const auto& parameter : model->named_parameters()) {
      const auto nudge = at::randn_like(*parameter) * 1e-8;
      const auto loss_after = [&](double times) {
        parameter->add_(nudge, times);
        return model->loss(audio, mel).item<double>();
      };
      const double above = loss_after(1);
      const double slope = (above - loss_after(-2)) / 2;
      const auto& gradient = parameter->grad();
      ASSERT_NEAR(gradient.defined() ? (gradient * nudge).sum().item<double>() : 0, slope,
                  1e-4 * std::abs(slope) + 1e-14)
          << parameter.key();
    }
  }
}

// Large fp32 products take another route than fp64 ones; the deep blocks' short signals a third.
TEST(Models, RecomputationKeepsTheGradientsBitsAndRunsEachFlowAgain) {
  for (const ModelConfig& config : test_models()) {
    const auto model = lively_model(config);
    const auto audio = at::randn({2, 2 * kHop}) * 0.3;
    const auto mel = at::rand({2, config.mels, 2});
    std::array<std::vector<at::Tensor>, 2> gradients;
    std::array<int, 2> launches{};
    for (const bool recomputes : {false, true}) {
      model->recomputes = recomputes;
      model->zero_grad();
      const auto loss = model->loss(audio, mel);
      const Scope watch = detail::watch_operators([&](const auto&) { ++launches[recomputes]; });
      loss.backward();
      for (const auto& parameter : model->parameters()) {
        if (parameter.grad().defined()) gradients[recomputes].push_back(parameter.grad().flatten());
      }
    }
    EXPECT_TRUE(at::cat(gradients[1]).equal(at::cat(gradients[0])));
    EXPECT_GT(launches[1], 1.2 * launches[0]);
  }
}

TEST(FloWaveNet, WideLayersMatchFp64) {
  const auto model = lively_model({.flows = 1, .width = 48, .blocks = 5});
  const auto audio = at::randn({2, 4 * kHop}) * 0.3;
  const auto mel = at::rand({2, 80, 4});
  const auto loss_and_gradient = [&](at::ScalarType dtype) {
    model->zero_grad();
    model->to(dtype);
    model->mark_initialized();
    const auto loss = model->loss(audio, mel);
    loss.backward();
    std::vector<at::Tensor> grads;
    for (const auto& parameter : model->parameters()) {
      if (parameter.grad().defined()) grads.push_back(parameter.grad().flatten());
    }
    return std::pair{loss.item<double>(), at::cat(grads)};
  };
  const auto [loss, gradient] = loss_and_gradient(at::kFloat);
  const auto [exact_loss, exact_gradient] = loss_and_gradient(at::kDouble);
  EXPECT_NEAR(loss, exact_loss, 1e-5);
  EXPECT_LT(relative_error(gradient, exact_gradient), 1e-5);
}

TEST(WaveGlow, SynthesisInvertsEncoding) {
  const auto model = lively_model(test_models()[1]);
  const auto noise = at::randn({2, 3 * kHop});
  const auto mel = at::rand({2, 8, 3});
  const auto z = dynamic_cast<reference_models::WaveGlow&>(*model)
                     .encode(model->synthesize(mel, noise), mel)
                     .z;
  EXPECT_LT(relative_error(z.transpose(1, 2), noise), 1e-5);
}

TEST(FloWaveNet, SynthesisInvertsAnOddNumberOfFlows) {
  ModelConfig config = test_models()[0];
  config.split_every = config.blocks;  // without priors, log_p is the density of the noise
  const auto model = lively_model(config);
  const auto noise = at::randn({2, 3 * kHop});
  const auto mel = at::rand({2, 8, 3}) * 20;
  const auto terms = dynamic_cast<reference_models::FloWaveNet&>(*model).likelihood(
      model->synthesize(mel, noise), mel);
  EXPECT_NEAR(terms.log_p.item<double>(),
              -0.5 * (noise.square().mean().item<double>() + std::log(2 * M_PI)), 1e-5);
}

TEST(Features, MatchLibrosa) {
  REQUIRE_TEST_DATA(data);
  const auto expected = read_safetensors(data / "reference/mel_LJ001-0002.safetensors").tensors;
  const auto example = MelFeatures({})(read_sound(data / "ljspeech/wavs/LJ001-0002.wav"));
  EXPECT_LT(relative_error(example.audio, expected.at("audio")), 1e-6);
  EXPECT_LT(relative_error(example.mel, expected.at("mel")), 1e-5);
}

TEST(Features, WaveGlowTakesLogMagnitudesWithoutPeakScaling) {
  const MelFeatures features({.architecture = Architecture::WaveGlow});
  const auto noise = at::randn({4000}) * 0.1;
  EXPECT_TRUE(
      (features(noise * 2).mel - features(noise).mel).allclose(at::full({1}, std::log(2)), 1e-4));
  EXPECT_FLOAT_EQ(features(at::zeros({4000})).mel.max().item<float>(), std::log(1e-5F));
  // On Slaney's scale 8 kHz is 45.25 mels, so band 26 of 80 is centred on 1 kHz, which is 15.
  const auto tone = (at::arange(4000) * (2 * M_PI * 1000 / 22050)).sin();
  EXPECT_EQ(features(tone).mel.select(1, 8).argmax().item<int>(), 26);
}

TEST(Features, ACropIsAPartOfTheWhole) {
  const MelFeatures features({});
  const auto clip = at::randn({5000});
  const auto whole = features(clip);
  for (const int64_t first : {0, 1, 7, 16}) {
    const auto part = features.crop(clip, first, 4);
    EXPECT_TRUE(part.audio.equal(whole.audio.narrow(0, first * kHop, 4 * kHop)));
    EXPECT_TRUE(part.mel.allclose(whole.mel.narrow(1, first, 4)));
  }
  EXPECT_THAT(usage_error([&] { features.crop(clip, 17, 4); }), HasSubstr("cannot take"));
}

TEST(Weights, GiveBackTheirModelUnderAnyOfPyTorchsNames) {
  for (const ModelConfig& config : test_models()) {
    const auto model = lively_model(config);
    const auto parameters = model->named_parameters();
    Tensors wrapped, parametrized, folded;
    for (const auto& parameter : parameters) {
      const std::string& name = parameter.key();
      const std::string owner = name.substr(0, name.rfind('.'));
      wrapped["module." + name] = *parameter;
      if (name.ends_with("weight_v")) {
        const auto& g = parameters[owner + ".weight_g"];
        parametrized[owner + ".parametrizations.weight.original0"] = g;
        parametrized[owner + ".parametrizations.weight.original1"] = *parameter;
        folded[owner + ".weight"] = at::_weight_norm(*parameter, g).detach();
      } else if (!name.ends_with("weight_g")) {
        parametrized[name] = folded[name] = *parameter;
      }
    }
    const auto audio = at::randn({1, kHop});
    const auto mel = at::rand({1, 8, 1});
    for (const Tensors& named : {wrapped, parametrized, folded}) {
      const Tensors weights = with_plain_names(named);
      ASSERT_EQ(infer_model(weights), config);
      const auto copy = reference_models::make_vocoder(config);
      assign_weights(*copy, weights);
      EXPECT_LT(relative_error(copy->loss(audio, mel), model->loss(audio, mel)), 1e-5);
    }

    Tensors weights = with_plain_names(wrapped);
    const auto assign = [&] { assign_weights(*model, weights); };
    weights["extra"] = at::ones(1);
    EXPECT_THAT(usage_error(assign), HasSubstr("no weight extra"));
    weights.begin()->second = at::ones(77);
    EXPECT_THAT(usage_error(assign), HasSubstr("[77]"));
    weights.erase(weights.begin());
    EXPECT_THAT(usage_error(assign), HasSubstr("is missing"));
  }
}

}  // namespace
}  // namespace lockstep::vocoder
