#pragma once

#include <lockstep/reference_models/vocoder.h>

// Where a model's mel bands lie in frequency and its frames in time, and what their values mean.

namespace lockstep::reference_models::detail {

/// About the mean and the deviation of WaveGlow's features for speech.
inline constexpr double kLogMelMean = -5;
inline constexpr double kLogMelDeviation = 2.5;

/// The frequency of each bin of the FFT, in fp64.
at::Tensor bin_frequencies(const AudioConfig& audio);

/// Triangles on Slaney's scale with a peak of 1, as [mels, bins] in fp64. With `unit_area`, each is
/// divided by its area in hertz.
at::Tensor mel_triangles(const ModelConfig& config, bool unit_area);

/// For each of `mel`'s values, the variance of the white noise that gives it.
at::Tensor noise_variance(const ModelConfig& config, const at::Tensor& mel);

/// `mel`, whose last dimension is frames, interpolated at the middle of every `step` samples.
at::Tensor interpolate_frames(const ModelConfig& config, const at::Tensor& mel, int64_t step);

}  // namespace lockstep::reference_models::detail
