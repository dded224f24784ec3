#include "data/audio_file.h"

#include <lockstep/core/detail/files.h>
#include <lockstep/reference_models/features.h>
#include <sndfile.h>
#include <soxr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <mutex>

namespace lockstep::vocoder {
namespace {

using reference_models::kSampleRate;
using SoundFile = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

constexpr int kLowestRate = 4000;
constexpr int kHighestRate = 768000;
constexpr int64_t kBlockValues = 1 << 15;

/// libsndfile keeps the reason for a failed open in a global.
SoundFile open_sound(const fs::path& path, int mode, SF_INFO& info, std::string& failure) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  SoundFile file(sf_open(path.c_str(), mode, &info), sf_close);
  if (!file) failure = sf_strerror(nullptr);
  if (failure.ends_with('.')) failure.pop_back();
  return file;
}

}  // namespace

bool has_audio_extension(std::string_view name) {
  constexpr std::array<std::string_view, 18> kExtensions{
      ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au",
      ".caf", ".w64", ".rf64", ".sph",
      // These cannot be decoded, and are listed so that they are reported rather than passed over.
      ".m4a", ".aac", ".wma"};
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos &&
         std::ranges::count(kExtensions, lowercase(name.substr(dot))) > 0;
}

struct AudioReader::Decoder {
  SF_INFO info{};
  SoundFile file{nullptr, sf_close};
  std::unique_ptr<soxr, decltype(&soxr_delete)> resampler{nullptr, soxr_delete};
  std::vector<float> block;
  int64_t decoded = 0;

  double ratio() const { return static_cast<double>(kSampleRate) / info.samplerate; }

  /// Leaves the mean of the channels in `block`, which is empty at the end.
  void decode() {
    const int64_t channels = info.channels;
    block.resize(kBlockValues);
    const int64_t frames = sf_readf_float(file.get(), block.data(), kBlockValues / channels);
    if (sf_error(file.get()) != SF_ERR_NO_ERROR) {
      throw BadAudio(std::string("it is damaged (") + sf_strerror(file.get()) + ")");
    }
    for (int64_t t = 0; channels > 1 && t < frames; ++t) {
      float sum = 0;
      for (int64_t c = 0; c < channels; ++c) sum += block[t * channels + c];
      block[t] = sum / static_cast<float>(channels);
    }
    block.resize(frames);
    decoded += frames;
    if (!std::ranges::all_of(block, [](float x) { return std::isfinite(x); })) {
      throw BadAudio("it holds samples that are NaN or infinite");
    }
  }

  /// Returns whether anything was appended. An empty block drains the filter.
  bool resample(std::vector<float>& samples) {
    soxr_error_t error = nullptr;
    if (!resampler) {
      resampler.reset(
          soxr_create(info.samplerate, kSampleRate, 1, &error, nullptr, nullptr, nullptr));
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

AudioReader::AudioReader(const fs::path& path) : decoder_(std::make_unique<Decoder>()) {
  std::error_code error;
  const auto status = fs::status(path, error);
  if (status.type() == fs::file_type::not_found) throw BadAudio("there is no such file");
  if (error || ::access(path.c_str(), R_OK) != 0) {
    throw BadAudio("it cannot be opened (" + (error ? error.message() : std::strerror(errno)) +
                   ")");
  }
  if (!fs::is_regular_file(status)) throw BadAudio("it is not a regular file");
  std::string failure;
  decoder_->file = open_sound(path, SFM_READ, decoder_->info, failure);
  if (!decoder_->file) {
    throw BadAudio(fs::is_empty(path, error)
                       ? "the file is empty"
                       : "it is not readable as WAV, FLAC, Ogg or MP3 (" + failure + ")");
  }
  const int rate = decoder_->info.samplerate;
  if (rate < kLowestRate || rate > kHighestRate) {
    throw BadAudio(c10::str("its rate of ", rate, " Hz is outside ", kLowestRate, " to ",
                            kHighestRate, " Hz"));
  }
  // A stream that was encoded through a pipe, or cut off, does not state its length.
  if (decoder_->info.frames == SF_COUNT_MAX) {
    AudioReader::Decoder counter;
    counter.file = open_sound(path, SFM_READ, counter.info, failure);
    if (!counter.file) throw BadAudio("it cannot be opened (" + failure + ")");
    do {
      counter.decode();
    } while (!counter.block.empty());
    decoder_->info.frames = counter.decoded;
  }
}

AudioReader::~AudioReader() = default;

int64_t AudioReader::declared_samples() const {
  return std::llround(
      std::min(static_cast<double>(decoder_->info.frames) * decoder_->ratio(), 1e18));
}

bool AudioReader::read(std::vector<float>& samples) {
  decoder_->decode();
  const auto& block = decoder_->block;
  if (decoder_->info.samplerate != kSampleRate) {
    return decoder_->resample(samples) || !block.empty();
  }
  samples.insert(samples.end(), block.begin(), block.end());
  return !block.empty();
}

struct WavWriter::Encoder {
  fs::path path;
  detail::FileReplacement replacement{path};
  SoundFile file{nullptr, sf_close};
};

WavWriter::WavWriter(const fs::path& path) {
  detail::naming_file<UsageError>("write", path, [&] { encoder_.reset(new Encoder{path}); });
  SF_INFO info{};
  info.samplerate = kSampleRate;
  info.channels = 1;
  info.format = SF_FORMAT_WAV | SF_FORMAT_PCM_16;
  std::string failure;
  encoder_->file = open_sound(encoder_->replacement.draft(), SFM_WRITE, info, failure);
  if (!encoder_->file) throw UsageError("cannot write " + path.string() + ": " + failure);
  sf_command(encoder_->file.get(), SFC_SET_CLIPPING, nullptr, SF_TRUE);
}

WavWriter::~WavWriter() = default;

void WavWriter::write(std::span<const float> samples) {
  const auto count = static_cast<sf_count_t>(samples.size());
  if (sf_write_float(encoder_->file.get(), samples.data(), count) != count) {
    throw Error("cannot write " + encoder_->path.string() + ": " +
                sf_strerror(encoder_->file.get()));
  }
}

void WavWriter::finish() {
  if (const int error = sf_close(encoder_->file.release()); error != 0) {
    throw Error("cannot write " + encoder_->path.string() + ": " + sf_error_number(error));
  }
  detail::naming_file<Error>("write", encoder_->path, [&] { encoder_->replacement.commit(); });
}

}  // namespace lockstep::vocoder
