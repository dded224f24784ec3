#pragma once

#include <sys/types.h>

#include "fixtures.h"

namespace lockstep::vocoder {

struct Outcome {
  /// The exit status, or minus the signal.
  int status = 0;
  std::string out, errors;
};

std::ostream& operator<<(std::ostream& stream, const Outcome& outcome);

/// A shell command that runs in `folder`, with one thread a process. It is killed if it outlives
/// this object, and throws if it outlives its deadline.
class Process {
 public:
  Process(const fs::path& folder, const std::string& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  /// Returns false if the process ends first.
  bool wait_until(const std::function<bool()>& condition);
  Outcome wait();

  void signal(int number) const;
  /// The children that run lockstep-vocoder.
  std::vector<pid_t> ranks() const;

 private:
  fs::path out_, errors_;
  pid_t id_ = 0;
  std::optional<int> status_;
};

/// Runs lockstep-vocoder as a user does.
class Program : public InFolder {
 protected:
  /// `launch` holds lockstep-run's options; without any, the program runs alone.
  static std::string command(const std::string& arguments, const std::string& launch = "");

  Outcome run(const std::string& arguments, int ranks = 1) const;
  /// The same, but throws unless it succeeds.
  Outcome succeed(const std::string& arguments, int ranks = 1) const;

  /// Expects exit status 2, with `cause` in the message.
  void expect_refused(const std::string& arguments, const std::string& cause, int ranks = 1) const;

  void SetUp() override;

  /// One column of a JSON-lines file.
  std::vector<double> column(const fs::path& log, const std::string& name) const;
  std::string last_weights(const fs::path& run) const;
};

/// Settings that keep a step to milliseconds, on the clips that Program provides.
inline const std::string kSmallInput = " --data clips --device cpu --width 8 --mels 8 --frames 2 ";
inline const std::string kFloWaveNet = " --blocks 2 --split-every 1 ";
inline const std::string kWaveGlow = " --model waveglow --flows 3 --early-every 2 ";
inline const std::string kQuick = kSmallInput + kFloWaveNet + "--validation-frames 16 ";

}  // namespace lockstep::vocoder
