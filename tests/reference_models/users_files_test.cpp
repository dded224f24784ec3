// What the commands may replace, what they leave behind, and how they show names.

#include <csignal>

#include "output/console.h"
#include "output/sound_writer.h"
#include "process.h"
#include "saved_model.h"

namespace lockstep::vocoder {
namespace {

class UsersFiles : public Program {
 protected:
  void SetUp() override {
    Program::SetUp();
    export_model({lively_model(test_models()[1]), {}, {}}, folder / "w");
  }

  const std::string synthesize = "synthesize --device cpu --checkpoint w --temperature 0.1 ";
};

TEST_F(UsersFiles, OnlyOurOwnResultsAreReplacedUnasked) {
  const std::string recording = contents(put_sound("out/8.wav", chord(0.3)));
  for (const std::string& arguments :
       {synthesize + "--input clips --out out", synthesize + "--input clips/0.wav --out out/8.wav",
        std::string("export --checkpoint w --out out/8.wav")}) {
    expect_refused(arguments, "8.wav exists");
  }
  EXPECT_TRUE(contents(folder / "out/8.wav") == recording);
  EXPECT_FALSE(fs::exists(folder / "out/0.wav"));

  succeed(synthesize + "--input clips --out out --overwrite");
  const std::string first = contents(folder / "out/8.wav");
  succeed(synthesize + "--input clips --out out --seed 1");
  EXPECT_FALSE(contents(folder / "out/8.wav") == first);
  std::string edited = first;
  edited[edited.size() - 9] ^= 1;
  EXPECT_FALSE(is_our_sound(put("edited.wav", edited)));

  put("mine.npy", "predicted");
  expect_refused("mel --input clips/0.wav --out mine.npy", "mine.npy exists");
  for (int again = 0; again < 2; ++again) succeed("export --checkpoint w --out exported");
  succeed("train" + kQuick + "--steps 1 --out run");
  put("kept", last_weights("run"));
  expect_refused("export --checkpoint w --out kept", "kept exists");
  put("comparison.html", "mine");
  expect_refused("compare --ranks 1 --device cpu --out .", "comparison.html exists");
}

TEST_F(UsersFiles, ARunReplacesNoneInAFolderThatIsNotARun) {
  for (const char* name : {"settings.json", "validation.jsonl", "samples/recording.wav"}) {
    fs::remove_all(folder / "mine");
    put(fs::path("mine") / name, "precious");
    expect_refused("train" + kQuick + "--steps 1 --resume --out mine", name);
    EXPECT_EQ(contents(folder / "mine" / name), "precious");
  }
}

TEST_F(UsersFiles, AResultHasTheFormatThatItsNameSays) {
  for (const char* name : {"a.wav", "a.FLAC", "a.FLAC"})
    succeed(synthesize + "--input clips/8.wav --out " + name);
  EXPECT_THAT(contents(folder / "a.FLAC"), ::testing::StartsWith("fLaC"));
  EXPECT_LT(
      (read_sound(folder / "a.FLAC") - read_sound(folder / "a.wav")).abs().max().item<double>(),
      1.5 / 32768);
  expect_refused(synthesize + "--input clips/8.wav --out a.mp2", ".wav or .flac");
  expect_refused("mel --input clips/8.wav --out m.wav", "ends in .npy");
}

TEST_F(UsersFiles, AStoppedSynthesisLeavesNothing) {
  put_npy("long.npy", at::randn({8, 200'000}) - 5);
  for (const int signal : {SIGTERM, SIGKILL}) {
    fs::remove_all(folder / "out");
    Process going(folder, command(synthesize + "--input long.npy --out out/a.wav"));
    ASSERT_TRUE(going.wait_until([&] { return fs::exists(folder / "out"); })) << going.wait();
    going.wait_until([watch = Stopwatch()] { return watch.seconds() > 0.2; });
    going.signal(signal);
    EXPECT_EQ(going.wait().status, -signal);
    EXPECT_TRUE(fs::is_empty(folder / "out"));
  }
}

TEST_F(UsersFiles, ALineBreakInANameStaysInItsLine) {
  for (int n = 0; n < 9; ++n) {
    fs::rename(folder / c10::str("clips/", n, ".wav"),
               folder / c10::str("clips/\"", n, "\nfinished.wav"));
  }
  put("clips/bad\nfinished\u2028.wav", "");
  const Outcome trained = succeed("train" + kQuick + "--steps 1 --held-out 2 --out run");
  EXPECT_EQ(trained.errors, c10::str("skipping ", folder.string(),
                                     "/clips/bad\\nfinished?.wav: the file is empty\n"));
  EXPECT_THAT(contents(folder / "run/held-out.txt"),
              ::testing::MatchesRegex(R"(("/[^"]*/\\"[0-8]\\nfinished.wav")"
                                      "\n){2}"));
  const Outcome spoken = run(synthesize + "--input clips --out new");
  EXPECT_THAT(spoken.out + spoken.errors, Not(HasSubstr("\nfinished")));
}

}  // namespace
}  // namespace lockstep::vocoder
