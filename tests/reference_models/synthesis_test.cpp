#include "synthesis.h"

#include "checks.h"
#include "data/corpus.h"
#include "fixtures.h"

namespace lockstep::vocoder {
namespace {

class Synthesis : public InFolder {
 protected:
  static std::string header(const char* type, const char* fortran, const char* shape) {
    return c10::str("{'descr': '", type, "', 'fortran_order': ", fortran, ", 'shape': (", shape,
                    "), }\n");
  }
};

TEST_F(Synthesis, ARecordingReadInPiecesGivesTheWholeMel) {
  const auto path = put_sound("in.wav", chord(2, 48000), 48000);
  const auto whole = reference_models::MelFeatures({})(read_sound(path)).mel;
  const auto source = open_mel(path, {});
  ASSERT_EQ(source->extent().frames, 173);
  for (const auto& [first, count] : {std::pair{0, 3}, {1, 40}, {150, 10}, {172, 1}}) {
    EXPECT_LT(relative_error(source->read(first, count), whole.narrow(1, first, count)), 1e-5);
  }
}

TEST_F(Synthesis, ChunksJoinWithoutASeamAndTheSeedDecidesTheSound) {
  const auto input = put_sound("in.wav", chord(0.5));
  auto configs = test_models();
  configs.push_back({.mels = 2, .flows = 1, .layers = 1, .width = 4, .blocks = 9});
  for (const ModelConfig& config : configs) {
    const auto model = lively_model(config);
    const auto sound = [&](const SynthesisOptions& options) {
      Sampling sampling(*model);
      synthesize_file(sampling, *open_mel(input, config), folder / "out.wav", options);
      return read_sound(folder / "out.wav");
    };
    const auto whole = sound({.temperature = 0.1});
    EXPECT_EQ(whole.numel(), 11025);
    const auto chunked = sound({.temperature = 0.1, .chunk_frames = 5});
    EXPECT_LT((chunked - whole).abs().max().item<double>(), 1.5 / 32768);
    EXPECT_GT(relative_error(sound({.temperature = 0.1, .seed = 1}), whole), 0.1);
    EXPECT_GT(relative_error(sound({.temperature = 0.3}), whole), 0.1);
  }
}

TEST_F(Synthesis, ChunksJoinUnderAnyAudioAndPrior) {
  const auto input = put_sound("in.wav", chord(1) + at::randn({22050}) * 1e-3);
  for (const ModelConfig& config : variant_models()) {
    const auto rate = static_cast<int>(config.audio.sample_rate);
    const auto model = lively_model(config);
    const auto sound = [&](int64_t chunk_frames, double denoise = 0) {
      Sampling sampling(*model);
      synthesize_file(sampling, *open_mel(input, config), folder / "out.wav",
                      {.temperature = 0.1, .denoise = denoise, .chunk_frames = chunk_frames});
      return read_sound(folder / "out.wav", rate);
    };
    const auto whole = sound(1000);
    EXPECT_EQ(whole.numel(), rate);
    EXPECT_GT(whole.abs().median().item<double>(), 30.0 / 32768) << rate;
    EXPECT_LT((sound(16) - whole).abs().max().item<double>(), 1.5 / 32768) << rate;
    EXPECT_LT((sound(16, 0.1) - sound(1000, 0.1)).abs().max().item<double>(), 1.5 / 32768) << rate;
  }
}

TEST_F(Synthesis, AMelOnAnotherScaleIsDoubtedAndRealSpeechIsNot) {
  REQUIRE_TEST_DATA(data);
  for (const auto architecture : {Architecture::FloWaveNet, Architecture::WaveGlow}) {
    const ModelConfig config{.architecture = architecture};
    const auto trained = Corpus({.data = data / "ljspeech"}, config, {}).mel_statistics();
    for (const auto& clip : fs::directory_iterator(data / "ljspeech/wavs")) {
      const auto mel = reference_models::MelFeatures(config)(read_sound(clip)).mel;
      for (const auto& known : {trained, std::optional<MelStatistics>()}) {
        const auto doubted = [&](const at::Tensor& values) {
          MelTally tally;
          tally.add(values);
          return scale_doubt(*tally.statistics(), known, architecture).has_value();
        };
        SCOPED_TRACE(c10::str(to_string(architecture), " ", clip.path()));
        EXPECT_FALSE(doubted(mel));
        EXPECT_FALSE(doubted(at::constant_pad_nd(mel, {0, 2000}, mel.min().item())));
        EXPECT_TRUE(doubted((mel - mel.min()) / (mel.max() - mel.min()) * 8 - 4));
        EXPECT_TRUE(doubted((mel - mel.mean()) / mel.std()));
        EXPECT_TRUE(doubted(mel / std::log(10)));
        EXPECT_TRUE(doubted(mel * 2 - mel.mean()));
      }
    }
  }
}

TEST_F(Synthesis, MelDistanceIsInDecibels) {
  at::Tensor noise = at::rand({22050}) * 2 - 1;
  noise *= 0.999 / noise.abs().max();
  const auto loud = put_sound("loud.wav", noise);
  const auto quiet = put_sound("quiet.wav", noise / 2);
  for (const auto architecture : {Architecture::FloWaveNet, Architecture::WaveGlow}) {
    const ModelConfig config{.architecture = architecture};
    EXPECT_NEAR(mel_distance(*open_mel(loud, config), loud, config), 0, 0.01);
    EXPECT_NEAR(mel_distance(*open_mel(loud, config), quiet, config), 6.02, 0.2);
  }
}

TEST_F(Synthesis, EveryLayoutOfANumPyFileGivesTheSameMel) {
  const auto mel = at::rand({80, 7}).to(at::kHalf).to(at::kFloat);
  for (const auto& [text, values] : {std::pair{header("<f4", "False", "80, 7"), mel},
                                     {header("<f4", "False", "7, 80"), mel.t()},
                                     {header("<f8", "True", "80, 7"), mel.t().to(at::kDouble)},
                                     {header("<f4", "True", "7, 80"), mel},
                                     {header("<f2", "False", "1, 80, 7"), mel.to(at::kHalf)}}) {
    const auto source = open_mel(put_npy("mel.NPY", values, text), {});
    EXPECT_EQ(source->extent().samples, 7 * 256) << text;
    EXPECT_TRUE(source->read(2, 5).equal(mel.slice(1, 2))) << text;
  }
}

TEST_F(Synthesis, ASquareMelIsReadOnlyWhenItsLayoutIsGiven) {
  const auto mel = at::rand({80, 80});
  for (const auto& [text, values, layout] :
       {std::tuple{header("<f4", "False", "80, 80"), mel, MelLayout::bands_first},
        {header("<f4", "False", "1, 80, 80"), mel.t(), MelLayout::frames_first},
        {header("<f4", "True", "80, 80"), mel, MelLayout::frames_first}}) {
    const auto path = put_npy("mel.npy", values, text);
    EXPECT_THAT(usage_error([&] { open_mel(path, {}); }), HasSubstr("give --mel-layout"));
    EXPECT_TRUE(open_mel(path, {}, layout)->read(0, 80).equal(mel)) << text;
  }
}

TEST_F(Synthesis, AnUnfitMelIsRefused) {
  const auto mel = at::rand({80, 7});
  const auto refusal = [&](const char* type, const char* shape, const at::Tensor& values) {
    return usage_error(
        [&] { open_mel(put_npy("mel.npy", values, header(type, "False", shape)), {}); });
  };
  EXPECT_THAT(refusal("<f4", "40, 14", mel), HasSubstr("(80, frames)"));
  EXPECT_THAT(refusal("<f4", "80, 8", mel), HasSubstr("cut short"));
  EXPECT_THAT(refusal("<f4", "80, 0", mel), HasSubstr("0 frames"));
  EXPECT_THAT(refusal("<f4", "80, 9000000000000000000", mel), HasSubstr("24 hours"));
  EXPECT_THAT(refusal("<i4", "80, 7", mel), HasSubstr("float32"));
  EXPECT_THAT(refusal("<f4", "80, 7", mel / 0), HasSubstr("NaN or infinity"));
  EXPECT_THAT(refusal("<f4", "80, 7", mel * -11), HasSubstr("between 0 and 1"));
  EXPECT_THAT(usage_error([&] { open_mel(put("a.npy", "text"), {}); }), HasSubstr("numpy.save"));
}

}  // namespace
}  // namespace lockstep::vocoder
