// Saving, stopping and resuming through the Plugin, each time in new processes.
#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>

#include "storage/written.h"
#include "trainer/runs.h"

namespace lockstep::shell_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::SizeIs;
using Checkpoints = WithTrainer;

// A command for several runs in the same processes.
std::string on_ranks(int ranks, const std::vector<std::string>& runs) {
  std::string command = "lockstep-run -n " + std::to_string(ranks) + " -- test_trainer";
  for (const std::string& one : runs) command += (&one == runs.data() ? " " : " then ") + one;
  return command + " || exit\n";
}

TEST_F(Checkpoints, S4AResumedRunIsBitwiseTheUninterruptedOne) {
  const std::vector<std::string> modes = {"level=O0 shard=0",           "level=O1 half=bf16",
                                          "level=O1 half=fp16",         "level=O2 half=bf16",
                                          "level=O2 half=fp16",         "level=O3 half=bf16",
                                          "level=O2 half=fp16 shard=1", "level=O0 shard=1"};
  std::vector<std::string> first;
  std::vector<std::string> second;
  for (size_t i = 0; i < modes.size(); ++i) {
    first.push_back(modes[i] + " noisy=1 steps=18 out=whole" + std::to_string(i));
    first.push_back("steps=7 out=parts" + std::to_string(i));
    second.push_back(modes[i] + " noisy=1 steps=18 out=parts" + std::to_string(i));
  }
  succeed(on_ranks(3, first) + on_ranks(3, second));
  for (size_t i = 0; i < modes.size(); ++i) {
    SCOPED_TRACE(modes[i]);
    const std::string whole = "whole" + std::to_string(i);
    const std::string parts = "parts" + std::to_string(i);
    expect_same_checkpoint(whole, parts, 18);
    EXPECT_EQ(text_of(parts + "/log"), text_of(whole + "/log"));
    if (modes[i].find("fp16") != std::string::npos) {
      EXPECT_THAT(text_of(whole + "/log"), AllOf(HasSubstr("skipped"), HasSubstr("applied")));
    }
  }
}

TEST_F(Checkpoints, S5MovesBetweenNumbersOfRanksShardedOrNot) {
  succeed(on_ranks(3, {"steps=4 out=a shard=1", "out=b shard=0"}) +
          on_ranks(2, {"steps=14 out=a shard=0", "out=b shard=1"}) +
          on_ranks(1, {"steps=17 out=a shard=1", "out=b shard=0"}) +
          on_ranks(3, {"steps=27 out=a", "out=b shard=1"}));
  expect_oracle_losses("a", step_range(1, 27));
  expect_oracle_losses("b", step_range(1, 27));
}

TEST_F(Checkpoints, S6KillsInTheMiddleOfSavesLoseNothing) {
  // The fault comes before the save of its step, so it recurs until that save gets through.
  const Transcript result = succeed(R"sh(
    lockstep-run -n 2 test_trainer noisy=1 out=whole
    lockstep-run -n 2 --max-restarts 4 test_trainer noisy=1 out=killed save_every=2 \
      fault=kill_saving fault_step=6 fault_starts=4)sh");
  EXPECT_THAT(result.err, HasSubstr("rank 0 was killed by SIGKILL"));
  EXPECT_THAT(result.err, ::testing::Not(HasSubstr("passing over")));
  expect_same_checkpoint("whole", "killed", 12);
}

// LOCKSTEP_SOAK_KILLS sets the length of the soak.
TEST_F(Checkpoints, S6KillsInTheMiddleOfSavesInPartsLoseNothing) {
  const char* soak = std::getenv("LOCKSTEP_SOAK_KILLS");
  const std::string job = " test_trainer noisy=1 level=O2 shard=1 steps=40 ";
  succeed("lockstep-run -n 3" + job + "out=whole");
  for (int round = 0; round < (soak != nullptr ? std::stoi(soak) : 3); ++round) {
    const Transcript result =
        succeed(c10::str("rm -rf killed; lockstep-run -n 3 --max-restarts 1", job,
                         "out=killed save_every=2 fault=kill_saving",
                         " fault_step=4 fault_starts=1 fault_rank=", round % 3,
                         " background=", round % 2, " fault_delay=", round * 331 % 6000));
    EXPECT_THAT(result.err, AllOf(HasSubstr("was killed by SIGKILL"),
                                  ::testing::Not(HasSubstr("passing over"))));
    expect_same_checkpoint("whole", "killed", 40);
    for (const auto& one : list_saved(folder / "killed")) EXPECT_NO_THROW(read_saved_weights(one));
  }
}

