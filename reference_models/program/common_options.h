#pragma once

// Options that several commands have. Each function takes its option out of the arguments.

#include <c10/core/DeviceType.h>

#include "arguments.h"

namespace lockstep::vocoder {

/// Nothing for "auto".
std::optional<c10::DeviceType> take_device(Arguments& arguments);
c10::DeviceType or_best(std::optional<c10::DeviceType> device);

bool take_flag(Arguments& arguments, const std::string& name);

/// The options that are left, over those in the config file.
OptionValues take_settings(Arguments& arguments);

}  // namespace lockstep::vocoder
