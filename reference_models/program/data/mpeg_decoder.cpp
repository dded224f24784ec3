// libsndfile stops an MP3 at its stated or estimated length, so that it cuts one that was written
// to a pipe, or joined from several. libmpg123, which it calls, reads on to the end.

#include <mpg123.h>

#include "data/decoder.h"

namespace lockstep::vocoder {
namespace {

class MpegDecoder final : public Decoder {
 public:
  bool open(const fs::path& path) {
    if (!handle_) return false;
    mpg123_param(handle_.get(), MPG123_FLAGS, MPG123_FORCE_FLOAT | MPG123_GAPLESS | MPG123_QUIET,
                 0);
    if (mpg123_open(handle_.get(), path.c_str()) != MPG123_OK) return false;
    std::tie(rate, channels) = format();
    // Only now: junk may precede the first frame, but a search without limit finds one in any file.
    mpg123_param(handle_.get(), MPG123_ADD_FLAGS, MPG123_NO_RESYNC, 0);
    mpg123_param(handle_.get(), MPG123_RESYNC_LIMIT, -1, 0);
    if (const int64_t length = mpg123_length(handle_.get()); length > 0) frames = length;
    long delay = -1;
    mpg123_getstate(handle_.get(), MPG123_ENC_DELAY, &delay, nullptr);
    frames_are_estimated = delay < 0;
    return channels > 0;
  }

  int64_t read(float* values, int64_t count) override {
    const size_t frame_bytes = channels * sizeof(float);
    size_t bytes = 0;
    for (int status = MPG123_OK; bytes == 0 && status != MPG123_DONE;) {
      status = mpg123_read(handle_.get(), values, count * frame_bytes, &bytes);
      if (status == MPG123_NEW_FORMAT && format() != std::pair(rate, channels)) {
        throw BadAudio(
            "its rate or its channels change partway, as when files are joined or it is no MP3; "
            "convert it with `ffmpeg -i IN OUT.wav`");
      }
      // The last frame of a cut file.
      if (status == MPG123_NEED_MORE || mpg123_errcode(handle_.get()) == MPG123_ERR_READER) break;
      // What is neither a frame nor a tag is harmless if no more sound follows it.
      if (status == MPG123_ERR && !std::exchange(has_gap_, true)) {
        mpg123_param(handle_.get(), MPG123_REMOVE_FLAGS, MPG123_NO_RESYNC, 0);
        continue;
      }
      is_cut = is_cut || (has_gap_ && bytes > 0);
      if (status == MPG123_ERR)
        throw BadAudio(c10::str("it is damaged (", mpg123_strerror(handle_.get()), ")"));
    }
    return static_cast<int64_t>(bytes / frame_bytes);
  }

 private:
  std::pair<int64_t, int64_t> format() const {
    long hertz = 0;
    int count = 0;
    mpg123_getformat(handle_.get(), &hertz, &count, nullptr);
    return {hertz, count};
  }

  bool has_gap_ = false;
  std::unique_ptr<mpg123_handle, decltype(&mpg123_delete)> handle_{mpg123_new(nullptr, nullptr),
                                                                   mpg123_delete};
};

}  // namespace

std::unique_ptr<Decoder> open_mpeg(const fs::path& path) {
  auto decoder = std::make_unique<MpegDecoder>();
  return decoder->open(path) ? std::move(decoder) : nullptr;
}

}  // namespace lockstep::vocoder
