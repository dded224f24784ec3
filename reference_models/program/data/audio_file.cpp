#include "data/audio_file.h"

#include <ATen/ATen.h>
#include <lockstep/reference_models/features.h>
#include <soxr.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "data/decoder.h"

namespace lockstep::vocoder {
namespace {

constexpr int kLowestRate = 4000;
constexpr int kHighestRate = 768000;
constexpr int64_t kBlockValues = 1 << 15;
/// A lossy codec's count may be off by two of its frames.
constexpr int64_t kMiscounted = 2304;

/// -1 for each channel that is in opposite phase to the first loud one, and otherwise 1.
std::vector<float> channel_signs(const fs::path& path) {
  const auto file = open_decoder(path);
  const int64_t channels = file->channels;
  const auto block = at::empty({kBlockValues / channels, channels}, at::kFloat);
  const auto products = at::zeros({channels, channels}, at::kDouble);
  while (const int64_t frames = file->read(block.data_ptr<float>(), block.size(0))) {
    const auto values = block.slice(0, 0, frames).to(at::kDouble);
    const auto centred = values - values.mean(0);
    products.addmm_(centred.t(), centred);
  }
  const auto power = products.diagonal();
  const auto first = (power >= power.max() / 100).to(at::kByte).argmax().item<int64_t>();
  const auto opposed = products[first] < (power * power[first]).sqrt() * -0.5;
  const auto signs = 1 - 2 * opposed.to(at::kFloat);
  return {signs.const_data_ptr<float>(), signs.const_data_ptr<float>() + channels};
}

}  // namespace

bool has_extension(std::string_view name, std::initializer_list<std::string_view> extensions) {
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos &&
         std::ranges::count(extensions, lowercase(name.substr(dot))) > 0;
}

bool has_readable_extension(std::string_view name) {
  return has_extension(name, {".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif",
                              ".aiff", ".aifc", ".au", ".caf", ".w64", ".rf64", ".sph"});
}

bool has_audio_extension(std::string_view name) {
  return has_readable_extension(name) ||
         has_extension(name, {".m4a", ".m4b", ".aac", ".wma", ".amr", ".mp4", ".mov", ".webm",
                              ".mkv", ".mka", ".3gp"});
}

void check_peak(double peak, double gain) {
  if (peak * gain <= reference_models::kLoudestPeak) return;
  throw BadAudio("its peak of " + significant(peak, 5) + " is far above full scale, which is 1");
}

struct AudioReader::Stream {
  fs::path path;
  double rate;
  std::unique_ptr<Decoder> file{};
  std::unique_ptr<soxr, decltype(&soxr_delete)> resampler{nullptr, soxr_delete};
  std::vector<float> signs{}, block{};
  int64_t stated = 0, decoded = 0;

  /// Leaves the mean of the channels in `block`, which is empty at the end.
  void decode() {
    const int64_t channels = file->channels;
    if (channels > 1 && signs.empty()) signs = channel_signs(path);
    block.resize(kBlockValues);
    const int64_t frames = file->read(block.data(), kBlockValues / channels);
    for (int64_t t = 0; channels > 1 && t < frames; ++t) {
      float sum = 0;
      for (int64_t c = 0; c < channels; ++c) sum += signs[c] * block[t * channels + c];
      block[t] = sum / static_cast<float>(channels);
    }
    block.resize(frames);
    decoded += frames;
    if (frames == 0 && !file->frames_are_estimated && decoded < stated - kMiscounted)
      file->is_cut = true;
    if (!std::ranges::all_of(block, [](float x) { return std::isfinite(x); })) {
      throw BadAudio("it holds samples that are NaN or infinite");
    }
  }

  /// Returns whether anything was appended. An empty block drains the filter.
  bool resample(std::vector<float>& samples) {
    soxr_error_t error = nullptr;
    if (!resampler) {
      resampler.reset(
          soxr_create(static_cast<double>(file->rate), rate, 1, &error, nullptr, nullptr, nullptr));
    }
    const size_t before = samples.size();
    for (size_t used = 0; error == nullptr;) {
      const size_t end = samples.size();
      size_t taken = 0;
      size_t made = 0;
      samples.resize(end + kBlockValues);
      error = soxr_process(resampler.get(), block.empty() ? nullptr : &block[used],
                           block.size() - used, &taken, &samples[end], kBlockValues, &made);
      samples.resize(end + made);
      used += taken;
      if (error == nullptr && used == block.size()) return samples.size() > before;
    }
    throw BadAudio(std::string("it cannot be resampled (") + error + ")");
  }
};

AudioReader::AudioReader(const fs::path& path, int64_t rate)
    : stream_(new Stream{path, static_cast<double>(rate)}) {
  std::error_code error;
  const auto status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) throw BadAudio("there is no such file");
  if (error || ::access(path.c_str(), R_OK) != 0) {
    throw BadAudio("it cannot be opened (" + (error ? error.message() : std::strerror(errno)) +
                   ")");
  }
  if (!fs::is_regular_file(status)) throw BadAudio("it is not a regular file");
  if (fs::is_empty(path, error)) throw BadAudio("the file is empty");
  stream_->file = open_decoder(path);
  if (file_rate() < kLowestRate || file_rate() > kHighestRate) {
    throw BadAudio(c10::str("its rate of ", file_rate(), " Hz is outside ", kLowestRate, " to ",
                            kHighestRate, " Hz"));
  }
  if (const auto frames = stream_->file->frames) {
    stream_->stated = *frames;
    return;
  }
  // A stream that was encoded through a pipe, or cut off, does not state its length.
  const auto counter = open_decoder(path);
  std::vector<float> block(kBlockValues);
  while (const int64_t frames = counter->read(block.data(), kBlockValues / counter->channels))
    stream_->stated += frames;
  stream_->file->is_cut = counter->is_cut;
}

AudioReader::~AudioReader() = default;

int64_t AudioReader::declared_samples() const {
  const double ratio = stream_->rate / static_cast<double>(file_rate());
  return std::llround(std::min(static_cast<double>(stream_->stated) * ratio, 1e18));
}

bool AudioReader::length_is_estimated() const {
  return stream_->file->frames_are_estimated;
}

int64_t AudioReader::file_rate() const {
  return stream_->file->rate;
}

std::string AudioReader::warning() const {
  if (!stream_->file->is_cut) return "";
  return stream_->path.string() +
         " is cut short or damaged, so a part of its sound is missing; using the rest";
}

bool AudioReader::read(std::vector<float>& samples) {
  stream_->decode();
  const auto& block = stream_->block;
  if (static_cast<double>(file_rate()) != stream_->rate)
    return stream_->resample(samples) || !block.empty();
  samples.insert(samples.end(), block.begin(), block.end());
  return !block.empty();
}

}  // namespace lockstep::vocoder
