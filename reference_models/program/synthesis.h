#pragma once

#include "data/mel_files.h"
#include "sampling.h"

namespace lockstep::vocoder {

/// Streams the sound of `mel` to a file. Returns how many samples were clipped. Throws Error if the
/// model's output is not finite.
int64_t synthesize_file(Sampling& sampling, MelSource& mel, const fs::path& out,
                        const SynthesisOptions& options);

/// The mean absolute difference in decibels between `target` and the mel of `wav` at its own level.
double mel_distance(MelSource& target, const fs::path& wav,
                    const reference_models::ModelConfig& model);

}  // namespace lockstep::vocoder
