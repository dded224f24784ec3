// With an acoustic model: the mels that it learns, training on its own, and speaking from C++.

#include <c10/core/InferenceMode.h>
#include <lockstep/vocoder.h>

#include <future>

#include "checks.h"
#include "data/corpus.h"
#include "data/mel_files.h"
#include "process.h"
#include "saved_model.h"

namespace lockstep::vocoder {
namespace {

using reference_models::Example;
using reference_models::MelFeatures;

class Pipeline : public Program {
 protected:
  at::Tensor mel_of(const fs::path& clip) const {
    return MelFeatures(shape)(read_sound(folder / clip)).mel;
  }
  at::Tensor load_npy(const fs::path& name) const {
    const auto mel = open_mel(folder / name, shape);
    return mel->read(0, mel->extent().frames);
  }
  Corpus open(const fs::path& data, const fs::path& mels = {}) {
    return {{.data = folder / data,
             .frames = 2,
             .held_out = 0,
             .mel_data = mels.empty() ? mels : folder / mels},
            shape,
            [this](const std::string& line) { log += line + '\n'; }};
  }

  const ModelConfig shape{.mels = 12};
  std::string log;
};

TEST_F(Pipeline, TheMelCommandWritesTheModelsFeatures) {
  // Longer than one piece.
  put_sound("clips/deep/long.flac", chord(50), 22050, SF_FORMAT_FLAC | SF_FORMAT_PCM_16);
  succeed("mel --mels 12 --input clips --out mels");
  EXPECT_LT(relative_error(load_npy("mels/deep/long.npy"), mel_of("clips/deep/long.flac")), 1e-5);
  EXPECT_LT(relative_error(load_npy("mels/0.npy"), mel_of("clips/0.wav")), 1e-5);

  export_model({lively_model(variant_models()[3]), {}, {}}, folder / "w");
  EXPECT_THAT(succeed("mel --checkpoint w --input clips/8.wav --out a.npy").out,
              HasSubstr("--model waveglow --mels 8 --sample-rate 8000"));
  EXPECT_LT(relative_error(open_mel(folder / "a.npy", variant_models()[3])->read(0, 30),
                           open_mel(folder / "clips/8.wav", variant_models()[3])->read(0, 30)),
            1e-5);
  expect_refused("mel --checkpoint w --hop 128 --input clips/8.wav --out b.npy",
                 "has the model's settings");

  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  put("read.py",
      "import numpy; m = numpy.load('a.npy'); print(m.shape, m.dtype, m.flags.c_contiguous)");
  EXPECT_EQ(Process(folder, "\"$LOCKSTEP_PYTHON\" read.py").wait().out, "(8, 31) float32 True\n");
}

TEST_F(Pipeline, AnExampleHasTheFramesOfItsPairThatGoWithItsAudio) {
  // 12 frames, so that the whole mel is square, and its neighbours in length.
  for (const double seconds : {0.13, 0.2}) {
    put_sound("one/wavs/a.wav", chord(seconds));
    const at::Tensor predicted = mel_of("one/wavs/a.wav") * 0.9;
    const Example plain = open("one").training_example(0, 5);
    for (const auto& [name, mels, values] :
         {std::tuple{"one/wavs/a.npy", "", predicted},
          {"one/wavs/a.wav.npy", "", predicted.t()},
          {"mels/a.npy", "mels", predicted.slice(1, 0, -1)},
          {"mels/wavs/a.npy", "mels", at::cat({predicted, predicted.slice(1, -1)}, 1)}}) {
      put_npy(name, values);
      const Corpus corpus = open("one", mels);
      const Example paired = corpus.training_example(0, 5);
      EXPECT_TRUE(paired.audio.equal(plain.audio)) << name;
      EXPECT_LT(relative_error(paired.mel, plain.mel * 0.9), 1e-5) << name;
      EXPECT_THAT(corpus.summary(), HasSubstr("1 with mels of their own"));
      fs::remove(folder / name);
    }
  }
  EXPECT_EQ(log, "");
}

TEST_F(Pipeline, APairThatDoesNotFitIsNamed) {
  put_npy("clips/8.npy", mel_of("clips/8.wav").slice(1, 2));
  put_npy("clips/7.npy", mel_of("clips/7.wav") * -11);
  EXPECT_THAT(open("clips").summary(), ::testing::EndsWith("2 skipped"));
  EXPECT_THAT(log, HasSubstr("8.npy does not fit: it has 19 frames, and the recording 21"));
  EXPECT_THAT(log, HasSubstr("7.npy does not fit: its values"));

  put_npy("mels/0.npy", mel_of("clips/0.wav"));
  EXPECT_THAT(open("clips", "mels").summary(), HasSubstr("8 skipped; 1 with mels"));
  EXPECT_THAT(log, HasSubstr("1.wav: it has no .npy file"));
  put_sound("clips/other/0.wav", chord(0.08));
  EXPECT_THAT(usage_error([&] { open("clips", "mels"); }), HasSubstr("could be the mel of"));
}

TEST_F(Pipeline, TrainingOnPairsIsTrainingOnThoseMels) {
  const auto losses = [&](const std::string& options, int ranks) {
    succeed(
        "train" + kQuick + "--mels 12 --prior energy --steps 4 --overwrite --out run " + options,
        ranks);
    auto all = column("run/metrics.jsonl", "loss");
    all.push_back(column("run/validation.jsonl", "loss").at(0));
    return all;
  };
  const auto computed = ::testing::Pointwise(::testing::DoubleNear(1e-5), losses("", 1));
  succeed("mel --mels 12 --input clips --out mels");
  EXPECT_THAT(losses("--mel-data mels", 2), computed);
  for (int n = 0; n < 9; ++n)
    put_npy(c10::str("clips/", n, ".npy"), 1 - mel_of(c10::str("clips/", n, ".wav")));
  EXPECT_THAT(losses("--pairs=false", 1), computed);
  EXPECT_THAT(losses("", 2), Not(computed));
  fs::remove(folder / "clips/3.npy");
  expect_refused("train --device cpu --resume --steps 5 --out run", "other clips");
}

TEST_F(Pipeline, TheLibrarySpeaksAsTheProgramDoes) {
  const ModelConfig config = variant_models()[4];
  export_model({lively_model(config), {}, {}}, folder / "w");
  std::vector<std::string> warnings;
  const Synthesizer voice(folder / "w",
                          {.log = [&](const std::string& line) { warnings.push_back(line); }});
  EXPECT_EQ(voice.sample_rate(), 22050);
  const at::Tensor mel = voice.mel(read_sound(folder / "clips/8.wav").to(at::kDouble));
  EXPECT_LT(relative_error(mel, open_mel(folder / "clips/8.wav", config)->read(0, 21)), 1e-5);

  put_npy("m.npy", mel);
  succeed(
      "synthesize --device cpu --checkpoint w --input m.npy --out a.wav --seed 3 --temperature 0.1 "
      "--denoise 0.01");
  const SynthesisOptions options{.temperature = 0.1, .seed = 3, .denoise = 0.01};
  auto other = std::async(std::launch::async, [&] {
    const c10::InferenceMode inference;
    return voice.synthesize(mel.unsqueeze(0), options);
  });
  const at::Tensor sound = voice.synthesize(mel, options);
  EXPECT_LT((sound.clamp(-1, 1) - read_sound(folder / "a.wav")).abs().max().item<double>(),
            1.5 / 32768);
  EXPECT_TRUE(other.get().allclose(sound, 1e-4, 1e-6));
  EXPECT_EQ(voice.synthesize(mel.slice(1, 0, 1), options).numel(), 256);

  EXPECT_THAT(usage_error([&] { voice.synthesize(mel.t()); }), HasSubstr("give [8, frames]"));
  EXPECT_THAT(usage_error([&] { voice.synthesize(mel.exp()); }), HasSubstr("log magnitudes"));
  EXPECT_THAT(usage_error([&] { voice.synthesize(mel, {.denoise = -1}); }),
              HasSubstr("denoise is -1"));
  EXPECT_THAT(usage_error([&] { voice.mel(chord(1) * 32768); }), HasSubstr("from -1 to 1"));
  EXPECT_THAT(usage_error([&] { voice.mel(chord(1).to(at::kShort)); }),
              HasSubstr("floating-point"));
  EXPECT_THAT(usage_error([&] { const Synthesizer none(folder / "absent"); }),
              HasSubstr("No such file"));
  warnings.clear();
  voice.synthesize(mel / 4 - 1, options);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("another scale")));
}

}  // namespace
}  // namespace lockstep::vocoder
