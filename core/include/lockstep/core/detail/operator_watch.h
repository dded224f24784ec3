#pragma once

// Shows a pass operator by operator: to check that it can be captured, and to count its launches.

#include <ATen/core/dispatch/Dispatcher.h>
#include <lockstep/core/scope.h>

#include <functional>
#include <span>
#include <string_view>

namespace lockstep::detail {

/// The name under which the start of a collective call is shown.
constexpr const char* kCollective = "lockstep::collective";

/// An operator that has run, below autograd and autocast and without those that it called itself;
/// or one of Lockstep's own launches and reads, which has no `op` and no results.
struct Operation {
  std::string_view name;
  const c10::OperatorHandle* op = nullptr;
  std::span<const c10::IValue> arguments{};
  std::span<const c10::IValue> results{};

  /// Whether it would be a launch on a GPU, which views and allocations are not.
  bool computes() const;
  /// Whether it needs a tensor's values on the host, if only for its result's shape.
  bool reads_values() const;
};

/// While the scope lives, `see` is called for each operation of this thread and of the backward
/// passes that it starts, one at a time. Watches nest.
Scope watch_operators(std::function<void(const Operation&)> see);

}  // namespace lockstep::detail
