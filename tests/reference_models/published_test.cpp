// WaveGlow's weights in the forms in which NVIDIA has published them.

#include <lockstep/plugin/safetensors.h>
#include <lockstep/vocoder.h>

#include "checks.h"
#include "process.h"
#include "weights.h"

namespace lockstep::vocoder {
namespace {

class Published : public Program {
 protected:
  Outcome python(const std::string& arguments) const {
    return Process(folder, "\"$LOCKSTEP_PYTHON\" " + arguments).wait();
  }
  Outcome convert(const std::string& arguments) const {
    return python("'" LOCKSTEP_CONVERT "' " + arguments);
  }
};

TEST_F(Published, EveryLayoutConvertsAndSoundsAsPyTorchsModelDoes) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  const Outcome saved = python("'" VOCODER_TEST_DIR "/published_waveglow.py'");
  ASSERT_EQ(saved.status, 0) << saved;
  expect_refused("export --checkpoint oldest.pt --out x", "lockstep-convert FILE");
  for (const char* files :
       {"oldest.pt oldest.safetensors", "hub.pt hub.safetensors", "folded.pt folded.safetensors",
        "latest.pt latest.safetensors --set fmax=7600", "glow_old.pt glow_old.safetensors",
        "mel.pt mel.npy"}) {
    const Outcome converted = convert(files);
    ASSERT_EQ(converted.status, 0) << converted;
  }
  EXPECT_FALSE(fs::exists(folder / "trap"));
  EXPECT_THAT(convert("hub.pt latest.safetensors").errors, HasSubstr("--overwrite"));
  EXPECT_EQ(read_safetensors(folder / "latest.safetensors").values.at("fmax"), "7600");

  for (const char* name : {"latest", "hub", "oldest"}) {
    succeed(c10::str("synthesize --device cpu --input mel.npy --checkpoint ", name,
                     ".safetensors --out ", name, ".wav"));
    EXPECT_TRUE(contents(folder / c10::str(name, ".wav")) == contents(folder / "latest.wav"))
        << name;
  }
  const Tensors expected = read_safetensors(folder / "expected.safetensors").tensors;
  const auto error = [&](const char* weights, const char* result, double denoise = 0) {
    const Synthesizer voice(folder / weights, {.log = [](const std::string&) {}});
    return relative_error(
        voice.synthesize(expected.at("mel"), {.temperature = 0, .denoise = denoise}),
        expected.at(result));
  };
  EXPECT_LT(error("latest.safetensors", "sound"), 1e-5);
  EXPECT_LT(error("folded.safetensors", "sound"), 1e-5);
  EXPECT_LT(error("latest.safetensors", "denoised", 0.3), 1e-5);
  EXPECT_GT(error("latest.safetensors", "denoised"), 0.1);
  EXPECT_LT(error("glow_old.safetensors", "alternating"), 1e-5);
  EXPECT_GT(error("oldest.safetensors", "alternating"), 0.1);

  succeed(
      "train --device cpu --data clips --frames 2 --init-from glow_old.safetensors --steps 0 --out "
      "run");
  succeed("export --checkpoint run --out again");
  EXPECT_LT(error("again", "alternating"), 1e-5);
}

TEST_F(Published, AlternatingHalvesHaveTheRightLossAndGradient) {
  ModelConfig config = test_models()[1];
  config.alternate_halves = true;
  config.audio.hop = 16;
  const auto model = lively_model(config);
  model->to(at::kDouble);
  const auto mel = at::rand({1, 8, 2}, at::kDouble);
  const auto noise = at::randn({1, 32}, at::kDouble);
  const auto sounds = [&](const at::Tensor& z) {
    return model->synthesize(mel.expand({z.size(0), -1, -1}), z).detach();
  };
  const auto nudges = at::eye(32, at::kDouble) * 1e-6;
  const auto jacobian = (sounds(noise + nudges) - sounds(noise - nudges)) / 2e-6;
  const auto audio = sounds(noise).requires_grad_();
  const auto loss = model->loss(audio, mel);
  EXPECT_NEAR(loss.item<double>(),
              (noise.square().mean() / 2 + std::get<1>(jacobian.slogdet()) / 32).item<double>(),
              1e-6);
  loss.backward();
  const auto step = at::randn_like(audio) * 1e-6;
  EXPECT_NEAR(
      (model->loss(audio + step, mel) - model->loss(audio - step, mel)).item<double>() / 2e-6,
      (audio.grad() * step).sum().item<double>() / 1e-6, 1e-6);
}

TEST_F(Published, LayersThatDoNotFitEachOtherAreNamed) {
  const auto refusal = [](const char* name, const at::Tensor& value) {
    Tensors weights{{"WN.0.in_layers.0.bias", at::ones({4})},
                    {"WN.0.in_layers.1.bias", at::ones({4})},
                    {"WN.0.cond_layers.0.bias", at::ones({4})},
                    {"WN.0.cond_layers.1.bias", at::ones({4})}};
    weights[name] = value;
    return usage_error([&] { with_plain_names(weights); });
  };
  EXPECT_THAT(refusal("WN.0.cond_layers.1.bias", at::ones({3})),
              HasSubstr("cond_layers.1.bias has the shape"));
  EXPECT_THAT(refusal("WN.0.cond_layer.bias", at::ones({8})), HasSubstr("twice"));
}

}  // namespace
}  // namespace lockstep::vocoder
