#pragma once

#include "checks.h"
#include "text.h"

namespace lockstep::vocoder {

/// Runs a model in fp32 on the weights and inputs in a file of reference values, and checks every
/// value there. Throws UsageError for a file of another kind.
std::vector<Check> verify(const fs::path& file);

}  // namespace lockstep::vocoder
