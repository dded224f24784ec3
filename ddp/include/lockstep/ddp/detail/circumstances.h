#pragma once

#include <lockstep/training/detail/step/peers.h>

namespace lockstep::detail {

/// Beside a program and its data, what decides how LibTorch's operators round on that device.
SharedSettings circumstances(c10::Device device);

/// Until the scope ends, those that a process can set are ones that any other can have too.
Scope pin_circumstances(c10::Device device);

}  // namespace lockstep::detail
