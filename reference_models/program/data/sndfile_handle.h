#pragma once

#include <sndfile.h>

#include <memory>
#include <mutex>
#include <string>

namespace lockstep::vocoder {

using SoundFile = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

/// libsndfile keeps the reason for a failed open in a global.
inline std::mutex sndfile_mutex;

/// What `open` returns. If that is null, `failure` says why.
template <typename Open>
SoundFile open_sound(const Open& open, std::string& failure) {
  const std::lock_guard lock(sndfile_mutex);
  SoundFile file(open(), sf_close);
  if (!file) failure = sf_strerror(nullptr);
  if (failure.ends_with('.')) failure.pop_back();
  return file;
}

}  // namespace lockstep::vocoder
