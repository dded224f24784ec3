// From weights that exist to a folder of sound in another voice.

#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>
#include <lockstep/reference_models/features.h>

#include "data/audio_file.h"
#include "process.h"
#include "saved_model.h"

namespace lockstep::vocoder {
namespace {

class OwnVoice : public Program {
 protected:
  void SetUp() override {
    Program::SetUp();
    for (int n = 0; n < 4; ++n)
      put_sound(c10::str("voice/", n, ".wav"), chord(0.2, 24000, 150 + 9 * n), 24000);
  }

  SavedModel load(const fs::path& path) const {
    return load_model({folder / path}, [](const std::string&) {});
  }

  const std::string tune = "train --device cpu --data voice --frames 2 --validation-frames 16 ";
  const std::string synthesize = "synthesize --device cpu --checkpoint run ";
};

TEST_F(OwnVoice, ARunStartsFromExactlyTheWeightsAndFeaturesItIsGiven) {
  for (const std::string& model :
       {kFloWaveNet + "--hop 200 --window 800 --fmin 55 --pre-emphasis 0.9",
        kWaveGlow + "--upsampler fixed --prior spectrum --fft-size 512"}) {
    succeed(c10::str("train", kSmallInput, model,
                     " --sample-rate 16000 --steps 3 --overwrite --out base"));
    succeed("export --checkpoint base --out base.safetensors");
    const SavedModel base = load("base");
    EXPECT_EQ(base.model->config().audio.sample_rate, 16000);
    fs::copy_file(folder / "base/checkpoints/step-00000003/model.safetensors", folder / "alone",
                  fs::copy_options::overwrite_existing);
    for (const char* source :
         {"base", "alone", "base/checkpoints/step-00000003",
          "base/checkpoints/step-00000003/model.safetensors", "base.safetensors"}) {
      EXPECT_EQ(load(source).model->config(), base.model->config()) << source;
      EXPECT_EQ(load(source).statistics->mean, base.statistics->mean) << source;
    }
    // Rank 1 holds half of the masters, and never reads the file.
    succeed(tune +
                "--init-from base.safetensors --opt-level O2 --shard-optimizer --steps 0 "
                "--overwrite --out run",
            2);
    const SavedModel started = load("run");
    EXPECT_EQ(started.model->config(), base.model->config());
    EXPECT_NE(started.statistics->mean, base.statistics->mean);
    for (const auto& weight : base.model->named_parameters()) {
      EXPECT_TRUE(weight->equal(started.model->named_parameters()[weight.key()])) << weight.key();
    }
  }
}

TEST_F(OwnVoice, FineTunesAtAnotherRateResumesAndResynthesisesAFolder) {
  succeed("train" + kQuick + "--steps 20 --out base");
  succeed("export --checkpoint base --out base.safetensors");
  const std::string start = tune + "--init-from base.safetensors --sample-rate 24000 --lr 2e-4 ";
  const Outcome whole = succeed(start + "--steps 6 --out whole");
  EXPECT_THAT(whole.out, HasSubstr("trained with --sample-rate 22050, not 24000"));
  EXPECT_THAT(whole.errors, Not(HasSubstr("resampling")));
  EXPECT_EQ(column("whole/metrics.jsonl", "lr").at(0), 2e-4);

  // Killed before its first checkpoint, a run starts from the file again. Later it needs none.
  succeed(start + "--steps 2 --out run", 2);
  fs::remove_all(folder / "run/checkpoints");
  succeed("train --device cpu --resume --steps 3 --out run", 2);
  fs::remove(folder / "base.safetensors");
  expect_refused(start + "--resume --init-from base --out run", "did not start from base");
  succeed(start + "--resume --init-from ./base.safetensors --steps 6 --out run", 2);
  EXPECT_THAT(
      column("run/metrics.jsonl", "loss"),
      ::testing::Pointwise(::testing::DoubleNear(1e-4), column("whole/metrics.jsonl", "loss")));

  succeed(synthesize + "--input voice --out again");
  succeed(synthesize + "--input voice/3.wav --out one.wav");
  EXPECT_TRUE(contents(folder / "again/3.wav") == contents(folder / "one.wav"));
  const AudioReader result(folder / "again/0.wav", 24000);
  EXPECT_EQ(result.file_rate(), 24000);
  EXPECT_EQ(result.declared_samples(), 4800);
}

TEST_F(OwnVoice, WeightsThatDoNotFitAreRefusedAndNothingIsLost) {
  succeed("train" + kQuick + "--steps 1 --out base");
  const std::string start = tune + "--init-from base ";
  expect_refused(start + "--width 16 --out run", "they have --width 8, not 16", 2);
  expect_refused(start + "--preset small --out run", "--width 8, not 64");
  expect_refused(start + "--hop 200 --out run", "--hop 256, not 200");
  expect_refused(start + "--model waveglow --out run", "holds a flowavenet");
  expect_refused(start + "--overwrite --out base/", "would be lost");
  expect_refused(tune + "--init-from absent --out run", "No such file", 2);
  EXPECT_FALSE(fs::exists(folder / "run"));
  EXPECT_EQ(list_saved(folder / "base/checkpoints").size(), 1);
}

TEST_F(OwnVoice, DefaultsThatFollowedTheOldAudioFollowTheNew) {
  succeed("train" + kQuick + "--steps 1 --out base");
  succeed(tune + "--init-from base --sample-rate 8000 --fft-size 512 --steps 1 --out run");
  EXPECT_EQ(load("run").model->config().audio,
            (reference_models::AudioConfig{8000, 512, 512, 256, 125, 4000}));
  EXPECT_THAT(succeed(synthesize + "--input voice/0.wav --temperature 10 --out o.wav").errors,
              HasSubstr("of o.wav is clipped"));
}

TEST_F(OwnVoice, WeightsWithoutTheirNotesAreNotTakenInSilence) {
  const auto stripped = [&](const ModelConfig& config) {
    export_model({lively_model(config), {}, {}}, folder / "w");
    write_safetensors(folder / "w", {.tensors = read_safetensors(folder / "w").tensors});
    return "export --checkpoint w --out x";
  };
  EXPECT_THAT(succeed(stripped(test_models()[1])).errors,
              ::testing::ContainsRegex("assuming.* --sample-rate 22050"));
  expect_refused(stripped(variant_models()[4]), "has lost the metadata");
  expect_refused(stripped(variant_models()[0]), "for a hop of 256");
}

TEST_F(OwnVoice, ResamplingIsMentionedOnce) {
  const Outcome trained = succeed("train" + kQuick + "--data voice --steps 1 --out run", 2);
  EXPECT_THAT(trained.errors, HasSubstr("resampling 4 clips to the model's 22050 Hz"));
  EXPECT_EQ(std::ranges::count(trained.errors, '\n'), 1) << trained;
  EXPECT_EQ(succeed(synthesize + "--input voice --out again").errors,
            "resampling to the model's 22050 Hz\n");
}

TEST_F(OwnVoice, AFolderGoesOnPastBadFilesAndReplacesNoInput) {
  succeed("train" + kQuick + "--steps 1 --out run");
  const auto mel =
      reference_models::MelFeatures(load("run").model->config())(read_sound(folder / "clips/8.wav"))
          .mel;
  put("in/0 empty.wav", "");
  put("in/notes.txt", "");
  put_sound("in/a.wav", chord(0.1));
  put_npy("in/a.npy", mel);
  put_sound("in/in/a.FLAC", chord(0.1), 22050, SF_FORMAT_FLAC | SF_FORMAT_PCM_16);
  put_npy("in/narrow.npy", mel / 4);
  for (int again = 0; again < 2; ++again) {
    const Outcome outcome = run(synthesize + "--input in --out in/out");
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.errors, HasSubstr("0 empty.wav: the file is empty"));
    EXPECT_THAT(outcome.errors, ::testing::ContainsRegex("narrow.npy: .* of the training mels"));
    EXPECT_THAT(outcome.errors, HasSubstr("1 of 5 files"));
    EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 3) << outcome;
  }
  for (const char* name : {"a.wav", "a.npy.wav", "in/a.wav", "narrow.wav"}) {
    EXPECT_TRUE(fs::exists(folder / "in/out" / name)) << name;
  }
  expect_refused(synthesize + "--input in --out ./in/", "no input is replaced");
  expect_refused(synthesize + "--input in --out .", "would replace an input");
  expect_refused(synthesize + "--input in --out clips/0.wav", "cannot write in");
  expect_refused(synthesize + "--input run/checkpoints --out new", "no recording");
}

TEST_F(OwnVoice, TheRecipeResynthesisesRealSpeechCloselyFromTheStart) {
  REQUIRE_TEST_DATA(data);
  succeed(c10::str("train --device cpu --config '" VOCODER_RECIPE "' --data ", data / "ljspeech",
                   " --steps 30 --out run"));
  EXPECT_LT(column("run/validation.jsonl", "mel_distance").back(), 5);
  EXPECT_LT(column("run/validation.jsonl", "loss").back(), -4.5);
}

}  // namespace
}  // namespace lockstep::vocoder
