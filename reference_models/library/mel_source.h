#pragma once

#include "mel_statistics.h"

namespace lockstep::vocoder {

/// A mel spectrogram of any length, read a piece at a time.
class MelSource {
 public:
  /// Where the audio lies within the frames, in samples.
  struct Extent {
    int64_t frames = 0, lead = 0, samples = 0;
  };

  /// What opening it found, for the user to be told.
  struct Findings {
    bool resampled = false;
    /// Of a recording that is cut short.
    std::string warning;
    /// Only of a mel that another program made.
    std::optional<MelStatistics> statistics;
  };

  virtual ~MelSource() = default;
  const Extent& extent() const { return extent_; }
  const Findings& findings() const { return findings_; }

  /// [mels, count]. For a recording, `first` must not decrease from one call to the next.
  virtual at::Tensor read(int64_t first, int64_t count) = 0;

  /// For a mel that another program made. Finds its statistics, and throws UsageError if the values
  /// cannot be this model's features. Those would give noise, with nothing to say why.
  void survey(reference_models::Architecture architecture);

 protected:
  Extent extent_;
  Findings findings_;
};

/// A mel in memory: [mels, frames], in fp32 on the CPU.
class TensorMel final : public MelSource {
 public:
  TensorMel(at::Tensor mel, int64_t hop) : mel_(std::move(mel)) {
    extent_ = {mel_.size(1), 0, mel_.size(1) * hop};
  }

  at::Tensor read(int64_t first, int64_t count) override {
    return mel_.narrow(1, first, count).contiguous();
  }

 private:
  at::Tensor mel_;
};

}  // namespace lockstep::vocoder
