// A position as text: "key=value" words that start with the options which decide the order.
#pragma once

#include <lockstep/samplers/detail/order.h>

#include <cstdint>
#include <string>

namespace lockstep::samplers {

struct Position {
  /// In place of a batch: all are consumed, but the loop over them has yet to end.
  static constexpr int64_t kEnd = -1;

  int64_t epoch = 0;
  int64_t batch = 0;
};

std::string format_state(const std::string& order, Position position);

/// Throws CheckpointError unless `state` was formatted with the same `order`.
Position parse_state(const std::string& order, const std::string& state);

}  // namespace lockstep::samplers
