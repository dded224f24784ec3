#pragma once

#include <map>
#include <optional>

#include "output/chart.h"
#include "output/console.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {

/// A line of a log. Flags are 0 or 1, and null is NaN.
using Record = std::map<std::string, double>;
/// A whole log, by column.
using History = std::map<std::string, std::vector<Point>>;

History read_history(const fs::path& log);

/// Appends to a run's JSON-lines logs and its TensorBoard events.
class RunLog {
 public:
  /// Takes out what was logged after the step of the checkpoint that the run resumes from, or
  /// without one, everything, and any damaged line. All that goes to RunPaths::dropped().
  RunLog(const RunPaths& paths, std::optional<int64_t> resumed_step, Console& console);

  /// `json` is one object with a `step`.
  void add_step(const std::string& json);
  void add_validation(int64_t step, const Record& values);

  /// Puts the logs on the disk, so that no checkpoint is ever ahead of them.
  void sync();

 private:
  struct Lines {
    Lines(fs::path log, int64_t last_step, Console& console);
    void append(const std::string& line);

    fs::path path;
    File file{nullptr, std::fclose};
  };

  /// The events only repeat the logs, so a failure ends them and not the run.
  void add_event(const std::string& json, const std::string& group);

  Lines metrics_, validation_;
  Console& console_;
  std::optional<hooks::TensorBoard> events_;
};

}  // namespace lockstep::vocoder
