#pragma once

#include <lockstep/reference_models/vocoder.h>

#include "data/mel_source.h"

namespace lockstep::vocoder {

struct SynthesisOptions {
  double temperature = 0.8;
  uint64_t seed = 0;
  /// Frames synthesised at once. This bounds the memory, and affects the result only by rounding.
  int64_t chunk_frames = 256;
};

/// What the model's authors use. A prior has the right loudness at 1.
double default_temperature(const reference_models::ModelConfig& model);

/// Streams the sound of `mel` to a WAV file. Returns how many samples were clipped. Throws Error if
/// the model's output is not finite.
int64_t synthesize_wav(reference_models::Vocoder& model, MelSource& mel, const fs::path& out,
                       const SynthesisOptions& options);

/// The mean absolute difference in decibels between `target` and the mel of `wav` at its own level.
double mel_distance(MelSource& target, const fs::path& wav,
                    const reference_models::ModelConfig& model);

}  // namespace lockstep::vocoder
