// Input past a limit is refused before the work that it would take, in a few lines.

#include "config_file.h"
#include "data/clip_list.h"
#include "process.h"

namespace lockstep::vocoder {
namespace {

using Limits = Program;

TEST_F(Limits, ADeepOrWideConfigIsRefusedAtItsFirstFault) {
  // None is ever closed, so a parser that read on would find another fault.
  const auto refusal = [](const std::string& text) {
    return usage_error([&] { parse_config(text, "c"); });
  };
  std::string objects;
  for (int n = 0; n < 100'000; ++n) objects += R"({"lr":)";
  EXPECT_THAT(refusal(R"({"lr": )" + std::string(200'000, '[')), HasSubstr("'lr' needs a number"));
  EXPECT_THAT(refusal(objects), HasSubstr("'lr' needs a number"));
  EXPECT_THAT(refusal(R"({"data": [{}, {})"), HasSubstr("'data' needs a number"));
  EXPECT_THAT(refusal(R"({"k0": 1, "k1": 1,)"), HasSubstr("unknown setting 'k0'"));
  EXPECT_THAT(refusal(std::string(200'000, '[')), HasSubstr("has no settings"));
  put("c.json", R"({"lr": ")" + std::string(900'000, 'x') + "\"}");
  EXPECT_LT(run("train --config c.json --out run").errors.size(), 10'000);
}

TEST_F(Limits, AListOfLongRowsOrOfMissingClipsIsRefusedOrSummedUp) {
  const auto refusal = [&](const std::string& text) {
    return usage_error([&] { list_clips(put("list", text)); });
  };
  EXPECT_THAT(refusal(std::string(20 << 20, 'a')), HasSubstr("limit is 65536"));
  const auto list = [](int missing) {
    std::string rows = "clips/7.wav\nclips/8.wav\n";
    for (int n = 0; n < missing; ++n) rows += c10::str("gone", n, ".wav\n");
    return rows;
  };
  EXPECT_THAT(refusal(list(200'000)), HasSubstr("up to line 10003"));
  put("list", list(5000));
  const Outcome outcome = succeed("train" + kQuick + "--data list --steps 1 --out run");
  EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 101);
  EXPECT_THAT(outcome.out, HasSubstr("5000 skipped"));
  EXPECT_EQ(std::ranges::count(contents(folder / "run/skipped.txt"), '\n'), 5000);
}

TEST_F(Limits, AModelThatIsTooLargeIsNeverBuilt) {
  expect_refused("train --device cpu --width 4096 --out run", "the limit is 2000 million");
  const Outcome outcome =
      Process(folder, "bash -c \"ulimit -d 4000000; " +
                          command("train --device cpu --width 3000 --out run") + "\"")
          .wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.errors, HasSubstr("more memory than is free"));

  expect_refused("train --device cpu --batch-size 65536 --frames 8192 --out run",
                 "a lower --batch-size");

  const auto estimate = [](Architecture architecture) {
    return static_cast<double>(ModelConfig::preset(architecture, "paper").parameters());
  };
  EXPECT_NEAR(estimate(Architecture::FloWaveNet) / 182'644'788, 0.99, 0.01);
  EXPECT_NEAR(estimate(Architecture::WaveGlow) / 87'879'272, 0.99, 0.01);
}

}  // namespace
}  // namespace lockstep::vocoder
