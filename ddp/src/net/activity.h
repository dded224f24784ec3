#pragma once

// What heartbeats say, and what rank 0 concludes from them. No I/O and no clock.

#include <lockstep/ddp/world_options.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// What ends a world.
struct Fault {
  enum Kind : std::uint8_t { kLost, kStall, kMismatch };
  Kind kind = kLost;
  std::vector<int> ranks{};
  std::string message{};
  /// Not logged on the rank that reports it.
  bool quiet = false;

  [[noreturn]] void raise() const;
  std::string encode() const;
  static Fault decode(const std::string& text);
};

/// What a rank's main thread is doing.
struct Activity {
  /// Differs for each wait on other ranks; 0 while the rank works.
  std::uint64_t wait = 0;
  /// That wait has no limit.
  bool patient = false;
  std::string call = "World()";
  /// The long section that it is in.
  std::string section{};

  std::string encode() const;
  static Activity decode(const std::string& text);
};

/// Tells a slow rank from a stuck one.
class StallWatch {
 public:
  struct Verdict {
    /// Ranks that are due to log `report`.
    std::vector<int> reporters;
    std::string report;
    std::optional<Fault> fault;
  };

  StallWatch(int ranks, const Limits& limits) : limits_(limits), waits_(ranks) {}

  Verdict advance(const std::vector<Activity>& ranks, Seconds elapsed);

 private:
  struct Wait {
    std::uint64_t id = 0;
    Seconds total{};
    /// Since the last long section on any rank.
    Seconds counted{};
    Seconds report_at{};
  };

  Limits limits_;
  std::vector<Wait> waits_;
};

}  // namespace lockstep::detail
