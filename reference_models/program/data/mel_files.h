#pragma once

// Mels from recordings, and from and to NumPy files.

#include <lockstep/reference_models/features.h>

#include "mel_source.h"

namespace lockstep::vocoder {

/// Throws UsageError for more than 24 hours, or more than a 16-bit WAV file holds.
void check_input_length(double samples, int64_t sample_rate);

/// The mel of a recording. Without `scale`, a model's peak scaling is left out. Throws UsageError.
std::unique_ptr<MelSource> open_recording(const fs::path& path,
                                          const reference_models::ModelConfig& model,
                                          bool scale = true);

/// Which dimension of an array comes first. Only a square one needs to be told.
enum class MelLayout : uint8_t { by_shape, bands_first, frames_first };

/// A NumPy file of floats, of which only the header has been checked. Throws UsageError, with the
/// reason alone.
std::unique_ptr<MelSource> open_npy(const fs::path& path,
                                    const reference_models::ModelConfig& model, MelLayout layout);

/// Writes all of `mel` as fp32 (bands, frames). The file appears when it is whole.
void write_npy(const fs::path& path, MelSource& mel, int64_t bands);

bool is_npy(std::string_view name);
/// Such as WaveGlow's mel2samp.py writes. It counts as input, and is refused.
bool is_pytorch_mel(std::string_view name);

/// A recording's mel, or by its extension a NumPy file, whose values are checked too.
std::unique_ptr<MelSource> open_mel(const fs::path& path,
                                    const reference_models::ModelConfig& model,
                                    MelLayout layout = MelLayout::by_shape);

}  // namespace lockstep::vocoder
