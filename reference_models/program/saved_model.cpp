#include "saved_model.h"

#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>

#include "training/run_folder.h"
#include "weights.h"

namespace lockstep::vocoder {
namespace {

SavedModel build_model(const Tensors& named, const fs::path& source) {
  try {
    const Tensors weights = with_plain_names(named);
    auto model = reference_models::make_vocoder(infer_model(weights));
    assign_weights(*model, weights);
    return {model, source};
  } catch (const UsageError& error) {
    throw UsageError("cannot use " + source.string() + ": " + error.what());
  }
}

/// In order of preference.
std::vector<fs::path> candidate_checkpoints(const ModelChoice& choice) {
  const fs::path in_run = RunPaths{choice.path}.checkpoints();
  std::error_code error;
  const fs::path root = fs::is_directory(in_run, error) ? in_run : choice.path;
  auto checkpoints = list_saved(root);
  if (checkpoints.empty()) {
    throw UsageError("there is no checkpoint in " + choice.path.string() +
                     "; give a run's --out folder, one checkpoint, or a safetensors file");
  }
  if (!choice.best) return checkpoints;
  if (const auto best = best_saved(root)) return {*best};
  throw UsageError("--best needs the folder of a run that was validated, and " +
                   choice.path.string() + " is none");
}

SavedModel load_checkpoint(const fs::path& checkpoint, bool average) {
  const StateDict state =
      average ? read_saved_state(checkpoint, kAverageState) : read_saved_weights(checkpoint);
  if (average && state.tensors.empty()) {
    throw UsageError(checkpoint.string() + " has no averaged weights; train with --average-decay");
  }
  return build_model(state.tensors, checkpoint);
}

SavedModel load_from_folder(const ModelChoice& choice, Console& console) {
  const auto checkpoints = candidate_checkpoints(choice);
  for (size_t n = 0; n + 1 < checkpoints.size(); ++n) {
    try {
      return load_checkpoint(checkpoints[n], choice.average);
    } catch (const CheckpointError& error) {
      console.warn(std::string(error.what()) + "; taking the checkpoint before");
    }
  }
  return load_checkpoint(checkpoints.back(), choice.average);
}

}  // namespace

SavedModel load_model(const ModelChoice& choice, Console& console) {
  std::error_code error;
  const auto status = fs::status(choice.path, error);
  if (error) {
    throw UsageError("cannot read --checkpoint " + choice.path.string() + ": " + error.message());
  }
  try {
    if (fs::is_directory(status)) return load_from_folder(choice, console);
    if (choice.best || choice.average) {
      throw UsageError("--best and --average need a run, and " + choice.path.string() +
                       " is a file");
    }
    return build_model(read_safetensors(choice.path).tensors, choice.path);
  } catch (const CheckpointError& unreadable) {
    throw UsageError(unreadable.what());
  }
}

void export_model(const reference_models::Vocoder& model, const fs::path& file) {
  StateDict state{.values = {{"format", "pt"}}};
  for (const auto& parameter : model.named_parameters()) {
    state.tensors[parameter.key()] = parameter->detach();
  }
  write_safetensors(file, state);
}

}  // namespace lockstep::vocoder
