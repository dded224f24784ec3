#pragma once

#include <lockstep/samplers/sampler_options.h>

#include <string>

namespace lockstep::samplers {

/// The options that decide the order, as "key=value" words. Rank and world size are not among them.
std::string describe_order(const SamplerOptions& options);

}  // namespace lockstep::samplers
