#pragma once

#include <stdexcept>

namespace lockstep {

/// Base of the exceptions that Lockstep throws. The message names the cause and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad option, or a call made at the wrong moment.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Training cannot make progress: gradients overflow on every step, or none arrives.
class TrainingError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint or weights file cannot be written, read or used.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
