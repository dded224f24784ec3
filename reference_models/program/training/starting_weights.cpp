#include "training/starting_weights.h"

#include <lockstep/core/error.h>
#include <lockstep/plugin/saved.h>

#include "config_file.h"
#include "notes.h"
#include "weights.h"

namespace lockstep::vocoder {
namespace {

using reference_models::ModelConfig;

/// Such as "--width 64, not 32", for each option that `source` has otherwise than `wanted`.
std::string differences(const OptionValues& source, const OptionValues& wanted) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : source) {
    if (!wanted.contains(name) || wanted.at(name) == value) continue;
    parts.push_back(c10::str("--", name, ' ', value, ", not ", wanted.at(name)));
  }
  return c10::Join("; ", parts);
}

}  // namespace

std::optional<SavedModel> load_start(const std::string& stored, const OptionValues& given,
                                     const RunPaths& paths, Console& console) {
  fs::path source = given.contains("init-from") ? given.at("init-from") : "";
  if (!stored.empty()) {
    const fs::path first = parse_config(stored, paths.settings())["init-from"];
    if (!source.empty() &&
        (first.empty() || !is_within(source, first) || !is_within(first, source))) {
      throw UsageError("the run in --out did not start from " + source.string() +
                       "; leave --init-from out to resume, or give another --out");
    }
    source = list_saved(paths.checkpoints()).empty() ? first : "";
  }
  if (source.empty()) return std::nullopt;
  SavedModel saved = load_model({source}, console.warnings());
  if (is_within(saved.source, paths.checkpoints())) {
    throw UsageError("--init-from names the run in --out, which would be lost; give another --out");
  }
  return saved;
}

OptionValues inherited_options(const ModelConfig& source, const OptionValues& given) {
  OptionValues values = model_options(source);
  if (given.contains("model") && lowercase(trim(given.at("model"))) != values.at("model")) {
    throw UsageError("--model is " + given.at("model") + ", but --init-from holds a " +
                     values.at("model") + "; leave --model out");
  }
  if (given.contains("preset")) {
    for (const char* size : {"flows", "layers", "width", "blocks", "split-every"})
      values.erase(size);
  }
  // What followed the old FFT size or sample rate follows the new one.
  ModelConfig plain = source;
  plain.audio.window = 0;
  plain.audio.fmax = -1;
  for (const char* name : {"window", "fmax"}) {
    if (model_options(plain).at(name) == values.at(name)) values.erase(name);
  }
  // A preset also holds the rate and the crop that suit a model of its size.
  for (const char* preset : {"small", "paper"}) {
    if (source.width >= ModelConfig::preset(source.architecture, preset).width)
      values["preset"] = preset;
  }
  return values;
}

std::shared_ptr<reference_models::Vocoder> starting_model(const SavedModel& source,
                                                          const ModelConfig& shape,
                                                          Console& console) {
  const ModelConfig& old = source.model->config();
  Tensors weights;
  for (const auto& parameter : source.model->named_parameters())
    weights[parameter.key()] = *parameter;
  auto model = reference_models::make_vocoder(shape);
  try {
    assign_weights(*model, weights);
  } catch (const UsageError&) {
    throw UsageError("the weights in " + source.source.string() + " do not fit: they have " +
                     differences(model_options(old), model_options(shape)) +
                     ". Leave out --preset and the options that set the model's shape or its hop, "
                     "in --config too");
  }
  const std::string changes = differences(notes_of(old), notes_of(shape));
  console.say("starting from the weights in " + source.source.string() +
              (changes.empty() ? "" : ", which were trained with " + changes));
  return model;
}

}  // namespace lockstep::vocoder
