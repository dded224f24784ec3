#pragma once

#include <c10/core/Device.h>
#include <lockstep/core/scope.h>

#include <functional>
#include <memory>

namespace lockstep::detail {

/// All of capture that depends on the device. This one is the CPU's, where a replay is a plain run.
class Recorder {
 public:
  virtual ~Recorder() = default;

  /// Moves this thread to the stream that records, in order with the one that it was on.
  virtual Scope enter() { return Scope(nullptr); }

  /// Returns what repeats `work`, which has not taken effect yet. One recorder's results share
  /// their memory, so what one leaves there must be read before another runs.
  virtual std::function<void()> record(std::function<void()> work) { return work; }
};

std::unique_ptr<Recorder> make_recorder(c10::Device device);

}  // namespace lockstep::detail
