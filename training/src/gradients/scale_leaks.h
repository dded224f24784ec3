#pragma once

#include <lockstep/core/scope.h>

#include <string>

namespace lockstep::detail {

/// A custom function's backward must get scaled gradients, or its fp16 would underflow. That does
/// no harm unless it does something to them that depends on their size, as clamping does. Until the
/// scope ends, the first such operator in this thread's backward passes is described in `found`.
Scope look_for_scale_leaks(std::string& found);

}  // namespace lockstep::detail
