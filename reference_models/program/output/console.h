#pragma once

#include <lockstep/plugin/displays.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>

#include "values.h"

namespace lockstep::vocoder {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  /// The time so far, after which it starts again.
  double lap() {
    const double elapsed = seconds();
    start_ = Clock::now();
    return elapsed;
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// Keeps messages and the progress line apart. Safe to share among threads.
class Console {
 public:
  explicit Console(std::FILE* out = stdout, std::FILE* errors = stderr)
      : out_(out), errors_(errors) {}

  /// Each prints one line, whatever the names in it hold.
  void say(const std::string& line) { print(out_, line); }
  void warn(const std::string& line) { print(errors_, line); }
  /// For a table.
  void say_lines(const std::string& text);
  /// For the library's messages. The lines after the first are indented.
  void warn_lines(const std::string& text);
  Log warnings() {
    return [this](const std::string& line) { warn(line); };
  }
  /// `line` is a step's, from the log.
  void show(const std::string& line, int64_t last_step, int64_t batch_size);

 private:
  void print(std::FILE* stream, std::string line);

  std::FILE* out_;
  std::FILE* errors_;
  std::mutex mutex_;
  std::optional<hooks::ProgressLine> progress_;
};

}  // namespace lockstep::vocoder
