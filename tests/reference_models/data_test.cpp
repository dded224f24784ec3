#include "checks.h"
#include "data/audio_file.h"
#include "data/corpus.h"
#include "data/generated_speech.h"
#include "fixtures.h"
#include "output/sound_writer.h"

namespace lockstep::vocoder {
namespace {

using reference_models::MelFeatures;

using AudioFiles = InFolder;

TEST_F(AudioFiles, TheSameSoundGivesTheSameFeatures) {
  struct Form {
    const char* name;
    int format, rate, channels;
    double decibels;
  };
  const MelFeatures features({});
  const auto expected = features(chord(1)).mel;
  // Quantisation and lossy codecs fill the empty bands, so only those with signal are compared.
  const auto audible = expected > 0.7;
  for (const Form& form : {Form{"a.wav", SF_FORMAT_WAV | SF_FORMAT_PCM_U8, 22050, 1, 0.3},
                           {"b.WAV", SF_FORMAT_WAV | SF_FORMAT_PCM_16, 8000, 1, 0.02},
                           {"c.Wav", SF_FORMAT_WAVEX | SF_FORMAT_PCM_24, 96000, 6, 0.02},
                           {"d.wav", SF_FORMAT_WAV | SF_FORMAT_PCM_32, 16000, 2, 0.02},
                           {"e.wav", SF_FORMAT_WAV | SF_FORMAT_FLOAT, 44100, 2, 0.02},
                           {"f.wav", SF_FORMAT_WAV | SF_FORMAT_DOUBLE, 22050, 1, 1e-4},
                           {"g.wav", SF_FORMAT_WAV | SF_FORMAT_ULAW, 22050, 1, 0.3},
                           {"h.FLAC", SF_FORMAT_FLAC | SF_FORMAT_PCM_24, 48000, 2, 0.02},
                           {"i.ogg", SF_FORMAT_OGG | SF_FORMAT_VORBIS, 44100, 2, 0.7},
                           {"j.Mp3", kMp3Format, 44100, 2, 0.7}}) {
    SF_INFO info{0, form.rate, form.channels, form.format, 0, 0};
    if (form.format == kMp3Format && sf_format_check(&info) == 0) continue;
    // The sound is in the last channel alone.
    const auto channels =
        at::constant_pad_nd(chord(1, form.rate).unsqueeze(1), {form.channels - 1, 0});
    const auto path = put_sound(form.name, channels, form.rate, form.format);
    EXPECT_TRUE(has_audio_extension(form.name));
    const auto sound = read_sound(path);
    ASSERT_EQ(sound.numel(), 22050) << form.name;
    EXPECT_EQ(AudioReader(path, 22050).declared_samples(), 22050) << form.name;
    const auto difference = (features(sound).mel - expected).abs().masked_select(audible);
    EXPECT_LT(difference.mean().item<double>() * features.decibels_per_unit(), form.decibels)
        << form.name;
  }
}

TEST_F(AudioFiles, WritingClipsAndLeavesNothingUnlessFinished) {
  const std::vector<float> samples{0.5F, 3, -3};
  SoundWriter(folder / "dropped.wav", 22050).write(samples);
  EXPECT_TRUE(fs::is_empty(folder));
  SoundWriter writer(folder / "out.wav", 22050);
  writer.write(samples);
  writer.finish();
  EXPECT_TRUE(read_sound(folder / "out.wav").allclose(at::tensor({0.5F, 1.F, -1.F}), 1e-4));
}

using ClipLists = InFolder;

TEST_F(ClipLists, AFolderIsSearchedInDepthAndOnce) {
  for (const char* name : {"b.WAV", "deep/er/a.flac", "notes.txt", "._b.wav"}) {
    put(name, "");
  }
  fs::create_directory_symlink(folder, folder / "deep/loop");
  EXPECT_THAT(list_clips(folder).names, ElementsAre("b.WAV", "deep/er/a.flac"));
  EXPECT_THAT(usage_error([&] { list_clips(folder / "absent"); }), HasSubstr("No such file"));
  fs::create_directory(folder / "bare");
  EXPECT_THAT(usage_error([&] { list_clips(folder / "bare"); }), HasSubstr("no audio"));
}

TEST_F(ClipLists, NoRunsSamplesAreTakenForData) {
  for (const char* name :
       {"a/held-out.txt", "a/mine.wav", "a/samples/mine.wav", "a/samples/recording.wav",
        "a/samples/step-00000001.wav", "a/x/step-1.wav", "b/samples/recording.wav"}) {
    put(name, "");
  }
  EXPECT_THAT(list_clips(folder).names, ElementsAre("a/mine.wav", "a/samples/mine.wav",
                                                    "a/x/step-1.wav", "b/samples/recording.wav"));
  EXPECT_THAT(list_clips(folder / "a/samples").names, ElementsAre("mine.wav"));
}

TEST_F(ClipLists, AnLjSpeechTreeFollowsItsMetadata) {
  for (const char* name : {"wavs/LJ-1.wav", "wavs/LJ-2.1.Flac", "wavs/unlisted.wav"}) put(name, "");
  put("metadata.csv", "LJ-1|\"Unbalanced, he said|x\nLJ-2.1|b|b\nLJ-3|gone|gone\n");
  EXPECT_THAT(list_clips(folder).names, ElementsAre("wavs/LJ-1.wav", "wavs/LJ-2.1.Flac", "LJ-3"));
}

TEST_F(ClipLists, EveryWayOfWritingAListGivesTheSameClips) {
  put("lists/a/one.wav", "");
  put("lists/a/café, b.wav", "");
  std::string utf16 = "\xFF\xFE";
  for (const char c : std::string("a/one.wav\r\na/caf\xE9, b.wav")) utf16 += {c, '\0'};
  for (const std::string& text : std::vector<std::string>{
           "a/one.wav\na/café, b.wav\n",
           "\xEF\xBB\xBF"
           "a/one.wav|Hello, \"you|0\r\n\r\na/café, b.wav|Bye|1\r\n",
           "text,path\n\"Well, \"\"hi\"\"\",a/one.wav\n,\nBye,\"a/café, b.wav\"",
           "text,path\n\"Two\nlines\",a/one.wav\nBye,\"a/café, b.wav\"",
           "My corpus\n\nid\tfile\n1\t ./a/one.wav \n# 7\ta/one.wav\n2\ta/café, b.wav\n",
           "path;speaker\ra\\one.wav;1\ra\\caf\xE9, b.wav;2\r", utf16}) {
    EXPECT_THAT(list_clips(put("lists/list.txt", text)).names,
                ElementsAre("a/one.wav", "a/café, b.wav"))
        << text;
  }
}

TEST_F(ClipLists, OneRowTooManyIsRefusedBeforeAnyMoreAreLookedUp) {
  put("a.wav", "");
  std::string rows = "path\n# neither a header, a comment nor a blank line counts\n\n";
  for (size_t n = 0; n <= kMaxClips; ++n) rows += "a\n";
  EXPECT_THAT(usage_error([&] { read_file_list(put("list", rows)); }),
              HasSubstr("more than 2000000 clips"));
}

TEST_F(ClipLists, DoubtsAreVoiced) {
  put("a.wav", "");
  put("b.wav", "");
  const auto read = [&](const std::string& text) { return list_clips(put("list", text)); };
  EXPECT_THAT(read("a.wav|b.wav").notes, ElementsAre(HasSubstr("using column 1")));
  EXPECT_THAT(read("gone|x\na|y").notes, ElementsAre(HasSubstr("taken for a header")));
  EXPECT_THAT(read("gone.wav\na.wav").names, ElementsAre("gone.wav", "a.wav"));
  EXPECT_THAT(usage_error([&] { read("x/a.wav"); }), HasSubstr("relative to the list's folder"));
  EXPECT_THAT(usage_error([&] { read("\n \n"); }), HasSubstr("is empty"));
  EXPECT_THAT(usage_error([&] { read({'P', 'K', '\0'}); }), HasSubstr("not text"));
}

class Corpora : public InFolder {
 protected:
  Corpus open(CorpusOptions options = {}) {
    options.data = folder;
    return {options, {}, [this](const std::string& line) { log += line + '\n'; }};
  }
  std::string log;
};

TEST_F(Corpora, UnusableClipsAreNamedWithTheirReasons) {
  put("empty.wav", "");
  put("text.mp3", "This is not audio, whatever its name says.");
  put_sound("short.wav", chord(0.05));
  put_sound("silent.wav", at::zeros({9000}));
  put_sound("nan.wav", chord(1) / 0, 22050, SF_FORMAT_WAV | SF_FORMAT_FLOAT);
  put_sound("long.wav", at::zeros({4000 * (kMaxClipSeconds + 1)}), 4000);
  EXPECT_THAT(usage_error([&] { open(); }), HasSubstr("is usable (6 skipped"));
  for (const char* reason :
       {"empty.wav: the file is empty", "text.mp3: it is not readable",
        "short.wav: it is too short", "silent.wav: it is silent",
        "nan.wav: it holds samples that are NaN", "long.wav: it is too long"}) {
    EXPECT_THAT(log, HasSubstr(reason));
  }
  put_sound("good.wav", chord(1));
  EXPECT_THAT(open().summary(), HasSubstr("1 for training and 0 held out; 6 skipped"));
  EXPECT_THAT(usage_error([&] { open({.held_out = 1}); }), HasSubstr("leave at least one"));
}

TEST_F(Corpora, AClipFoundBadOnReadingHasTheSameStandInEveryTime) {
  put_sound("a.wav", at::zeros({9000}));
  put_sound("b.wav", chord(1));
  const Corpus corpus = open({.held_out = 0, .screen_seconds = 0, .cache_bytes = 0});
  ASSERT_EQ(corpus.training_size(), 2);
  for (const uint64_t random : {1, 2}) {
    EXPECT_TRUE(
        corpus.training_example(0, random).audio.equal(corpus.training_example(1, random).audio));
  }
  EXPECT_EQ(log, "skipping " + (folder / "a.wav").string() + ": it is silent\n");
  EXPECT_EQ(corpus.late_skips(), 1);
  fs::remove(folder / "b.wav");
  EXPECT_THAT(usage_error([&] { corpus.training_example(0, 0); }), HasSubstr("in a row"));
}

TEST_F(Corpora, AHoleThatShowsOnlyOnReadingIsNamedOnce) {
  at::manual_seed(0);
  std::string ogg = contents(
      put_sound("a.ogg", at::randn({8 * 22050}) * 0.1, 22050, SF_FORMAT_OGG | SF_FORMAT_VORBIS));
  put("a.ogg", ogg.replace(ogg.size() / 2, 9, 9, 'x'));
  for (const double seconds : {0, 1800}) {
    log.clear();
    const Corpus corpus = open({.held_out = 0, .screen_seconds = seconds, .cache_bytes = 0});
    for (const uint64_t random : {1, 2}) corpus.training_example(0, random);
    EXPECT_THAT(log, ::testing::MatchesRegex("[^\n]*a.ogg is cut short or damaged[^\n]*\n"));
  }
}

TEST_F(Corpora, NoHeldOutClipIsTrainedOn) {
  // Each clip is exactly one example long, so that examples identify clips.
  for (int n = 0; n < 6; ++n) put_sound(c10::str(n, ".wav"), chord(0.09, 22050, 100 + 20 * n));
  const Corpus corpus = open({.held_out = 2});
  std::vector<at::Tensor> all;
  for (size_t n = 0; n < corpus.training_size(); ++n)
    all.push_back(corpus.training_example(n, n).audio);
  for (size_t n = 0; n < corpus.held_out_size(); ++n)
    all.push_back(corpus.held_out_example(n, 8)->audio);
  EXPECT_EQ(all.size(), 6);
  EXPECT_EQ(std::get<0>(at::unique_dim(at::stack(all), 0)).size(0), 6);

  put_sound("0.wav", chord(0.2));
  EXPECT_NE(open({.held_out = 2}).fingerprint(), corpus.fingerprint());
}

TEST(GeneratedSpeech, IsPitchedVariedAndRepeatable) {
  EXPECT_EQ(generate_speech(3, 22050), generate_speech(3, 22050));
  std::set<int64_t> periods;
  for (int64_t index = 0; index < 8; ++index) {
    const auto frames = at::tensor(generate_speech(index, 22050)).unfold(0, 800, 800);
    const auto loudest = frames[frames.square().sum(1).argmax().item<int64_t>()];
    const auto lagged = loudest.unfold(0, 400, 1).slice(0, 70, 320);
    const auto [likeness, lag] = at::cosine_similarity(lagged, loudest.slice(0, 0, 400)).max(0);
    EXPECT_GT(likeness.item<double>(), 0.7) << index;
    periods.insert(lag.item<int64_t>());
  }
  EXPECT_GE(periods.size(), 6);
}

}  // namespace
}  // namespace lockstep::vocoder
