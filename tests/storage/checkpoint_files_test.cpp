#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <torch/types.h>
#include <unistd.h>

#include "scratch.h"
#include "written.h"

namespace lockstep::storage_test {
namespace {

using detail::is_checkpoint;
using detail::read_checkpoint;
using test::write_checkpoint;
using ::testing::AllOf;
using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using CheckpointFiles = InScratch;

StateDict state_marked(int mark) {
  return {{{"model/layer.weight", at::full({2, 3}, mark, at::kBFloat16)},
           {"moments/layer.weight", at::full({2, 3}, mark, at::kFloat)}},
          {{"mark", std::to_string(mark)}}};
}

int mark_in(const fs::path& checkpoint) {
  const StateDict state = read_checkpoint(checkpoint);
  const int mark = std::stoi(state.values.at("mark"));
  EXPECT_EQ(state.tensors.size(), 2);
  for (const auto& [name, tensor] : state_marked(mark).tensors) {
    EXPECT_TRUE(state.tensors.at(name).equal(tensor)) << name;
  }
  return mark;
}

TEST_F(CheckpointFiles, RoundTripWithWeightsUnderTheirOwnNames) {
  const fs::path root = folder / "new/run/";
  EXPECT_TRUE(list_saved(root).empty());
  const fs::path path = write_checkpoint(root, 123, state_marked(5), {.metric = 0.1});
  EXPECT_EQ(path, root / "step-00000123");
  EXPECT_EQ(mark_in(path), 5);
  EXPECT_THAT(bytes_in(path / "manifest.json"),
              AllOf(HasSubstr("\"step\": 123"), HasSubstr("\"metric\": 0.1")));
  EXPECT_TRUE(read_safetensors(path / "model.safetensors").tensors.contains("layer.weight"));
  EXPECT_FALSE(is_checkpoint(root));
  fs::copy(path, folder / "renamed");
  EXPECT_TRUE(is_checkpoint(folder / "renamed"));

  const fs::path narrow = write_checkpoint(root, 99'999'999, state_marked(7), {});
  const fs::path wide = write_checkpoint(root, 100'000'000, state_marked(6), {});
  EXPECT_THAT(list_saved(root), ElementsAre(wide, narrow, path));
}

TEST_F(CheckpointFiles, TheStoredVersionOneStillLoadsAndHasTheTensorFilesThatWeWrite) {
  const fs::path stored = STORAGE_TEST_DIR "/version-1";
  const fs::path fresh = write_checkpoint(folder, 7, state_marked(3), {.metric = -1.5});
  for (const char* name : {"model.safetensors", "state.safetensors"}) {
    EXPECT_EQ(bytes_in(fresh / name), bytes_in(stored / name)) << name;
  }
  EXPECT_EQ(mark_in(stored), 3);
}

TEST_F(CheckpointFiles, EveryAlteredByteAndEveryTruncationIsRefused) {
  const fs::path path = write_checkpoint(folder, 1, state_marked(1), {.metric = 2.0});
  for (const char* name : {"manifest.json", "model.safetensors", "state.safetensors"}) {
    const std::string original = bytes_in(path / name);
    for (size_t at = 0; at < original.size(); ++at) {
      std::string altered = original;
      altered[at] = static_cast<char>(altered[at] ^ (1 << at % 7));
      for (const std::string& bytes : {altered, original.substr(0, at)}) {
        put_bytes(path / name, bytes);
        ASSERT_THAT(refusal([&] { read_checkpoint(path); }), HasSubstr(path / name)) << at;
        ASSERT_THROW(read_checkpoint(path), detail::DamageError) << at;
      }
    }
    fs::remove(path / name);
    EXPECT_THAT(refusal([&] { read_checkpoint(path); }),
                AllOf(HasSubstr(name), HasSubstr("No such file")));
    EXPECT_TRUE(is_checkpoint(path));
    put_bytes(path / name, original);
  }
  EXPECT_EQ(mark_in(path), 1);
  put_bytes(path / "manifest.json", R"({"format": "lockstep-checkpoint", "version": 4})");
  EXPECT_THAT(refusal([&] { read_checkpoint(path); }), HasSubstr("use a newer Lockstep"));
}

TEST_F(CheckpointFiles, KeepsTheLastAndTheBest) {
  const std::vector<double> metrics = {3, 1, NAN, 2, -INFINITY, 4};
  for (int step = 0; step < 6; ++step) {
    write_checkpoint(folder, step, state_marked(step), {2, metrics[step]});
    if (step == 1) write_checkpoint(folder, step, state_marked(step), {.keep_last = 2});
  }
  EXPECT_THAT(names(), ElementsAre("step-00000001", "step-00000004", "step-00000005"));
  EXPECT_EQ(best_saved(folder), folder / "step-00000001");
  write_checkpoint(folder, 6, state_marked(6), {.keep_last = 0});
  EXPECT_EQ(names().size(), 4);
  write_checkpoint(folder, 7, state_marked(7), {1, 0.5});
  EXPECT_THAT(names(), ElementsAre("step-00000007"));
}

TEST_F(CheckpointFiles, DamagedAndAbandonedOnesDoNotDisplaceGoodOnes) {
  for (const int step : {1, 2, 8, 9}) write_checkpoint(folder, step, state_marked(step), {0, step});
  fs::resize_file(folder / "step-00000002/state.safetensors", 10);
  const detail::Descent gone_back{"again", {{"tests", 2}}};
  write_checkpoint(folder, 3, state_marked(3), {2, 0.0, gone_back});
  EXPECT_EQ(names().size(), 5);
  write_checkpoint(folder, 4, state_marked(4), {2, {}, gone_back});
  EXPECT_THAT(names(),
              ElementsAre("step-00000003", "step-00000004", "step-00000008", "step-00000009"));
  EXPECT_THAT(list_saved(folder), ElementsAre(folder / "step-00000004", folder / "step-00000003"));
  EXPECT_EQ(mark_in(folder / "step-00000009"), 9);
}

TEST_F(CheckpointFiles, DeletesNothingThatItDidNotMake) {
  fs::create_directory(folder / "step-00000001");
  put_bytes(folder / "step-00000001/model.safetensors", "theirs");
  put_bytes(write_checkpoint(folder, 2, state_marked(2), {}) / "notes.txt", "mine");
  const fs::path elsewhere = write_checkpoint(folder / "elsewhere", 3, state_marked(3), {});
  fs::create_directory_symlink(elsewhere, folder / "step-00000003");
  write_checkpoint(folder, 4, state_marked(4), {.keep_last = 1});
  EXPECT_EQ(names().size(), 5);

  for (const int step : {1, 2, 3}) {
    EXPECT_EQ(mark_in(write_checkpoint(folder, step, state_marked(9), {.keep_last = 1})), 9);
  }
  EXPECT_EQ(bytes_in(folder / "step-00000001.kept-1/model.safetensors"), "theirs");
  EXPECT_EQ(bytes_in(folder / "step-00000002.kept-1/notes.txt"), "mine");
  EXPECT_EQ(mark_in(elsewhere), 3);
}

TEST_F(CheckpointFiles, ThoseOfEarlierReleasesAreInThePastOnlyOfARunThatWentOnFromThem) {
  for (const char* root : {"own", "other"}) {
    fs::create_directory(folder / root);
    fs::copy(STORAGE_TEST_DIR "/version-1", folder / root / "step-00000007");
  }
  write_checkpoint(folder / "own", 8, state_marked(8),
                   {1, -2.0, {"new", detail::past_of(folder / "own/step-00000007")}});
  write_checkpoint(folder / "other", 8, state_marked(8), {1, -2.0});
  EXPECT_FALSE(fs::exists(folder / "own/step-00000007"));
  EXPECT_EQ(mark_in(folder / "other/step-00000007"), 3);
}

TEST_F(CheckpointFiles, OneWhoseDescentCannotBeReadStays) {
  put_bytes(write_checkpoint(folder, 1, state_marked(1)) / "descent.json", "{");
  write_checkpoint(folder, 2, state_marked(2), {.keep_last = 1});
  EXPECT_THAT(list_saved(folder), ElementsAre(folder / "step-00000002", folder / "step-00000001"));
}

TEST_F(CheckpointFiles, WhatIsReplacedKeepsItsMode) {
  const fs::path one = write_checkpoint(folder, 1, state_marked(1));
  write_safetensors(folder / "export", state_marked(1));
  const std::map<fs::path, fs::perms> modes{{one, fs::perms(0700)},
                                            {one / "model.safetensors", fs::perms(0400)},
                                            {folder / "export", fs::perms(0640)}};
  for (const auto& [path, mode] : modes) fs::permissions(path, mode);
  EXPECT_EQ(mark_in(write_checkpoint(folder, 1, state_marked(2))), 2);
  write_safetensors(folder / "export", state_marked(2));
  for (const auto& [path, mode] : modes) EXPECT_EQ(fs::status(path).permissions(), mode) << path;
}

TEST_F(CheckpointFiles, AnExportOverwritesNoPartOfOne) {
  const fs::path one = write_checkpoint(folder, 1, state_marked(1));
  fs::create_symlink(one / "state.safetensors", folder / "link");
  for (const fs::path& path : {one / "model.safetensors", one / "manifest.json", folder / "link"})
    EXPECT_THAT(refusal([&] { write_safetensors(path, state_marked(2)); }),
                HasSubstr("part of a checkpoint"));
  write_safetensors(one / "average.safetensors", state_marked(2));
  EXPECT_EQ(mark_in(one), 1);
}

TEST_F(CheckpointFiles, AModelsOneFileComesBeforeItsIndex) {
  write_safetensors(folder / "old.safetensors", {{{"w", at::zeros({2})}}});
  put_bytes(folder / "model.safetensors.index.json", R"({"weight_map": {"w": "old.safetensors"}})");
  EXPECT_TRUE(read_safetensors(folder).tensors.at("w").equal(at::zeros({2})));
  write_safetensors(folder / "model.safetensors", {{{"w", at::ones({2})}}});
  EXPECT_TRUE(read_safetensors(folder).tensors.at("w").equal(at::ones({2})));
}

TEST_F(CheckpointFiles, AFullDiskLeavesTheLastGoodOne) {
  const fs::path good = write_checkpoint(folder, 1, state_marked(1), {});
  for (const rlim_t room : {0, 50, 200}) {
    for (const int step : {1, 2}) {
      EXPECT_THAT(refusal([&] {
                    const FullDisk full(room);
                    write_checkpoint(folder, step, state_marked(2), {.keep_last = 1});
                  }),
                  HasSubstr("make room"));
      EXPECT_THAT(names(), ElementsAre("step-00000001"));
      EXPECT_EQ(mark_in(good), 1);
    }
  }
}

enum class SaveOutcome { Killed, Finished, CannotTrace };

// Saves in a child, and kills it as it enters system call number `calls`. Between system calls
// nothing changes on the disk, so these are all the moments there are. The child starts no thread.
SaveOutcome save_and_kill(const fs::path& root, int step, const StateDict& state, int calls) {
  const pid_t child = ::fork();
  if (child == 0) {
    if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) != 0) ::_exit(1);
    ::raise(SIGSTOP);
    write_checkpoint(root, step, state, {1, -2.0});
    ::_exit(0);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  if (!WIFSTOPPED(status)) return SaveOutcome::CannotTrace;
  for (int stops = 0; stops <= 2 * calls; ++stops) {
    ::ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
    ::waitpid(child, &status, 0);
    if (!WIFSTOPPED(status)) return SaveOutcome::Finished;
  }
  ::kill(child, SIGKILL);
  ::waitpid(child, &status, 0);
  return SaveOutcome::Killed;
}

TEST_F(CheckpointFiles, AKillAtAnySystemCallLeavesAWholeCheckpoint) {
  for (const int step : {1, 2}) {  // Replacing the only one, and pruning it.
    SaveOutcome outcome = SaveOutcome::Killed;
    int newest = 0;
    for (int calls = 0; outcome == SaveOutcome::Killed; ++calls) {
      ASSERT_LT(calls, 2000);
      fs::remove_all(folder);
      fs::create_directory(folder);
      write_checkpoint(folder, 1, state_marked(3), {.metric = -1.5});
      outcome = save_and_kill(folder, step, state_marked(4), calls);
      if (outcome == SaveOutcome::CannotTrace) GTEST_SKIP() << "ptrace is not allowed here";

      const auto left = list_saved(folder);
      ASSERT_FALSE(left.empty()) << calls;
      for (const fs::path& path : left) ASSERT_THAT(mark_in(path), AnyOf(3, 4)) << calls;
      newest = mark_in(left.front());
      if (calls == 0) {
        EXPECT_EQ(newest, 3);
      }
      write_checkpoint(folder, 5, state_marked(5), {1, -2.0});
      ASSERT_THAT(names(), ElementsAre("step-00000005")) << calls;
    }
    EXPECT_EQ(newest, 4);
  }
}

}  // namespace
}  // namespace lockstep::storage_test
