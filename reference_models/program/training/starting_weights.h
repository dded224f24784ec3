#pragma once

#include "output/console.h"
#include "saved_model.h"
#include "settings.h"
#include "training/run_folder.h"

// What --init-from does.

namespace lockstep::vocoder {

/// The weights that --init-from names, unless the run has a checkpoint of its own by now. `stored`
/// is the config of a run that is resumed, or empty. Throws UsageError.
std::optional<SavedModel> load_start(const std::string& stored, const OptionValues& given,
                                     const RunPaths& paths, Console& console);

/// The options that a new run takes from the model it starts from, unless `given` has them. A
/// preset that is given decides the size, which must then fit.
OptionValues inherited_options(const reference_models::ModelConfig& source,
                               const OptionValues& given);

/// A model of `shape` with the weights of `source`. Says where the two differ, and throws
/// UsageError if the weights do not fit.
std::shared_ptr<reference_models::Vocoder> starting_model(
    const SavedModel& source, const reference_models::ModelConfig& shape, Console& console);

}  // namespace lockstep::vocoder
