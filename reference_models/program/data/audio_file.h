#pragma once

#include <lockstep/core/error.h>

#include <memory>
#include <optional>
#include <vector>

#include "text.h"

namespace lockstep::vocoder {

/// A recording cannot be used. The message is the reason alone, without the file's name.
class BadAudio : public UsageError {
 public:
  using UsageError::UsageError;
};

/// In any letter case.
bool has_extension(std::string_view name, std::initializer_list<std::string_view> extensions);
/// Whether the extension is that of a format that we decode.
bool has_readable_extension(std::string_view name);
/// The same for any common format with sound in it. The others count as input, and are refused.
bool has_audio_extension(std::string_view name);

/// Throws BadAudio for a peak that only unscaled integers in a file of floats can have.
void check_peak(double peak, double gain);

/// Streams all of a recording as mono samples at `rate`. Throws BadAudio.
class AudioReader {
 public:
  AudioReader(const fs::path& path, int64_t rate);
  ~AudioReader();

  /// The length after resampling, according to the header.
  int64_t declared_samples() const;
  /// So it is for an MP3 without a header.
  bool length_is_estimated() const;
  int64_t file_rate() const;

  /// A line for the user if the file holds less audio than its header says; else empty.
  /// That may be known only at the end.
  std::string warning() const;

  /// Appends the next block to `samples`. Returns false once nothing is left.
  bool read(std::vector<float>& samples);

 private:
  struct Stream;
  std::unique_ptr<Stream> stream_;
};

}  // namespace lockstep::vocoder
