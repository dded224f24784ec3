#pragma once

#include <lockstep/core/error.h>

#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Base of the errors that involve other ranks. Every live rank throws it.
///
/// A fault aborts pending transfers, so on a GPU an item() that was waiting may return garbage, and
/// buffers or sharded weights may be spoilt in memory. None of that is saved. If the abort itself
/// blocks for the heartbeat limit, the process logs that and exits with status 1.
class DistributedError : public Error {
 public:
  DistributedError(const std::string& message, std::vector<int> ranks)
      : Error(message), ranks_(std::move(ranks)) {}

  /// The ranks that the message blames; empty when it blames none.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// The ranks could not meet at start-up.
class RendezvousError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

/// Ranks made different collective calls. Every later collective throws it again.
class MismatchError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

/// A rank ended, froze or was cut off. Every later collective throws it again.
class RankLostError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

/// A live rank did not arrive within the stall limit. Every later collective throws it again.
class StallError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

/// Ranks differ in their parameters or options. The World stays usable.
class DivergenceError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

/// Another rank threw inside a shared call, such as backward; that rank rethrows its own exception.
/// The World stays usable, so all ranks may catch and go on.
class PeerError : public DistributedError {
 public:
  using DistributedError::DistributedError;
};

}  // namespace lockstep
