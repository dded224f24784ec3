#pragma once

#include <lockstep/reference_models/vocoder.h>

#include "output/console.h"
#include "text.h"

namespace lockstep::vocoder {

/// The name under which checkpoints hold the weight average.
inline constexpr const char* kAverageState = "weight_average";

struct ModelChoice {
  /// A run's folder, one checkpoint, or a safetensors file.
  fs::path path;
  bool best = false;
  bool average = false;
};

struct SavedModel {
  std::shared_ptr<reference_models::Vocoder> model;
  /// The checkpoint or file that it came from.
  fs::path source;
};

/// Loads a model in fp32 on the CPU, taking its shape from its weights. Warns of a damaged
/// checkpoint and takes the one before. Throws UsageError.
SavedModel load_model(const ModelChoice& choice, Console& console);

/// Writes the parameters under the authors' names, and nothing else, so that a strict
/// `load_state_dict` accepts them.
void export_model(const reference_models::Vocoder& model, const fs::path& file);

}  // namespace lockstep::vocoder
