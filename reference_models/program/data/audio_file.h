#pragma once

#include <lockstep/core/error.h>

#include <memory>
#include <span>
#include <vector>

#include "text.h"

namespace lockstep::vocoder {

/// A recording cannot be used. The message is the reason alone, without the file's name.
class BadAudio : public UsageError {
 public:
  using UsageError::UsageError;
};

/// Whether the extension, in any letter case, is that of an audio format.
bool has_audio_extension(std::string_view name);

/// Throws BadAudio for a peak that only unscaled integers in a file of floats can have.
void check_peak(double peak, double gain);

/// Streams any file that libsndfile reads as mono samples at `rate`. Throws BadAudio.
class AudioReader {
 public:
  AudioReader(const fs::path& path, int64_t rate);
  ~AudioReader();

  /// The length after resampling, according to the header.
  int64_t declared_samples() const;
  int64_t file_rate() const;

  /// A line for the user if the file holds less audio than its header says, or more; else empty.
  /// Of an MP3, that is known only at the end.
  std::string warning() const;

  /// Appends the next block to `samples`. Returns false once nothing is left.
  bool read(std::vector<float>& samples);

 private:
  struct Decoder;
  std::unique_ptr<Decoder> decoder_;
};

/// Streams a mono 16-bit WAV, clipping at full scale. The file appears when it is finished.
class WavWriter {
 public:
  WavWriter(const fs::path& path, int64_t rate);
  ~WavWriter();

  void write(std::span<const float> samples);
  void finish();

 private:
  struct Encoder;
  std::unique_ptr<Encoder> encoder_;
};

}  // namespace lockstep::vocoder