TEST_F(Checkpoints, ASecondRunInAFolderIsRefusedUnlessTheFirstHasFrozen) {
  const Transcript result = succeed(R"sh(
    test_trainer save_every=5 fault=idle fault_step=11 & first=$!
    trap 'kill -KILL $first' EXIT
    await test -d run/step-00000010
    test_trainer steps=1 rescue=1 && exit 1
    kill -STOP $first
    test_trainer steps=1 rescue=1)sh");
  EXPECT_THAT(result.err, HasSubstr("another run that is still alive"));
}

TEST_F(Checkpoints, S6AFullDiskFailsOnAllRanksAndKeepsTheLastGoodOne) {
  const Transcript full = run(R"sh(
    lockstep-run -n 2 sh -c 'test_trainer save_every=3 fault=full_disk fault_step=5 2>&1')sh");
  EXPECT_EQ(full.status, 1);
  EXPECT_THAT(lines_in(full.out), Contains(HasSubstr("make room")).Times(2));
  succeed(on_ranks(2, {""}));
  expect_oracle_losses("run", step_range(4, 12, step_range(1, 6)));
}

TEST_F(Checkpoints, S7ResumingPassesOverDamageAndSaysSo) {
  const Transcript result = succeed(on_ranks(2, {"steps=6 save_every=2"}) + R"sh(
    truncate -s 100 run/step-00000006/state.safetensors
    printf X | dd of=run/step-00000004/model.safetensors bs=1 seek=400 conv=notrunc status=none
    )sh" + on_ranks(2, {""}));
  EXPECT_THAT(result.err, AllOf(HasSubstr("step-00000006/state.safetensors: it is truncated"),
                                HasSubstr("step-00000004/model.safetensors: its checksum")));
  expect_oracle_losses("run", step_range(3, 12, step_range(1, 6)));
}

TEST_F(Checkpoints, S7ARefusedCheckpointChangesNothing) {
  succeed(on_ranks(2, {"steps=3 out=good", "out=wide width=8", "out=noisy width=7 noisy=1"}));
  const StateDict good = detail::read_checkpoint(folder / "good/step-00000003");
  // These two have sound files, and are found wanting only after the weights have passed.
  StateDict other_data = good;
  std::string& position = other_data.values.at("state/sampler/position");
  position.replace(position.find("size=47"), 7, "size=48");
  test::write_checkpoint(folder / "other-data", 3, other_data, {});
  StateDict bad_random = good;
  bad_random.tensors.at("random/1/cpu") = torch::zeros({3}, torch::kByte);
  test::write_checkpoint(folder / "bad-random", 3, bad_random, {});
  succeed(R"sh(cp -r good newer; 
    echo '{"format": "lockstep-checkpoint", "version": 4}' > newer/step-00000003/manifest.json)sh");

  const std::vector<std::pair<std::string, std::string>> cases = {{"wide", "hidden."},
                                                                  {"noisy", "norm."},
                                                                  {"other-data", "size=48"},
                                                                  {"newer", "newer Lockstep"},
                                                                  {"bad-random", "random state"},
                                                                  {"nowhere", "no checkpoint"}};
  std::vector<std::string> runs = {"steps=5 out=untouched"};
  for (const auto& [path, cause] : cases) runs.push_back("load=" + path + " out=after-" + path);
  const auto lines = lines_in(succeed(on_ranks(2, runs)).out);
  for (const auto& [path, cause] : cases) {
    EXPECT_THAT(lines,
                Contains(AllOf(HasSubstr("refused"), HasSubstr(path), HasSubstr(cause))).Times(2));
    expect_same_checkpoint("untouched", "after-" + path, 5);
  }
}

