#include "data/audio_file.h"

#include <ATen/ATen.h>
#include <lockstep/core/detail/files.h>
#include <sndfile.h>
#include <soxr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <mutex>
#include <sstream>

namespace lockstep::vocoder {
namespace {

using SoundFile = std::unique_ptr<SNDFILE, decltype(&sf_close)>;

constexpr int kLowestRate = 4000;
constexpr int kHighestRate = 768000;
constexpr int64_t kLongestHeader = 1024;
/// Lossy codecs overshoot full scale a little; unscaled integers in a float file, by far.
constexpr double kLoudestPeak = 16;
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

/// A second handle, for a look at the whole file before it is read.
SoundFile reopen(const fs::path& path, SF_INFO& info) {
  std::string failure;
  SoundFile file = open_sound(path, SFM_READ, info, failure);
  if (!file) throw BadAudio("it cannot be opened (" + failure + ")");
  return file;
}

constexpr const char* kCut =
    " is cut short, as by a copy that failed; using the part that is there";
constexpr const char* kOverlong =
    " is much longer than its header says, as when a recorder is cut off; using the stated part. "
    "`sox --ignore-length IN OUT` recovers the rest";

/// One of the above, or null. libsndfile reads such files without an error, but logs each size in
/// the header, as in "data : 100 (should be 50)".
const char* size_mismatch(SNDFILE* file, int64_t file_bytes) {
  constexpr std::array<std::string_view, 8> kSizes{"RIFF", "RIFX", "riff", "Riff size",
                                                   "FORM", "data", "SSND", "Data Size"};
  std::array<char, 4096> log{};
  sf_command(file, SFC_GET_LOG_INFO, log.data(), log.size());
  std::istringstream lines(log.data());
  for (std::string line; std::getline(lines, line);) {
    const auto name = trim(std::string_view(line).substr(0, line.find(':')));
    if (std::ranges::count(kSizes, name) == 0) continue;
    int64_t stated = 0;
    int64_t present = 0;
    const int found =
        std::sscanf(line.c_str(), "%*[^:]: %" SCNd64 " (should be %" SCNd64, &stated, &present);
    // Programs that write to a pipe state almost nothing, or a size near 2 or 4 GiB.
    if (stated < 64 || (stated >= 0x7F000000 && stated <= int64_t{0x1000000FF})) continue;
    // Some miscount the header, and some append tags.
    if (found == 2 && stated > present + 256) return kCut;
    if (name == "RIFF" && file_bytes > stated + stated / 20 + 4096) return kOverlong;
  }
  return nullptr;
}

/// -1 for each channel that is in opposite phase to the first loud one, and otherwise 1.
std::vector<float> channel_signs(const fs::path& path) {
  SF_INFO info{};
  const SoundFile file = reopen(path, info);
  const int64_t channels = info.channels;
  const auto block = at::empty({kBlockValues / channels, channels}, at::kFloat);
  const auto products = at::zeros({channels, channels}, at::kDouble);
  while (const int64_t frames =
             sf_readf_float(file.get(), block.data_ptr<float>(), block.size(0))) {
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

void check_peak(double peak, double gain) {
  if (peak * gain <= kLoudestPeak) return;
  throw BadAudio("its peak of " + significant(peak, 5) + " is far above full scale, which is 1");
}

struct AudioReader::Decoder {
  fs::path path;
  double rate;
  SF_INFO info{};
  SoundFile file{nullptr, sf_close};
  std::unique_ptr<soxr, decltype(&soxr_delete)> resampler{nullptr, soxr_delete};
  std::vector<float> signs{}, block{};
  int64_t decoded = 0;
  const char* flaw = nullptr;

  double ratio() const { return rate / info.samplerate; }

  /// Leaves the mean of the channels in `block`, which is empty at the end.
  void decode() {
    const int64_t channels = info.channels;
    if (channels > 1 && signs.empty()) signs = channel_signs(path);
    block.resize(kBlockValues);
    const int64_t frames = sf_readf_float(file.get(), block.data(), kBlockValues / channels);
    if (sf_error(file.get()) != SF_ERR_NO_ERROR) {
      throw BadAudio(std::string("it is damaged (") + sf_strerror(file.get()) + ")");
    }
    for (int64_t t = 0; channels > 1 && t < frames; ++t) {
      float sum = 0;
      for (int64_t c = 0; c < channels; ++c) sum += signs[c] * block[t * channels + c];
      block[t] = sum / static_cast<float>(channels);
    }
    block.resize(frames);
    decoded += frames;
    // An MP3's stated length may be an estimate.
    if (frames == 0 && decoded < info.frames - info.frames / 20) flaw = kCut;
    if (!std::ranges::all_of(block, [](float x) { return std::isfinite(x); })) {
      throw BadAudio("it holds samples that are NaN or infinite");
    }
  }

  /// Returns whether anything was appended. An empty block drains the filter.
  bool resample(std::vector<float>& samples) {
    soxr_error_t error = nullptr;
    if (!resampler) {
      resampler.reset(soxr_create(info.samplerate, rate, 1, &error, nullptr, nullptr, nullptr));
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
    : decoder_(new Decoder{path, static_cast<double>(rate)}) {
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
  if (file_rate() < kLowestRate || file_rate() > kHighestRate) {
    throw BadAudio(c10::str("its rate of ", file_rate(), " Hz is outside ", kLowestRate, " to ",
                            kHighestRate, " Hz"));
  }
  const auto bytes = static_cast<int64_t>(fs::file_size(path, error));
  if (decoder_->info.frames == 0 && bytes > kLongestHeader) {
    throw BadAudio(c10::str("its header gives the audio a size of 0 although the file has ", bytes,
                            " bytes, as when it is streamed or a recorder is cut off; rewrite it "
                            "with `ffmpeg -i IN OUT` or `sox --ignore-length IN OUT`"));
  }
  decoder_->flaw = size_mismatch(decoder_->file.get(), bytes);
  // A stream that was encoded through a pipe, or cut off, does not state its length.
  if (decoder_->info.frames == SF_COUNT_MAX) {
    Decoder counter{path, decoder_->rate};
    counter.file = reopen(path, counter.info);
    // Counting needs no pass to find the channels' phases.
    counter.signs.assign(counter.info.channels, 1);
    do {
      counter.decode();
    } while (!counter.block.empty());
    decoder_->info.frames = counter.decoded;
    // Ogg states it on its last page, also in a pipe.
    if ((decoder_->info.format & SF_FORMAT_TYPEMASK) == SF_FORMAT_OGG) decoder_->flaw = kCut;
  }
}

AudioReader::~AudioReader() = default;

int64_t AudioReader::declared_samples() const {
  return std::llround(
      std::min(static_cast<double>(decoder_->info.frames) * decoder_->ratio(), 1e18));
}

int64_t AudioReader::file_rate() const {
  return decoder_->info.samplerate;
}

std::string AudioReader::warning() const {
  return decoder_->flaw != nullptr ? decoder_->path.string() + decoder_->flaw : "";
}

bool AudioReader::read(std::vector<float>& samples) {
  decoder_->decode();
  const auto& block = decoder_->block;
  if (decoder_->info.samplerate != decoder_->rate) {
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

WavWriter::WavWriter(const fs::path& path, int64_t rate) {
  detail::naming_file<UsageError>("write", path, [&] { encoder_.reset(new Encoder{path}); });
  SF_INFO info{};
  info.samplerate = static_cast<int>(rate);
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
