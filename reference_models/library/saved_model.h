#pragma once

#include <lockstep/reference_models/vocoder.h>

#include "mel_statistics.h"

namespace lockstep::vocoder {

/// The names under which checkpoints hold the weight average, and the values of `model_notes`.
inline constexpr const char* kAverageState = "weight_average";
inline constexpr const char* kRunState = "run";

/// The folder of a run's checkpoints.
inline constexpr const char* kCheckpoints = "checkpoints";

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
  /// Of the mels that it was trained on.
  std::optional<MelStatistics> statistics;
};

/// What is stored with weights, since they do not show it.
OptionValues model_notes(const reference_models::ModelConfig& shape,
                         const std::optional<MelStatistics>& statistics);

/// Loads a model in fp32 on the CPU, from its weights and their notes. Warns of notes that it had
/// to assume, and of a damaged checkpoint, for which it takes the one before. Throws UsageError.
SavedModel load_model(const ModelChoice& choice, const Log& warn);

/// Writes the parameters under the authors' names, and no other tensor, so that a strict
/// `load_state_dict` accepts them.
void export_model(const SavedModel& saved, const fs::path& file);

/// Whether export_model() wrote `file`.
bool is_export(const fs::path& file);

}  // namespace lockstep::vocoder
