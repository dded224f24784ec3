#pragma once

#include <lockstep/reference_models/vocoder.h>

namespace lockstep::reference_models {

/// Lossy codecs overshoot full scale a little; unscaled integers in a file of floats, by far.
inline constexpr double kLoudestPeak = 16;

/// Audio [samples] or [batch, samples], with its mel [mels, frames] or [batch, mels, frames].
struct Example {
  at::Tensor audio;
  at::Tensor mel;
};

/// A model's mel features, for mono fp32 audio at its sample rate on the CPU. Safe to share among
/// threads.
class MelFeatures {
 public:
  explicit MelFeatures(const ModelConfig& config);

  const AudioConfig& audio() const { return audio_; }

  /// These two hold for the default hop and FFT size only; `audio()` has them for any.
  static int64_t frames_in(int64_t samples) { return AudioConfig{}.frames_in(samples); }
  static at::Tensor positions(int64_t samples, int64_t first, int64_t count) {
    return AudioConfig{}.positions(samples, first, count);
  }

  /// The factor by which a clip with this peak is scaled before analysis.
  double gain(double peak) const;

  /// How many zeros go in front of a clip to align it with its frames.
  int64_t lead(int64_t samples) const;

  /// The mel of a stretch of scaled audio, with one frame for each whole window in it.
  at::Tensor analyze(const at::Tensor& stretch) const;

  /// A whole clip, scaled and padded to whole frames, with its mel. Throws UsageError for a clip
  /// of half the FFT size or less.
  Example operator()(const at::Tensor& clip) const;

  /// Frames [first, first + count) of the above, at a cost in proportion to `count`.
  Example crop(const at::Tensor& clip, int64_t first, int64_t count) const;

  /// The difference in level that a difference of 1 between two features stands for.
  double decibels_per_unit() const;

 private:
  Architecture architecture_;
  AudioConfig audio_;
  at::Tensor window_, filters_;
};

}  // namespace lockstep::reference_models
