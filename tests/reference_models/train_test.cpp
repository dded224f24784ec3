#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>

#include <numeric>

#include "checks.h"
#include "data/corpus.h"
#include "process.h"
#include "saved_model.h"

namespace lockstep::vocoder {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;
using Train = Program;

TEST_F(Train, LearnsRealSpeechOnTwoRanksInMixedPrecision) {
  REQUIRE_TEST_DATA(data);
  succeed(
      c10::str("train --data ", data / "ljspeech",
               " --device cpu --preset tiny --batch-size 4 --opt-level O2 --steps 200 --out run"),
      2);
  const auto losses = column("run/metrics.jsonl", "loss");
  ASSERT_EQ(losses.size(), 200);
  EXPECT_LT(std::accumulate(losses.end() - 20, losses.end(), 0.0) / 20, -1.8);
  const auto distances = column("run/validation.jsonl", "mel_distance");
  EXPECT_LT(distances.back(), distances.front() * 0.7);
}

TEST_F(Train, AnyDivisionOfTheBatchGivesTheOneDeviceResult) {
  const auto train = [&](const std::string& name, const std::string& options, int ranks) {
    succeed("train" + kQuick + "--steps 10 --held-out 2 --out " + name + " " + options, ranks);
    auto losses = column(name + "/metrics.jsonl", "loss");
    EXPECT_EQ(losses.size(), 10);
    losses.push_back(column(name + "/validation.jsonl", "loss").at(0));
    return losses;
  };
  const auto alone = train("a", "--batch-size 5 --workers 0", 1);
  EXPECT_THAT(train("b", "--batch-size 5 --accumulate 2", 2), Pointwise(DoubleNear(1e-4), alone));
  EXPECT_THAT(train("c", "--batch-size 5 --workers 3 --shard-optimizer", 3),
              Pointwise(DoubleNear(1e-4), alone));
  EXPECT_THAT(train("f", "--batch-size 5 --accumulate 2 --shard-gradients --recompute", 2),
              Pointwise(DoubleNear(1e-4), alone));
  // The third rank never gets an example.
  EXPECT_THAT(train("d", "--batch-size 2", 3),
              Pointwise(DoubleNear(1e-4), train("e", "--batch-size 2", 1)));
}

TEST_F(Train, OtherRulesAndCompactStateLearnAndResumeExactly) {
  for (const std::string options :
       {"--optimizer lamb --lr 0.01 --compact-moments", "--optimizer rmsprop --lr 3e-4"}) {
    const std::string train = "train --data clips --device cpu --width 32 --mels 8 --frames 2" +
                              kFloWaveNet +
                              "--validation-frames 16 --opt-level O2 --compact-masters " + options;
    succeed(train + " --steps 30 --out whole --overwrite", 2);
    succeed(train + " --steps 10 --out parts --overwrite --shard-optimizer", 2);
    succeed("train --resume --device cpu --steps 30 --out parts", 2);
    const auto losses = column("whole/metrics.jsonl", "loss");
    EXPECT_LT(std::accumulate(losses.end() - 10, losses.end(), 1.0),
              std::accumulate(losses.begin(), losses.begin() + 10, 0.0))
        << options;
    EXPECT_EQ(last_weights("parts"), last_weights("whole")) << options;
  }
  EXPECT_THAT(run("train --compact-masters --device cpu --out none").errors,
              HasSubstr("--opt-level O2"));
  EXPECT_THAT(run("train --compact-moments --optimizer adagrad --out none").errors,
              HasSubstr("adam or lamb"));
}

TEST_F(Train, RanksWithOtherSettingsOrClipsDoNotTrainTogether) {
  fs::copy(folder / "clips", folder / "clips0");
  fs::copy(folder / "clips", folder / "clips1");
  const auto train = [&](const std::string& options) {
    put("rank.sh", command("train" + kQuick + "--steps 1 --out run " + options));
    return Process(folder, "'" LOCKSTEP_RUN "' -n 2 -- sh rank.sh").wait();
  };
  const auto expect_refused = [&](const std::string& options, const std::string& cause) {
    const Outcome outcome = train(options);
    EXPECT_EQ(outcome.status, 2) << outcome;
    EXPECT_THAT(outcome.errors, HasSubstr(cause));
  };
  expect_refused("--seed $RANK", "rank 0 has --seed 0, but rank 1 has --seed 1");
  expect_refused("--warmup 1$RANK", "rank 1 has --warmup 11");
  fs::rename(folder / "clips1/8.wav", folder / "8.wav");
  expect_refused("--data clips$RANK", "rank 1");
  fs::rename(folder / "8.wav", folder / "clips1/8.wav");
  EXPECT_EQ(train("--data clips$RANK --workers $RANK").status, 0);
}

TEST_F(Train, FollowsTheScheduleAndKeepsTheBestAndTheAverage) {
  // At this rate the loss jumps about, so the best checkpoint is not simply the last.
  put("my.json", R"({"lr": 0.08, "warmup": 2, "lr_decay_every": 3, "lr_decay": 0.9, "steps": 99})");
  succeed("train" + kQuick +
              "--config my.json --steps 8 --held-out 3 --validate-every 1 --keep 1"
              " --average-decay 0.5 --out run",
          2);
  EXPECT_THAT(column("run/metrics.jsonl", "lr"),
              Pointwise(DoubleNear(1e-9), {0.04, 0.08, 0.08, 0.072, 0.072, 0.072, 0.0648, 0.0648}));

  // The exported weights, scored here over all held-out samples, give the logged losses.
  const auto score = [&](const std::string& choice) {
    succeed("export --checkpoint run --out weights.safetensors " + choice);
    const auto model =
        load_model({folder / "weights.safetensors"}, [](const std::string&) {}).model;
    const Corpus corpus({.data = folder / "clips", .frames = 2, .held_out = 3}, model->config(),
                        {});
    double sum = 0;
    double frames = 0;
    for (size_t n = 0; n < 3; ++n) {
      const auto [audio, mel] = *corpus.held_out_example(n, 16);
      sum += model->loss(audio.unsqueeze(0), mel.unsqueeze(0)).item<double>() * mel.size(1);
      frames += mel.size(1);
    }
    return sum / frames;
  };
  const auto losses = column("run/validation.jsonl", "loss");
  const double best = std::ranges::min(losses);
  ASSERT_LT(best, losses.back() - 1e-3);
  EXPECT_NEAR(score(""), losses.back(), 1e-5);
  EXPECT_NEAR(score("--best"), best, 1e-5);
  const double average = column("run/validation.jsonl", "average_loss").back();
  EXPECT_NEAR(score("--average"), average, 1e-5);
  EXPECT_GT(std::abs(average - losses.back()), 1e-3);
  EXPECT_EQ(list_saved(folder / "run/checkpoints").size(), 2);

  succeed("train --device cpu --config run/settings.json --out again", 2);
  EXPECT_EQ(contents(folder / "again/metrics.jsonl"), contents(folder / "run/metrics.jsonl"));
}

TEST_F(Train, NamesEachUnusableClipOnceAndShowsNamesAsText) {
  put("clips/a.wav", "");
  put_sound("clips/b.wav", at::zeros({9000}));
  for (int n = 0; n < 9; ++n) {
    fs::rename(folder / c10::str("clips/", n, ".wav"),
               folder / c10::str("clips/<script>'&", n, ".wav"));
  }
  const Outcome outcome = succeed("train" + kQuick + "--steps 2 --out run", 2);
  EXPECT_THAT(outcome.errors, HasSubstr("a.wav: the file is empty"));
  EXPECT_THAT(outcome.errors, HasSubstr("b.wav: it is silent"));
  EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 2) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("8 for training and 1 held out; 2 skipped"));
  EXPECT_THAT(outcome.out, HasSubstr("step 2/2  loss "));
  EXPECT_THAT(outcome.out, Not(HasSubstr("\r")));

  const std::string report = contents(folder / "run/report.html");
  EXPECT_THAT(report, HasSubstr("&#60;script&#62;&#39;&#38;"));
  EXPECT_THAT(report, HasSubstr("src='data:audio/wav;base64,UklGR"));
  EXPECT_THAT(report, Not(::testing::ContainsRegex("<script|http|src='[^d]")));
}

