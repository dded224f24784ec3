// lockstep-vocoder on simulated GPUs, with the options that a user would give.

#include "process.h"
#include "simulator/control.h"

namespace lockstep::vocoder {
namespace {

class OnGpus : public Program {
 protected:
  void SetUp() override {
    Program::SetUp();
    if (!simulator::is_active()) GTEST_SKIP() << "needs lockstep-simulate";
  }

  /// With these variables, such as "A=1 B=2".
  Outcome run_with(const std::string& variables, const std::string& arguments, int ranks) const {
    return Process(folder, "env " + variables + " " + command(arguments, c10::str("-n ", ranks)))
        .wait();
  }
};

const std::string kFewFrames = " --mels 8 --frames 2 --batch-size 2 ";
const std::string kNarrow = kFewFrames + kFloWaveNet + "--data clips --width 8 --flows 1 ";
const std::string kNoOutputs = " --held-out 0 --sample-every 0 ";

TEST_F(OnGpus, RealSpeechTrainsInHalfPrecisionFromGraphsResumesAndSynthesises) {
  REQUIRE_TEST_DATA(data);
  const std::string train = c10::str("train --data ", data / "ljspeech",
                                     " --batch-size 2 --held-out 1 --validation-frames 8 ");
  const Outcome whole = succeed(train + "--steps 9 --out whole", 2);
  EXPECT_THAT(whole.out, HasSubstr("O2 bf16, batch 2 over 2 ranks on CUDA"));
  EXPECT_THAT(whole.out, HasSubstr("6 passes on rank 0 were replays"));
  EXPECT_EQ(whole.errors, "");
  const auto losses = column("whole/metrics.jsonl", "loss");
  EXPECT_LT(losses.at(8), losses[0]);

  succeed(train + "--steps 4 --out parts", 2);
  EXPECT_THAT(succeed("train --resume --steps 9 --out parts", 2).out, HasSubstr("2 passes"));
  EXPECT_EQ(column("parts/metrics.jsonl", "loss"), losses);
  EXPECT_TRUE(last_weights("parts") == last_weights("whole"));

  succeed("synthesize --checkpoint parts --input clips/8.wav --out gpu.wav --temperature 0");
  succeed(
      "synthesize --checkpoint parts --input clips/8.wav --out cpu.wav --temperature 0 --device "
      "cpu");
  EXPECT_GT(read_sound(folder / "gpu.wav").abs().max().item<float>(), 0);
  EXPECT_TRUE(read_sound(folder / "gpu.wav").allclose(read_sound(folder / "cpu.wav"), 0, 1e-3));
}

TEST_F(OnGpus, RecomputationChangesNoBitOfAGraphAndAShortageNamesIt) {
  const std::string train = "train " + kNarrow + kNoOutputs + "--steps 5 ";
  succeed(train + "--out kept", 2);
  EXPECT_THAT(succeed(train + "--recompute --out again", 2).out, HasSubstr("were replays"));
  EXPECT_TRUE(last_weights("again") == last_weights("kept"));
  EXPECT_EQ(succeed(train + "--shard-gradients --out parts", 2).errors, "");

  const std::string small = std::string(simulator::kMemoryMebibytes.variable) + "=4";
  const Outcome outcome = run_with(small, "train --data clips --preset small --out large", 1);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.errors, HasSubstr("out of memory. To train in less, give --recompute"));
}

TEST_F(OnGpus, ComparePassesForBothModels) {
  for (const auto& [model, ranks] : {std::pair{kFloWaveNet, 2}, {kWaveGlow, 3}}) {
    const Outcome outcome = succeed(
        c10::str("compare --data clips --mels 8 --frames 2 --batch-size 3 --steps 6 --ranks ",
                 ranks, model));
    EXPECT_THAT(outcome.out, HasSubstr("O2 bf16"));
    EXPECT_THAT(outcome.out, HasSubstr("PASSED"));
  }
}

TEST_F(OnGpus, SharesGiveTheBitsOfOneGpuFromGraphs) {
  EXPECT_THAT(succeed("compare " + kNarrow + "--steps 5 --ranks 2 --shares 2").out,
              HasSubstr("PASSED"));
}

TEST_F(OnGpus, AnOlderGpuTakesFp16AndOptionsUndoTheDefaults) {
  const std::string train = "train --overwrite --out run --steps 4" + kNarrow + kNoOutputs;
  const Outcome older = run_with(c10::str(simulator::kCapability.variable, "=75"), train, 1);
  EXPECT_THAT(older.out, HasSubstr("O2 fp16")) << older;
  EXPECT_THAT(older.out, HasSubstr("were replays"));
  const Outcome plain = succeed(train + "--opt-level O0 --capture=false");
  EXPECT_THAT(plain.out, HasSubstr("O0 fp32"));
  EXPECT_THAT(plain.out, Not(HasSubstr("replays")));
}

TEST_F(OnGpus, ARunFromTheCpuKeepsItsSettings) {
  EXPECT_THAT(succeed("train --out run --steps 1 --device cpu" + kNarrow + kNoOutputs).out,
              HasSubstr("O0 fp32"));
  const Outcome resumed = succeed("train --out run --resume --steps 6");
  EXPECT_THAT(resumed.out, HasSubstr("O0 fp32, batch 2 over 1 rank on CUDA"));
  EXPECT_THAT(resumed.out, Not(HasSubstr("replays")));
}

TEST_F(OnGpus, RanksShareOneOnlyIfAsked) {
  const std::string train = "train --overwrite --out run --steps 1" + kNarrow + kNoOutputs;
  for (const std::string& one_gpu :
       {c10::str(simulator::kGpus.variable, "=1"), std::string("CUDA_VISIBLE_DEVICES=1")}) {
    const Outcome refused = run_with(one_gpu, train, 2);
    EXPECT_NE(refused.status, 0);
    EXPECT_THAT(refused.errors, HasSubstr("--share-gpus"));
  }
  const Outcome shared = run_with("CUDA_VISIBLE_DEVICES=1", train + "--share-gpus", 2);
  EXPECT_EQ(shared.status, 0) << shared;
  EXPECT_THAT(shared.errors, HasSubstr("2 ranks share 1 GPU"));

  // Each of these sees one GPU, which is its own.
  put("own.sh", "CUDA_VISIBLE_DEVICES=$RANK exec \"$@\"");
  const Outcome apart =
      Process(folder, "'" LOCKSTEP_RUN "' -n 2 -- sh own.sh " + command(train)).wait();
  EXPECT_EQ(apart.status, 0) << apart;
  EXPECT_EQ(apart.errors, "");
}

}  // namespace
}  // namespace lockstep::vocoder
