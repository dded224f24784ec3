#include <lockstep/plugin/displays.h>

#include <fstream>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

RANKS_TEST(Displays, ALogGetsTheFirstAndTheLastStep, .sizes = {1}) {
  const auto path = rank.folder / "log";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> out(std::fopen(path.c_str(), "w"),
                                                            std::fclose);
  hooks::ProgressLine progress({.last_step = 9, .out = out.get()});
  progress.show(R"({"step":7,"a\u001bb":0.5,"lr":1e-05,"loss_scale":16777216,"skipped":true})");
  progress.show(R"({"step":9,"loss":2,"skipped":false})");
  EXPECT_THAT(c10::str(std::ifstream(path).rdbuf()),
              testing::MatchesRegex("step 7/9  a.b 0.5  skipped  lr 1e-05  loss_scale 16777216\n"
                                    "step 9/9  loss 2  0:00 left  [0-9.]+ steps/s\n"));
}

RANKS_TEST(Displays, RefuseOtherLinesAndAFolderThatCannotBeWritten, .sizes = {1}) {
  hooks::TensorBoard board(rank.folder / "events");
  for (const char* line : {"", "[]", R"({"step":-1})", R"({"step":1,"loss":"low"})"})
    EXPECT_THAT(thrown<UsageError>([&] { board.add(line); }), mentions("a log's line"));
  EXPECT_FALSE(std::filesystem::exists(rank.folder / "events"));
  std::ofstream(rank.folder / "events") << "a file";
  EXPECT_THAT(thrown<Error>([&] { board.add(R"({"step":1})"); }),
              mentions("cannot write", "events"));
}

}  // namespace
}  // namespace lockstep::test
