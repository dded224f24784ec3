#pragma once

#include <lockstep/reference_models/features.h>

#include "data/mel_statistics.h"
#include "text.h"

namespace lockstep::vocoder {

/// Throws UsageError for more than 24 hours, or more than a 16-bit WAV file holds.
void check_input_length(double samples, int64_t sample_rate);

/// A mel spectrogram of any length, read a piece at a time.
class MelSource {
 public:
  /// Where the audio lies within the frames, in samples.
  struct Extent {
    int64_t frames = 0, lead = 0, samples = 0;
  };

  /// What opening the file found, for the user to be told.
  struct Findings {
    bool resampled = false;
    /// AudioReader::warning().
    std::string warning;
    /// Only of a mel that another program made.
    std::optional<MelStatistics> statistics;
  };

  virtual ~MelSource() = default;
  const Extent& extent() const { return extent_; }
  const Findings& findings() const { return findings_; }

  /// [mels, count]. `first` must not decrease from one call to the next.
  virtual at::Tensor read(int64_t first, int64_t count) = 0;

 protected:
  Extent extent_;
  Findings findings_;
};

/// The mel of a recording. Without `scale`, a model's peak scaling is left out. Throws UsageError.
std::unique_ptr<MelSource> open_recording(const fs::path& path,
                                          const reference_models::ModelConfig& model,
                                          bool scale = true);

/// A NumPy file of floats, as [mels, frames] or [frames, mels]. Throws UsageError, also for values
/// that cannot be this model's features.
std::unique_ptr<MelSource> open_npy(const fs::path& path,
                                    const reference_models::ModelConfig& model);

bool is_npy(std::string_view name);

/// Either of the above, by the file's extension.
std::unique_ptr<MelSource> open_mel(const fs::path& path,
                                    const reference_models::ModelConfig& model);

}  // namespace lockstep::vocoder