TEST_F(Checkpoints, S8ConvertsBetweenPrecisions) {
  succeed(on_ranks(2, {"steps=3 out=single", "level=O2 out=mixed"}) +
          on_ranks(2, {"steps=3 load=mixed out=to-single", "load=single level=O2 out=to-mixed"}));
  const auto tensors = [&](const char* path) { return read_safetensors(folder / path).tensors; };
  ASSERT_THAT(tensors("single/raw.safetensors"), SizeIs(4));
  for (const auto& [name, single] : tensors("single/raw.safetensors")) {
    EXPECT_TRUE(tensors("to-mixed/raw.safetensors").at(name).equal(single.to(torch::kBFloat16)));
    EXPECT_TRUE(tensors("to-mixed/step-00000003/model.safetensors").at(name).equal(single));
    const at::Tensor master = tensors("mixed/step-00000003/model.safetensors").at(name);
    EXPECT_TRUE(tensors("mixed/raw.safetensors").at(name).equal(master.to(torch::kBFloat16)));
    EXPECT_FALSE(master.equal(master.to(torch::kBFloat16).to(torch::kFloat))) << name;
    EXPECT_TRUE(tensors("to-single/raw.safetensors").at(name).equal(master)) << name;
  }
}

TEST_F(Checkpoints, S9OneRankAloneMayExportButNotSave) {
  succeed(on_ranks(2, {"level=O2 steps=3 fault=export_alone fault_step=3"}));
  const auto exported = read_safetensors(folder / "exported.safetensors").tensors;
  for (const auto& [name, master] :
       read_safetensors(folder / "run/step-00000003/model.safetensors").tensors) {
    EXPECT_TRUE(exported.at(name).equal(master)) << name;
  }
  for (const std::string fault : {"save_alone", "export_alone shard=1"}) {
    const Transcript result = run(on_ranks(2, {"level=O2 out=alone fault_step=3 fault=" + fault}));
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.err, AllOf(HasSubstr("rank 0"), HasSubstr("rank 1"), HasSubstr("main.cpp:"),
                                  HasSubstr(fault == "save_alone" ? "save()" : "sharded")));
    EXPECT_THAT(list_saved(folder / "alone"), SizeIs(0));
  }
}

TEST_F(Checkpoints, S10ASignalStopsAllRanksAtOneStepAfterSaving) {
  const std::string start = "lockstep-run -n 3 test_trainer steps=1000000 ";
  for (const std::string& script : {start + "& await test -s run/log; kill -TERM $!; wait $!",
                                    start + "& await test -s run/log; kill -INT $!; wait $!",
                                    start + "fault=terminate fault_rank=2 fault_step=4"}) {
    const auto ends = lines_in(succeed("rm -rf run\n" + script).out);
    const int steps = static_cast<int>(lines_in(text_of("run/log")).size());
    EXPECT_THAT(ends, AllOf(SizeIs(3), Each(::testing::EndsWith(" " + std::to_string(steps)))));
    EXPECT_EQ(list_saved(folder / "run").at(0), detail::checkpoint_path(folder / "run", steps));
  }
  succeed(on_ranks(3, {""}));
  expect_oracle_losses("run", step_range(1, 12));
}

// Made by: test_trainer level=O2 half=fp16 steps=2
TEST_F(Checkpoints, AStoredOneLoadsWholeAndTrainsOn) {
  succeed(on_ranks(1, {"load='" STORED_CHECKPOINT "' level=O2 half=fp16 steps=0 out=again",
                       "level=O0 steps=12 out=on"}));
  StateDict stored = detail::read_checkpoint(STORED_CHECKPOINT);
  // These two went by position, and are now in a list of names.
  stored.values.erase("optimizers/groups");
  stored.tensors.erase("amp/managed");
  const StateDict again = detail::read_checkpoint(folder / "again/step-00000002");
  EXPECT_THAT(again.values, ::testing::IsSupersetOf(stored.values));
  for (const auto& [name, tensor] : stored.tensors) {
    EXPECT_TRUE(again.tensors.at(name).equal(tensor)) << name;
  }
  // The first two steps were taken in fp16, whose precision is 1e-3.
  expect_oracle_losses("on", step_range(3, 12), 2e-3);
}

}  // namespace
}  // namespace lockstep::shell_test