TEST_F(Train, WeightsSynthesiseTheSameFromARunACheckpointOrAFile) {
  for (const std::string& model : {kFloWaveNet, kWaveGlow}) {
    succeed(
        c10::str("train", kSmallInput, model, "--steps 3 --opt-level O2 --overwrite --out run"));
    succeed("export --checkpoint run/checkpoints/step-00000003 --out plain.safetensors");
    StateDict wrapped;
    for (const auto& [name, tensor] : read_safetensors(folder / "plain.safetensors").tensors) {
      EXPECT_EQ(tensor.scalar_type(), at::kFloat) << name;
      wrapped.tensors["module." + name] = tensor;
    }
    write_safetensors(folder / "wrapped.safetensors", wrapped);
    const std::string synthesize =
        "synthesize --device cpu --input clips/8.wav --seed 4 --checkpoint ";
    EXPECT_THAT(succeed(synthesize + "run --out a.wav").out, HasSubstr("real-time factor"));
    succeed(synthesize + "wrapped.safetensors --out new/b.wav");
    EXPECT_EQ(read_sound(folder / "a.wav").numel(), read_sound(folder / "clips/8.wav").numel());
    EXPECT_TRUE(contents(folder / "a.wav") == contents(folder / "new/b.wav"));
  }
}

TEST_F(Train, BadUsageGetsOneMessageAndStatusTwoAndLosesNothing) {
  succeed("train" + kQuick + "--steps 1 --out run");
  const std::string before =
      contents(folder / "run/metrics.jsonl") + contents(folder / "run/settings.json");
  struct Case {
    std::string arguments, message;
    int ranks = 1;
  };
  for (const Case& bad : std::vector<Case>{
           {"", "A command"},
           {"train", "--out is required"},
           {"train --out new --stpes 3", "--stpes"},
           {"train --out new --opt-level O7", "choose O0, O1, O2, O3", 2},
           {"train --out new --data absent", "No such file", 2},
           {"train --out clips/0.wav/run", "cannot write in"},
           {"train --out run", "already holds a run", 2},
           {"train --out run --overwrite --data absent", "No such file"},
           {"train --out run --resume --lr 0.5", "the run was started with 0.001"},
           {"train --out run --resume --overwrite", "not both"},
           {"compare --ranks 2 --data absent", "No such file"},
           {"verify clips/0.wav", "0.wav"},
           {"synthesize --checkpoint clips --input clips/0.wav --out o.wav", "no checkpoint"},
           {"synthesize --checkpoint run --input run/settings.json --out o.wav", "not readable"},
           {"synthesize --checkpoint run --input clips/0.wav --out clips/0.wav", "would replace"},
           {"export --checkpoint run --average --out w", "--average-decay"}}) {
    const Outcome outcome = run(bad.arguments, bad.ranks);
    EXPECT_EQ(outcome.status, 2) << bad.arguments << '\n' << outcome;
    EXPECT_THAT(outcome.errors, HasSubstr(bad.message));
    EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 1) << outcome;
  }
  EXPECT_FALSE(fs::exists(folder / "new"));
  EXPECT_EQ(contents(folder / "run/metrics.jsonl") + contents(folder / "run/settings.json"),
            before);
}

}  // namespace
}  // namespace lockstep::vocoder
