#pragma once

// These show the lines of a MetricsLog, and add the throughput. A line is a JSON object with a
// whole `step` and numbers by name; anything else throws UsageError. Use each from one thread at a
// time.

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

namespace lockstep::detail {

/// When a step's line came.
struct Arrival {
  std::int64_t step = 0;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

}  // namespace lockstep::detail

namespace lockstep::hooks {

struct ProgressOptions {
  /// With it there are a bar and the time that is left.
  std::int64_t last_step = 0;
  /// The samples in a step over all ranks. Without it, the throughput is in steps.
  std::int64_t batch_size = 0;
  std::FILE* out = stdout;
};

/// Redraws one line on a terminal. Elsewhere it writes a plain one every 10 seconds, and for the
/// first and the last step. An output that is closed or full is no error.
class ProgressLine {
 public:
  explicit ProgressLine(const ProgressOptions& options = {});
  ~ProgressLine();
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;

  void show(const std::string& line);
  /// Makes room for other output, until the next show().
  void clear();

 private:
  void put(const std::string& text) const;

  ProgressOptions options_;
  bool is_terminal_;
  bool is_drawn_ = false;
  std::optional<detail::Arrival> first_, shown_;
};

/// Writes events for `tensorboard --logdir`. Nothing is made before the first line, so only a rank
/// that gets lines writes. Where a run goes back, as after a resume, TensorBoard drops the steps
/// that are taken again.
class TensorBoard {
 public:
  explicit TensorBoard(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Each number becomes the scalar "GROUP/NAME". Throws Error if the file cannot be written.
  void add(const std::string& line, const std::string& group = "train");

 private:
  void write_event(std::int64_t step, const std::string& fields);

  std::filesystem::path folder_;
  std::ofstream file_;
  std::optional<detail::Arrival> last_;
};

}  // namespace lockstep::hooks
