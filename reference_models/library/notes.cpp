#include "notes.h"

#include <nlohmann/json.hpp>

namespace lockstep::vocoder {
namespace {

using reference_models::ModelConfig;

auto whole_notes(ModelConfig& shape) {
  return std::array{std::pair{"sample-rate", &shape.audio.sample_rate},
                    std::pair{"fft-size", &shape.audio.fft_size},
                    std::pair{"window", &shape.audio.window}, std::pair{"hop", &shape.audio.hop}};
}

auto real_notes(ModelConfig& shape) {
  return std::array{std::pair{"fmin", &shape.audio.fmin}, std::pair{"fmax", &shape.audio.fmax},
                    std::pair{"pre-emphasis", &shape.pre_emphasis}};
}

}  // namespace

std::vector<std::string> prior_names() {
  return {"standard", "energy", "spectrum"};
}

OptionValues notes_of(const ModelConfig& shape) {
  ModelConfig resolved = shape;
  resolved.audio = shape.resolved_audio();
  OptionValues notes{{"prior", prior_names()[static_cast<size_t>(shape.prior)]}};
  for (const auto& [name, value] : whole_notes(resolved)) notes[name] = std::to_string(*value);
  for (const auto& [name, value] : real_notes(resolved))
    notes[name] = nlohmann::json(*value).dump();
  if (shape.alternate_halves) notes["alternate-halves"] = "true";
  return notes;
}

ModelConfig with_notes(ModelConfig shape, const OptionValues& notes) {
  // ModelConfig::check has the real limits.
  constexpr int64_t kLarge = 1'000'000;
  for (const auto& [name, value] : whole_notes(shape)) {
    if (notes.contains(name)) *value = parse_integer(name, notes.at(name), 0, kLarge);
  }
  for (const auto& [name, value] : real_notes(shape)) {
    if (notes.contains(name)) *value = parse_real(name, notes.at(name), 0, kLarge);
  }
  if (const auto prior = notes.find("prior"); prior != notes.end()) {
    shape.prior = static_cast<reference_models::Prior>(
        parse_choice(prior->first, prior->second, prior_names()));
  }
  if (const auto flag = notes.find("alternate-halves"); flag != notes.end()) {
    shape.alternate_halves = parse_flag(flag->first, flag->second);
  } else if (const auto type = notes.find("class"); type != notes.end()) {
    // lockstep-convert notes the class of a pickled model, which alone tells the two apart.
    shape.alternate_halves = type->second.ends_with("glow_old.WaveGlow");
  }
  return shape;
}

}  // namespace lockstep::vocoder
