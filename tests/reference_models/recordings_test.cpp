// Recordings as they are really saved: each gives the clean file's result, or is named with the
// cause.

#include "data/audio_file.h"
#include "data/clip_list.h"
#include "data/mel_files.h"
#include "process.h"

namespace lockstep::vocoder {
namespace {

class Recordings : public Program {
 protected:
  /// The bytes of a WAV file, with other values in its two size fields.
  static std::string with_sizes(std::string wav, uint32_t riff, uint32_t data) {
    wav.replace(4, 4, reinterpret_cast<const char*>(&riff), 4);
    return wav.replace(wav.find("data") + 4, 4, reinterpret_cast<const char*>(&data), 4);
  }

  static bool is_cut(const fs::path& path) {
    return open_recording(path, {})->findings().warning.find("cut short") != std::string::npos;
  }
};

TEST_F(Recordings, ChannelsInOppositePhaseDoNotCancel) {
  at::manual_seed(0);
  // The silence is longer than a block, so no look at the start would do.
  const auto x = at::cat({at::zeros({40000}), chord(1)});
  const auto other = at::cat({at::zeros({40000}), chord(1, 22050, 317)});
  for (const auto& [channels, mixed] :
       std::vector<std::pair<std::vector<at::Tensor>, at::Tensor>>{{{x, -x}, x},
                                                                   {{x * 0.5, -x}, x * 0.75},
                                                                   {{x * 0, x, -x}, x * 2 / 3},
                                                                   {{x + 0.3, 0.3 - x}, x},
                                                                   {{x, other}, (x + other) / 2}}) {
    const auto sound = at::stack(channels, 1);
    const auto path = put_sound("x.wav", sound + at::randn_like(sound) / 32768);
    EXPECT_LT((read_sound(path) - mixed).abs().max().item<double>(), 5.0 / 32768);
  }
}

TEST_F(Recordings, ACutFileIsNamedInEveryFormatAndAWholeOneIsNot) {
  at::manual_seed(0);
  const auto sound = chord(4) + at::randn({88200}) * 0.02;
  for (const int format : {SF_FORMAT_WAV | SF_FORMAT_PCM_16, SF_FORMAT_WAVEX | SF_FORMAT_FLOAT,
                           SF_FORMAT_AIFF | SF_FORMAT_PCM_24, SF_FORMAT_AU | SF_FORMAT_PCM_16,
                           SF_FORMAT_W64 | SF_FORMAT_PCM_16, SF_FORMAT_RF64 | SF_FORMAT_PCM_16}) {
    const std::string bytes = contents(put_sound("whole", sound, 22050, format));
    EXPECT_FALSE(is_cut(folder / "whole")) << format;
    EXPECT_TRUE(is_cut(put("half", bytes.substr(0, bytes.size() / 2)))) << format;
  }

  const std::string wav = contents(folder / "clips/8.wav");
  put("clips/8.wav", wav.substr(0, wav.size() / 2));
  const Outcome trained = succeed("train" + kQuick + "--steps 1 --out run", 2);
  EXPECT_THAT(trained.errors, HasSubstr("8.wav is cut short"));
  EXPECT_EQ(std::ranges::count(trained.errors, '\n'), 1) << trained;
  EXPECT_THAT(
      succeed("synthesize --device cpu --checkpoint run --input clips/8.wav --out o.wav").errors,
      HasSubstr("8.wav is cut short"));
}

TEST_F(Recordings, AStreamedWavIsReadWholeOrNamed) {
  const fs::path clean = folder / "clips/8.wav";
  for (const auto& [riff, data] :
       {std::pair{0xFFFFFFFFU, 0xFFFFFFFFU}, {0x7FFFF024U, 0x7FFFF000U}}) {
    const auto path = put("piped.wav", with_sizes(contents(clean), riff, data));
    EXPECT_TRUE(read_sound(path).equal(read_sound(clean)));
    EXPECT_FALSE(is_cut(path));
  }
  for (const uint32_t riff : {0U, 36U, 0xFFFFFFFFU}) {
    EXPECT_THAT(
        usage_error([&] { read_sound(put("open.wav", with_sizes(contents(clean), riff, 0))); }),
        HasSubstr("header gives the audio a size of 0"));
  }
}

TEST_F(Recordings, SoundPastTheStatedEndIsRefusedInEveryFormat) {
  at::manual_seed(0);
  const auto refusal = [&](const std::string& bytes) {
    return usage_error([&] { open_recording(put("x", bytes), {}); });
  };
  const auto noisy = [](double seconds) {
    return chord(seconds) + at::randn_like(chord(seconds)) * 0.02;
  };
  for (const int format : {SF_FORMAT_WAV | SF_FORMAT_PCM_16, SF_FORMAT_WAVEX | SF_FORMAT_FLOAT,
                           SF_FORMAT_AIFF | SF_FORMAT_PCM_24, SF_FORMAT_RF64 | SF_FORMAT_PCM_16,
                           SF_FORMAT_CAF | SF_FORMAT_PCM_16, SF_FORMAT_AU | SF_FORMAT_PCM_16,
                           SF_FORMAT_FLAC | SF_FORMAT_PCM_16, SF_FORMAT_OGG | SF_FORMAT_VORBIS}) {
    const std::string brief = contents(put_sound("a", noisy(0.3), 22050, format));
    const std::string longer = contents(put_sound("b", noisy(2), 22050, format));
    EXPECT_EQ(refusal(longer), "accepted") << format;
    for (const std::string& joined : {brief + longer, longer + brief, longer + longer})
      EXPECT_THAT(refusal(joined), ::testing::ContainsRegex("sox A B|one stream")) << format;
  }
  const std::string wav = contents(put_sound("clean.wav", noisy(1)));
  for (const auto& [riff, data] : {std::pair{16036U, 16000U}, {44136U, 16000U}, {43036U, 43000U}})
    EXPECT_THAT(refusal(with_sizes(wav, riff, data)), HasSubstr("sox --ignore-length")) << riff;
}

TEST_F(Recordings, TagsAndPaddingAfterTheSoundChangeNothing) {
  const fs::path clean = put_sound("clean.wav", chord(1));
  const std::string art(0x10000, 'x');
  for (const std::string& tail :
       {"TAG" + std::string(125, ' '), std::string(9000, '\0'),
        "id3 " + std::string{0, 0, 1, 0} + art + "LIST" + std::string{0, 0, 1, 0} + art,
        "ID3" + std::string{4, 0, 0, 0, 4, 0, 0} + art}) {
    EXPECT_TRUE(read_sound(put("x.wav", contents(clean) + tail)).equal(read_sound(clean)));
  }
}

TEST_F(Recordings, AnId3TagInFrontAndAW64ChunkBehindAreNoSound) {
  const std::string tag = "ID3" + std::string{4, 0, 0, 0, 0, 0, 90} + std::string(90, 'x');
  for (const int format : {SF_FORMAT_WAV, SF_FORMAT_AIFF, SF_FORMAT_FLAC, SF_FORMAT_W64}) {
    const fs::path clean = put_sound("clean", chord(1, 24000), 24000, format | SF_FORMAT_PCM_16);
    std::string chunk = "list" + std::string(4092, 'x');
    chunk.replace(16, 8, std::string{0, 16, 0, 0, 0, 0, 0, 0});
    const auto path = put("x", tag + contents(clean) + (format == SF_FORMAT_W64 ? chunk : ""));
    EXPECT_TRUE(read_sound(path).equal(read_sound(clean))) << format;
  }
}

TEST_F(Recordings, AHoleInAStreamIsNamed) {
  at::manual_seed(0);
  const auto sound = chord(8) + at::randn({8 * 22050}) * 0.02;
  const std::string ogg = contents(put_sound("a", sound, 22050, SF_FORMAT_OGG | SF_FORMAT_VORBIS));
  EXPECT_FALSE(is_cut(put("x", ogg + "TAG" + std::string(125, ' '))));
  EXPECT_FALSE(is_cut(put("x", ogg.substr(0, ogg.rfind("OggS"))))) << "as ffmpeg ends a segment";
  EXPECT_TRUE(is_cut(put("x", ogg.substr(0, ogg.size() - 100))));
  for (const size_t at : {size_t{5000}, ogg.size() / 2})
    EXPECT_TRUE(is_cut(put("x", std::string(ogg).replace(at, 9, 9, 'x')))) << at;

  if (SF_INFO info{0, 22050, 1, kMp3Format, 0, 0}; sf_format_check(&info) == 0) return;
  std::string mp3 = contents(put_sound("a", sound, 22050, kMp3Format));
  mp3.erase(0, mp3.find(mp3.substr(0, 2), 2));
  EXPECT_FALSE(is_cut(put("x", mp3 + std::string(5000, '\0'))));
  EXPECT_TRUE(is_cut(put("x", mp3.replace(mp3.size() / 2, 4096, 4096, '\0'))));
}

TEST_F(Recordings, AnMp3FromAPipeOrFromSeveralFilesGivesAllOfItsSound) {
  if (SF_INFO info{0, 22050, 1, kMp3Format, 0, 0}; sf_format_check(&info) == 0)
    GTEST_SKIP() << "this libsndfile writes no MP3";
  at::manual_seed(0);
  // The first frames are the largest, so a length that is estimated from them is far too short.
  const auto sound = at::cat({at::randn({4410}) * 0.2, chord(3.8) * 0.1});
  const std::string mp3 = contents(put_sound("whole.mp3", sound, 22050, kMp3Format));
  const at::Tensor whole = read_sound(folder / "whole.mp3");
  // A pipe's output lacks the first frame, which states the length.
  const std::string piped = mp3.substr(mp3.find(mp3.substr(0, 2), 2));
  ASSERT_LT(AudioReader(put("x.mp3", piped), 22050).declared_samples(), whole.numel() * 0.9);
  for (const auto& [bytes, copies] :
       {std::pair{piped, 1}, {mp3 + mp3, 2}, {piped + mp3 + piped, 3}}) {
    const at::Tensor read = read_sound(put("x.mp3", bytes));
    EXPECT_NEAR(read.numel(), whole.numel() * copies + 1500 * copies, 1500 * copies);
    EXPECT_NEAR((read.square().sum() / whole.square().sum()).item<double>(), copies, 0.01);
    EXPECT_FALSE(is_cut(folder / "x.mp3"));
  }
  EXPECT_TRUE(is_cut(put("x.mp3", mp3.substr(0, mp3.size() / 2))));
  const std::string other = contents(put_sound("b.mp3", chord(1, 44100), 44100, kMp3Format));
  EXPECT_THAT(usage_error([&] { read_sound(put("x.mp3", mp3 + other)); }),
              HasSubstr("change partway"));
}

TEST_F(Recordings, WhatCannotBeReadInAFolderIsNamed) {
  const std::string binary("\0\0\0 ftyp", 8);
  for (const char* name : {"a.mp4", "b.webm", "c.pt", "d.xyz", "e.npy"})
    put(fs::path("clips") / name, binary);
  put("clips/0.lab", "a transcript");
  const std::string trained = succeed("train" + kQuick + "--steps 1 --out run").errors;
  const Outcome spoken = run("synthesize --device cpu --checkpoint run --input clips --out new");
  EXPECT_EQ(spoken.status, 2);
  for (const std::string& errors : {trained, spoken.errors}) {
    for (const char* part :
         {"a.mp4", "b.webm", "c.pt", "d.xyz", "e.npy", "ffmpeg", "lockstep-convert"})
      EXPECT_THAT(errors, HasSubstr(part));
    EXPECT_THAT(errors, Not(HasSubstr("0.lab")));
  }
  put("clips/0.webm", binary);
  EXPECT_THAT(list_clips(put("clips/list.txt", "0")).names, ElementsAre("0.wav"));
}

TEST_F(Recordings, UnscaledFloatsAreNamed) {
  const auto loud = put_sound("loud.wav", chord(1) * 32768, 22050, SF_FORMAT_WAV | SF_FORMAT_FLOAT);
  EXPECT_THAT(usage_error([&] { open_recording(loud, test_models()[1]); }),
              HasSubstr("far above full scale"));
}

TEST_F(Recordings, TooLongAnInputIsRefusedFromItsHeader) {
  // Decoding would stop at the first sample, with another message.
  const auto path =
      put_sound("long.wav", at::full({1}, NAN), 4000, SF_FORMAT_WAV | SF_FORMAT_FLOAT);
  const uint32_t bytes = 25 * 3600 * 4000 * 4;
  const auto header = static_cast<uint32_t>(fs::file_size(path) - 4);
  put("long.wav", with_sizes(contents(path), header - 8 + bytes, bytes));
  fs::resize_file(path, header + bytes);
  EXPECT_THAT(usage_error([&] { open_recording(path, {}); }), HasSubstr("it lasts 25 hours"));
  EXPECT_THAT(usage_error([&] { check_input_length(14.0 * 3600 * 44100, 44100); }),
              HasSubstr("13.5 hours"));
}

TEST_F(Recordings, NamesThatAreNotUtf8TrainResumeAndLeaveValidFiles) {
  for (int n = 0; n < 9; ++n) {
    fs::rename(folder / c10::str("clips/", n, ".wav"),
               folder / c10::str("clips/\xE9t\xE9", n, ".wav"));
  }
  fs::rename(folder / "clips", folder / "caf\xE9");
  succeed("train" + kQuick + "--data caf\xE9 --steps 1 --out \xE0", 2);
  succeed("train --device cpu --resume --steps 2 --out \xE0", 2);
  succeed("train --device cpu --config \xE0/settings.json --init-from \xE0 --out again");
  for (const char* name : {"\xE0/report.html", "again/report.html", "again/settings.json"}) {
    const std::string text = contents(folder / name);
    EXPECT_EQ(text.find_first_of("\xE0\xE9"), std::string::npos) << name;
  }
  EXPECT_THAT(contents(folder / "again/report.html"), HasSubstr("caf\uFFFD"));
}

}  // namespace
}  // namespace lockstep::vocoder
