#pragma once

#include <lockstep/reference_models/vocoder.h>

namespace lockstep::reference_models {

inline constexpr int kSampleRate = 22050;
inline constexpr int64_t kWindow = 1024;

/// Audio [samples] or [batch, samples], with its mel [mels, frames] or [batch, mels, frames].
struct Example {
  at::Tensor audio;
  at::Tensor mel;
};

/// The mel features that a model's authors use, for mono fp32 audio at kSampleRate on the CPU.
/// A clip of n samples has 1 + n / kHop frames. Safe to share among threads.
class MelFeatures {
 public:
  explicit MelFeatures(const ModelConfig& config);

  static int64_t frames_in(int64_t samples) { return 1 + samples / kHop; }

  /// The factor by which a clip with this peak is scaled before analysis.
  double gain(double peak) const;

  /// How many zeros go in front of a clip to align it with its frames.
  int64_t lead(int64_t samples) const;

  /// The indices in a clip of the stretch under frames [first, first + count). Windows are centred
  /// on their frames, and the clip is mirrored at both ends.
  static at::Tensor positions(int64_t samples, int64_t first, int64_t count);

  /// The mel of a stretch of scaled audio, with one frame for each whole window in it.
  at::Tensor analyze(const at::Tensor& stretch) const;

  /// A whole clip, scaled and padded to whole frames, with its mel. Throws UsageError for a clip
  /// of half a window or less.
  Example operator()(const at::Tensor& clip) const;

  /// Frames [first, first + count) of the above, at a cost in proportion to `count`.
  Example crop(const at::Tensor& clip, int64_t first, int64_t count) const;

  /// The difference in level that a difference of 1 between two features stands for.
  double decibels_per_unit() const;

 private:
  Architecture architecture_;
  at::Tensor window_, filters_;
};

}  // namespace lockstep::reference_models
