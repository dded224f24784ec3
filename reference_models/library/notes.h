#pragma once

// The settings that a model's weights do not show, such as the sample rate. They are stored as text
// with the weights, under the names of the options.

#include <lockstep/reference_models/vocoder.h>

#include "values.h"

namespace lockstep::vocoder {

/// In the order of the enumerators.
std::vector<std::string> prior_names();

OptionValues notes_of(const reference_models::ModelConfig& shape);

/// `shape` with the settings that `notes` has. Throws UsageError.
reference_models::ModelConfig with_notes(reference_models::ModelConfig shape,
                                         const OptionValues& notes);

}  // namespace lockstep::vocoder
