#include "settings.h"

#include "config_file.h"
#include "fixtures.h"

namespace lockstep::vocoder {
namespace {

using SettingsFiles = InFolder;

TEST(Settings, OptionsOverrideThePreset) {
  const Settings settings = resolve_settings(
      {{"model", "WaveGlow"}, {"preset", "paper"}, {"width", "32"}, {"steps", "2e5"}});
  EXPECT_EQ(settings.shape.width, 32);
  EXPECT_EQ(settings.shape.flows, 12);
  EXPECT_EQ(settings.lr, 1e-4);
  EXPECT_EQ(settings.steps, 200000);
}

TEST(Settings, ABadValueIsNamedWithItsRange) {
  const auto refusal = [](const OptionValues& given) {
    return usage_error([&] { resolve_settings(given); });
  };
  EXPECT_THAT(refusal({{"opt-level", "02"}}), HasSubstr("choose O0, O1, O2, O3"));
  EXPECT_THAT(refusal({{"batch-size", "0"}}),
              HasSubstr("--batch-size is '0'; give a whole number from 1"));
  EXPECT_THAT(refusal({{"steps", "1.5"}}), HasSubstr("whole number"));
  EXPECT_THAT(refusal({{"lr", "0,001"}}), HasSubstr("--lr is '0,001'"));
  EXPECT_THAT(refusal({{"lr", "nan"}}), HasSubstr("--lr is 'nan'"));
  EXPECT_THAT(refusal({{"width", "0"}}), HasSubstr("width is 0"));
  EXPECT_THAT(refusal({{"group", "4"}}), HasSubstr("not a setting of flowavenet"));
  EXPECT_THAT(refusal({{"blocks", "10"}, {"frames", "6"}}), HasSubstr("multiple of 4"));
  EXPECT_THAT(refusal({{"hop", "275"}}), HasSubstr("272 or 276"));
  EXPECT_THAT(refusal({{"hop", "2048"}}), HasSubstr("hop is 2048; give 16 to 1024"));
  EXPECT_THAT(refusal({{"window", "1200"}}), HasSubstr("window is 1200"));
  EXPECT_THAT(refusal({{"fft-size", "1023"}}), HasSubstr("even"));
  EXPECT_THAT(refusal({{"sample-rate", "24"}}), HasSubstr("sample-rate is 24; give 4000"));
  EXPECT_THAT(refusal({{"sample-rate", "16000"}, {"fmax", "11025"}}), HasSubstr("at most 8000"));
  EXPECT_THAT(refusal({{"fmin", "7600"}}), HasSubstr("fmin below fmax"));
  EXPECT_THAT(refusal({{"upsampler", "fixed"}}), HasSubstr("WaveGlow's"));
  EXPECT_THAT(refusal({{"prior", "spectrum"}, {"pre-emphasis", "0.9"}}),
              HasSubstr("set that to 0"));
}

TEST(Settings, DefaultsFollowTheAudio) {
  const Settings settings = resolve_settings(
      {{"preset", "paper"}, {"sample-rate", "8000"}, {"fft-size", "512"}, {"hop", "100"}});
  EXPECT_EQ(settings.shape.audio, (reference_models::AudioConfig{8000, 512, 512, 100, 125, 4000}));
  EXPECT_EQ(settings.frames, 64);
}

TEST(Settings, StoredSettingsComeBackAndOnlySomeMayChange) {
  const auto text = to_config(resolve_settings(
      {{"preset", "small"}, {"lr", "0.00123456789"}, {"shard-optimizer", "true"}}));
  const OptionValues stored = parse_config(text, "stored");
  EXPECT_EQ(to_config(resolve_settings(stored)), text);
  const Settings resumed = resume_settings(stored, {{"steps", "7"}, {"lr", "1.23456789e-3"}});
  EXPECT_EQ(resumed.steps, 7);
  EXPECT_EQ(resumed.shape.width, 64);
  EXPECT_THAT(usage_error([&] {
                resume_settings(stored, {{"batch-size", "3"}});
              }),
              HasSubstr("--batch-size is 3, but the run was started with 8"));
}

TEST_F(SettingsFiles, AreReadAsPeopleWriteThem) {
  const auto read = [&](const std::string& text) { return read_config(put("c.json", text)); };
  const Settings settings = resolve_settings(
      read("\xEF\xBB\xBF{ // mine\r\n\"batch_size\": \"3\", \"data\": \"wavs\", \"LR\": 1E-4}"));
  EXPECT_EQ(settings.batch_size, 3);
  EXPECT_EQ(settings.lr, 1e-4);
  EXPECT_EQ(settings.data, folder / "wavs");
  EXPECT_THAT(usage_error([&] { read(R"({"stpes": 1})"); }), HasSubstr("unknown setting 'stpes'"));
  EXPECT_THAT(usage_error([&] { read(R"({"lr": 1, "lr": 2})"); }), HasSubstr("twice"));
  EXPECT_THAT(usage_error([&] { read(R"({"lr": [1]})"); }), HasSubstr("needs a number"));
  EXPECT_THAT(usage_error([&] { read("\nlr = 1"); }), HasSubstr("line 2"));
}

}  // namespace
}  // namespace lockstep::vocoder
