#pragma once

#include <cstdint>
#include <vector>

namespace lockstep::vocoder {

inline constexpr int64_t kGeneratedClips = 48;

/// About two seconds of babble: a gliding pitch and fricative noise through moving formants. Each
/// index has its own speaker and syllables, and always gives the same clip.
std::vector<float> generate_speech(int64_t index, int64_t sample_rate);

}  // namespace lockstep::vocoder
