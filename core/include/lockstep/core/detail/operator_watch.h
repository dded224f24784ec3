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

using SeeOperation = std::function<void(const Operation&)>;

/// While the scope lives, `see` is called for each operation of this thread and of the backward
/// passes that it starts, one at a time. Watches nest. `foresee` gets each operator before it runs.
Scope watch_operators(SeeOperation see, SeeOperation foresee = {});

/// It lies below autograd, and only Python's tracing would otherwise use it. No watch sees the
/// operators of a thread that excludes it.
constexpr auto kWatchKey = c10::DispatchKey::Fake;

template <typename Visit>
void for_each_tensor_in(std::span<const c10::IValue> values, const Visit& visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList())
      for_each_tensor_in({value.toListRef().data(), value.toListRef().size()}, visit);
  }
}

/// Whether an operator writes to this argument. The norms do so without saying it.
inline bool is_written_to(const c10::Argument& formal) {
  return (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
         formal.name().starts_with("running_");
}

}  // namespace lockstep::detail
