#pragma once

// A decoder gives all of the sound in its file, or throws BadAudio.

#include "data/audio_file.h"

namespace lockstep::vocoder {

class Decoder {
 public:
  virtual ~Decoder() = default;

  /// Fills `values` with up to so many frames of all channels, and returns how many: 0 at the end.
  virtual int64_t read(float* values, int64_t count) = 0;

  int64_t rate = 0;
  int64_t channels = 0;
  /// According to the header, if that says.
  std::optional<int64_t> frames;
  bool frames_are_estimated = false;
  /// A part of the file is missing. That may show only once it has been read.
  bool is_cut = false;
};

/// For whatever libsndfile or libmpg123 reads.
std::unique_ptr<Decoder> open_decoder(const fs::path& path);

/// Null if no MPEG audio is found.
std::unique_ptr<Decoder> open_mpeg(const fs::path& path);

}  // namespace lockstep::vocoder
