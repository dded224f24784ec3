#include "data/mel_source.h"

#include <algorithm>

#include "data/audio_file.h"

namespace lockstep::vocoder {
namespace {

using reference_models::kHop;
using reference_models::kWindow;
using reference_models::MelFeatures;

/// Reads the file twice: once for its length and peak, and once through a sliding buffer.
class RecordingMel final : public MelSource {
 public:
  RecordingMel(const fs::path& path, const reference_models::ModelConfig& model, bool scale)
      : features_(model), reader_(path) {
    float peak = 0;
    int64_t samples = 0;
    AudioReader survey(path);
    for (std::vector<float> block; survey.read(block); block.clear()) {
      for (const float sample : block) peak = std::max(peak, std::abs(sample));
      samples += std::ssize(block);
      if (samples > kMaxInputSeconds * reference_models::kSampleRate) {
        throw BadAudio("it is longer than 24 hours");
      }
    }
    if (samples <= kWindow / 2) {
      throw BadAudio(
          c10::str("it is too short: ", samples, " samples, and analysis needs ", kWindow / 2 + 1));
    }
    gain_ = scale ? features_.gain(peak) : 1;
    extent_ = {MelFeatures::frames_in(samples), features_.lead(samples), samples};
  }

  at::Tensor read(int64_t first, int64_t count) override {
    const auto positions = MelFeatures::positions(extent_.samples, first, count);
    // A window's worth is kept behind, for the mirror image at the end.
    const int64_t passed =
        std::clamp<int64_t>(first * kHop - kWindow - start_, 0, std::ssize(buffer_));
    buffer_.erase(buffer_.begin(), buffer_.begin() + passed);
    start_ += passed;
    for (const auto last = positions.max().item<int64_t>(); start_ + std::ssize(buffer_) <= last;) {
      if (!reader_.read(buffer_)) throw Error("the recording changed while it was being read");
    }
    const auto buffer = at::from_blob(buffer_.data(), {std::ssize(buffer_)}, at::kFloat);
    return features_.analyze(buffer.index_select(0, positions - start_) * gain_);
  }

 private:
  MelFeatures features_;
  AudioReader reader_;
  double gain_ = 1;
  std::vector<float> buffer_;
  int64_t start_ = 0;
};

}  // namespace

std::unique_ptr<MelSource> open_recording(const fs::path& path,
                                          const reference_models::ModelConfig& model, bool scale) {
  try {
    return std::make_unique<RecordingMel>(path, model, scale);
  } catch (const BadAudio& problem) {
    throw UsageError("cannot use " + path.string() + ": " + problem.what());
  }
}

std::unique_ptr<MelSource> open_mel(const fs::path& path,
                                    const reference_models::ModelConfig& model) {
  return lowercase(path.extension().native()) == ".npy" ? open_npy(path, model)
                                                        : open_recording(path, model);
}

}  // namespace lockstep::vocoder
