#pragma once

#include <memory>
#include <span>

#include "values.h"

namespace lockstep::vocoder {

/// Streams mono 16-bit sound, clipping at full scale: as FLAC if the name ends so, and else as WAV.
/// The file appears when it is finished.
class SoundWriter {
 public:
  SoundWriter(const fs::path& path, int64_t rate);
  ~SoundWriter();

  void write(std::span<const float> samples);
  void finish();

 private:
  struct Encoder;
  std::unique_ptr<Encoder> encoder_;
};

/// Whether a SoundWriter wrote `file`, and nothing has changed it since.
bool is_our_sound(const fs::path& file);

}  // namespace lockstep::vocoder
