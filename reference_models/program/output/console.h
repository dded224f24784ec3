#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>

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

struct Progress {
  int64_t step = 0, last_step = 0;
  double loss = 0, loss_scale = 1, samples_per_second = 0, seconds_left = 0;
};

/// Shows a progress bar on a terminal, and a plain line now and then in a log. Safe to share among
/// threads.
class Console {
 public:
  explicit Console(std::FILE* out = stdout, std::FILE* errors = stderr);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void say(const std::string& line) { print(out_, line); }
  void warn(const std::string& line) { print(errors_, line); }
  void show(const Progress& progress);

 private:
  void print(std::FILE* stream, std::string line);
  void draw(const std::string& bar);

  std::FILE* out_;
  std::FILE* errors_;
  bool is_terminal_;
  std::mutex mutex_;
  bool has_shown_ = false;
  std::string bar_;
  Stopwatch since_shown_;
};

/// "0:07", "12:34" or "5:06:07".
std::string clock_time(double seconds);

}  // namespace lockstep::vocoder
