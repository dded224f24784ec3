#include "saved_model.h"

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/checkpoint/detail/saved_files.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "notes.h"
#include "weights.h"

namespace lockstep::vocoder {
namespace {

constexpr const char* kExporter = "exported-by";

SavedModel build_model(const Tensors& named, const OptionValues& notes, const fs::path& source) {
  try {
    const Tensors weights = with_plain_names(named);
    auto model = reference_models::make_vocoder(with_notes(infer_model(weights), notes));
    assign_weights(*model, weights);
    return {model, source, MelStatistics::from(notes)};
  } catch (const UsageError& error) {
    throw UsageError("cannot use " + source.string() + ": " + error.what());
  }
}

/// In order of preference.
std::vector<fs::path> candidate_checkpoints(const ModelChoice& choice) {
  const fs::path in_run = choice.path / kCheckpoints;
  std::error_code error;
  const bool is_run = fs::is_directory(in_run, error) || fs::is_symlink(in_run, error);
  const fs::path root = is_run ? in_run : choice.path;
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
  // Read once, since a large checkpoint takes seconds.
  const StateDict all = detail::read_checkpoint(checkpoint, {"model/", "state/"});
  const auto state_named = [&](const char* name) {
    return detail::with_prefix(all, c10::str("state/", name, "/"));
  };
  const StateDict state = average ? state_named(kAverageState) : detail::with_prefix(all, "model/");
  if (average && state.tensors.empty()) {
    throw UsageError(checkpoint.string() + " has no averaged weights; train with --average-decay");
  }
  return build_model(state.tensors, state_named(kRunState).values, checkpoint);
}

SavedModel load_from_folder(const ModelChoice& choice, const Log& warn) {
  const auto checkpoints = candidate_checkpoints(choice);
  for (size_t n = 0; n + 1 < checkpoints.size(); ++n) {
    try {
      return load_checkpoint(checkpoints[n], choice.average);
    } catch (const CheckpointError& error) {
      warn(std::string(error.what()) + "; taking the checkpoint before");
    }
  }
  return load_checkpoint(checkpoints.back(), choice.average);
}

/// Checkpoints of formats 1 and 2 have the notes only in their manifest.
OptionValues notes_beside(const fs::path& file) {
  if (file.filename() != "model.safetensors") return {};
  const auto manifest =
      nlohmann::json::parse(std::ifstream(file.parent_path() / "manifest.json"), nullptr, false);
  OptionValues notes;
  if (!manifest.contains("values")) return notes;
  const std::string prefix = c10::str("state/", kRunState, "/");
  for (const auto& [key, value] : manifest["values"].items()) {
    if (key.starts_with(prefix) && value.is_string()) notes[key.substr(prefix.size())] = value;
  }
  return notes;
}

SavedModel load_file(const fs::path& file, const Log& warn) {
  const StateDict state = read_safetensors(file);
  OptionValues notes;
  for (const auto& [key, value] : state.values) notes[option_name(key)] = value;
  notes.merge(notes_beside(file));
  SavedModel saved = build_model(state.tensors, notes, file);
  const auto& shape = saved.model->config();
  if (shape.upsampling == reference_models::Upsampling::fixed && !notes.contains("prior")) {
    throw UsageError(file.string() +
                     " has lost the metadata with its prior and audio settings; make it with "
                     "lockstep-vocoder export, and keep the metadata if you save it again");
  }
  std::string assumed;
  for (const auto& [name, value] :
       notes_of({.architecture = shape.architecture, .audio = shape.audio})) {
    if (!notes.contains(name)) assumed += c10::str(" --", name, ' ', value);
  }
  const bool is_oldest = std::ranges::any_of(state.tensors, [](const auto& weight) {
    return weight.first.find(".skip_layers.") != std::string::npos;
  });
  if (is_oldest && !notes.contains("class") && !notes.contains("alternate-halves"))
    assumed += " --alternate-halves false. That is wrong for a model of glow_old.py";
  if (!assumed.empty()) {
    warn(file.string() + " does not say how it was trained; assuming" + assumed +
         ". Store other values with `lockstep-convert --set NAME=VALUE`");
  }
  return saved;
}

}  // namespace

OptionValues model_notes(const reference_models::ModelConfig& shape,
                         const std::optional<MelStatistics>& statistics) {
  OptionValues notes = notes_of(shape);
  if (statistics) notes.merge(statistics->stored());
  return notes;
}

SavedModel load_model(const ModelChoice& choice, const Log& warn) {
  std::error_code error;
  const auto status = fs::status(choice.path, error);
  if (error) {
    throw UsageError("cannot read the weights " + choice.path.string() + ": " + error.message());
  }
  try {
    if (fs::is_directory(status)) return load_from_folder(choice, warn);
    if (choice.best || choice.average) {
      throw UsageError("--best and --average need a run, and " + choice.path.string() +
                       " is a file");
    }
    return load_file(choice.path, warn);
  } catch (const CheckpointError& unreadable) {
    throw UsageError(unreadable.what());
  }
}

void export_model(const SavedModel& saved, const fs::path& file) {
  StateDict state{.values = model_notes(saved.model->config(), saved.statistics)};
  state.values["format"] = "pt";
  state.values[kExporter] = "lockstep-vocoder";
  for (const auto& parameter : saved.model->named_parameters()) {
    state.tensors[parameter.key()] = parameter->detach();
  }
  write_safetensors(file, state);
}

bool is_export(const fs::path& file) {
  try {
    detail::SavedFiles files;
    files.open_model(file);
    return files.state.values.contains(kExporter);
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace lockstep::vocoder
