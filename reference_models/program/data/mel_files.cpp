#include "data/mel_files.h"

#include <algorithm>

#include "data/audio_file.h"

namespace lockstep::vocoder {
namespace {

using reference_models::MelFeatures;

/// Reads the file twice: once for its length and peak, and once through a sliding buffer.
class RecordingMel final : public MelSource {
 public:
  RecordingMel(const fs::path& path, const reference_models::ModelConfig& model, bool scale)
      : features_(model), reader_(path, model.audio.sample_rate) {
    const auto& audio = features_.audio();
    check_input_length(static_cast<double>(reader_.declared_samples()), audio.sample_rate);
    float peak = 0;
    int64_t samples = 0;
    AudioReader survey(path, audio.sample_rate);
    for (std::vector<float> block; survey.read(block); block.clear()) {
      for (const float sample : block) peak = std::max(peak, std::abs(sample));
      samples += std::ssize(block);
      check_input_length(static_cast<double>(samples), audio.sample_rate);
    }
    if (samples <= audio.fft_size / 2) {
      throw BadAudio(c10::str("it is too short: ", samples, " samples, and analysis needs ",
                              audio.fft_size / 2 + 1));
    }
    gain_ = scale ? features_.gain(peak) : 1;
    check_peak(peak, gain_);
    extent_ = {audio.frames_in(samples), features_.lead(samples), samples};
    findings_.resampled = survey.file_rate() != audio.sample_rate;
    findings_.warning = survey.warning();
  }

  at::Tensor read(int64_t first, int64_t count) override {
    const auto& audio = features_.audio();
    const auto positions = audio.positions(extent_.samples, first, count);
    // A window's worth is kept behind, for the mirror image at the end.
    const int64_t passed =
        std::clamp<int64_t>(first * audio.hop - audio.fft_size - start_, 0, std::ssize(buffer_));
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

void check_input_length(double samples, int64_t sample_rate) {
  constexpr double kWavSamples = (int64_t{1} << 31) - 1024;
  const double hour = 3600 * static_cast<double>(sample_rate);
  const double limit = std::min(24.0, kWavSamples / hour);
  if (samples / hour <= limit) return;
  throw UsageError(c10::str("it lasts ", significant(samples / hour, 4),
                            " hours, and the limit at this sample rate is ", significant(limit),
                            " hours; split it"));
}

bool is_npy(std::string_view name) {
  return has_extension(name, {".npy"});
}

bool is_pytorch_mel(std::string_view name) {
  return has_extension(name, {".pt", ".pth"});
}

std::unique_ptr<MelSource> open_recording(const fs::path& path,
                                          const reference_models::ModelConfig& model, bool scale) {
  try {
    return std::make_unique<RecordingMel>(path, model, scale);
  } catch (const UsageError& problem) {
    throw UsageError("cannot use " + path.string() + ": " + problem.what());
  }
}

std::unique_ptr<MelSource> open_mel(const fs::path& path,
                                    const reference_models::ModelConfig& model, MelLayout layout) {
  if (!is_npy(path.native()) && !is_pytorch_mel(path.native())) return open_recording(path, model);
  try {
    if (is_pytorch_mel(path.native()))
      throw UsageError(
          "only PyTorch reads it; convert a mel with `lockstep-convert IN.pt OUT.npy`");
    auto mel = open_npy(path, model, layout);
    mel->survey(model.architecture);
    return mel;
  } catch (const UsageError& problem) {
    throw UsageError("cannot use " + path.string() + ": " + problem.what());
  }
}

}  // namespace lockstep::vocoder
