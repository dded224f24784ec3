// libsndfile stops without an error where a header or a first stream ends. So it reads through us,
// and what it has left unread at the end must prove to be no sound.

#include <algorithm>
#include <array>
#include <cinttypes>
#include <fstream>
#include <sstream>

#include "data/decoder.h"
#include "data/sndfile_handle.h"

namespace lockstep::vocoder {
namespace {

constexpr const char* kJoined = "files were joined byte by byte, join those with `sox A B OUT.wav`";
constexpr int64_t kLongestHeader = 1024;
/// So few unread bytes are a short tag, or too little sound to hear.
constexpr int64_t kHarmlessBytes = 512;
/// Ogg and FLAC read ahead, and must not get far past their end that way.
constexpr int64_t kReadAhead = 256;

std::string log_of(SNDFILE* file) {
  std::array<char, 4096> log{};
  sf_command(file, SFC_GET_LOG_INFO, log.data(), log.size());
  return log.data();
}

/// libsndfile reads a cut or damaged file without an error. But it logs holes in an Ogg stream, and
/// each size in a header, as in "data : 100 (should be 50)". It logs nothing for a cut NIST file.
bool tells_of_loss(const std::string& log, bool has_length) {
  const auto says = [&](const char* words) { return log.find(words) != std::string::npos; };
  // ffmpeg's segments lack the mark of the end too, but their last page is whole, and has a length.
  if (says("reports a hole") || (says("without an End-Of-Stream") && !has_length)) return true;
  constexpr std::array<std::string_view, 8> kSizes{"RIFF", "RIFX", "riff", "Riff size",
                                                   "FORM", "data", "SSND", "Data Size"};
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    const auto name = trim(std::string_view(line).substr(0, line.find(':')));
    int64_t stated = 0;
    int64_t present = 0;
    if (std::ranges::count(kSizes, name) == 0 ||
        std::sscanf(line.c_str(), "%*[^:]: %" SCNd64 " (should be %" SCNd64, &stated, &present) !=
            2)
      continue;
    // Programs that write to a pipe state a size near 2 or 4 GiB, and some miscount the header.
    const bool is_placeholder = stated >= 0x7F000000 && stated <= int64_t{0x1000000FF};
    if (!is_placeholder && stated > present + 256) return true;
  }
  return false;
}

/// The size of the tag or the chunk of metadata that starts with `head`, or 0 if it is neither.
uint64_t metadata_size(std::string_view head, int format) {
  const auto number = [&](size_t at, size_t bytes, bool big_endian, int bits = 8) {
    uint64_t value = 0;
    for (size_t k = 0; k < bytes; ++k)
      value = value << bits | static_cast<uint8_t>(head[at + (big_endian ? k : bytes - 1 - k)]);
    return value;
  };
  const std::string_view name = head.substr(0, 4);
  if (name.starts_with("ID3") && name[3] < ' ') return 10 + number(6, 4, true, 7);
  if (head.starts_with("APETAGEX")) return 32 + number(12, 4, false);
  constexpr std::array<std::string_view, 8> kSound{"RIFF", "RIFX", "RF64", "riff",
                                                   "FORM", "caff", "data", "SSND"};
  if (!std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; }) ||
      std::ranges::count(kSound, name) > 0)
    return 0;
  switch (format & SF_FORMAT_TYPEMASK) {
    case SF_FORMAT_WAV:
    case SF_FORMAT_WAVEX:
    case SF_FORMAT_RF64:
      return 8 + number(4, 4, (format & SF_FORMAT_ENDMASK) == SF_ENDIAN_BIG);
    case SF_FORMAT_AIFF:
      return 8 + number(4, 4, true);
    case SF_FORMAT_CAF:
      return 12 + number(4, 8, true);
    case SF_FORMAT_W64:
      return number(16, 8, false);
    default:
      return 0;
  }
}

class SndfileDecoder final : public Decoder {
 public:
  explicit SndfileDecoder(const fs::path& path) : stream_(path, std::ios::binary) {
    // Taggers put ID3 in front of any format.
    for (std::string head; (head = head_at(0)).starts_with("ID3") && metadata_size(head, 0) > 0;)
      start_ += static_cast<int64_t>(metadata_size(head, 0));
    size_ = seek(0, SEEK_END, this);
  }

  bool starts_as_mpeg() {
    const std::string head = head_at(0);
    // Eleven bits of ones and a layer, which AAC lacks.
    return head[0] == '\xFF' && (head[1] & 0xE0) == 0xE0 && (head[1] & 0x06) != 0;
  }

  /// Returns why it failed, or nothing.
  std::string open() {
    seek(0, SEEK_SET, this);
    std::string failure;
    SF_VIRTUAL_IO io{[](void* self) { return of(self).size_; }, seek, fill, nullptr,
                     [](void* self) { return of(self).position_; }};
    file_ = open_sound([&] { return sf_open_virtual(&io, SFM_READ, &info_, this); }, failure);
    if (!file_) return failure;
    rate = info_.samplerate;
    channels = info_.channels;
    const int type = info_.format & SF_FORMAT_TYPEMASK;
    const std::string log = log_of(file_.get());
    if (type == SF_FORMAT_W64) end_at_stated_size(log);
    if (info_.frames != SF_COUNT_MAX) frames = info_.frames;
    is_stream_ = type == SF_FORMAT_OGG || type == SF_FORMAT_FLAC;
    is_cut = tells_of_loss(log, frames.has_value());
    return "";
  }

  /// As numbers, since libsndfile before 1.1 lacks the names of the three layers.
  bool is_mpeg() const { return (info_.format & SF_FORMAT_SUBMASK & ~3) == 0x80; }
  bool hides_its_sound() const { return info_.frames == 0 && size_ > kLongestHeader; }

  int64_t read(float* values, int64_t count) override {
    // Asked for more, libsndfile would read past the sound.
    const int64_t got = sf_readf_float(file_.get(), values, std::min(count, info_.frames - done_));
    if (sf_error(file_.get()) != SF_ERR_NO_ERROR)
      throw BadAudio(c10::str("it is damaged (", sf_strerror(file_.get()),
                              "); `ffmpeg -i IN OUT.wav` may mend it"));
    done_ += got;
    if (got > 0) return got;
    is_cut = tells_of_loss(log_of(file_.get()), frames.has_value());
    require_no_more_sound();
    return 0;
  }

 private:
  static SndfileDecoder& of(void* self) { return *static_cast<SndfileDecoder*>(self); }

  static sf_count_t seek(sf_count_t offset, int whence, void* self) {
    std::filebuf& buffer = *of(self).stream_.rdbuf();
    const auto from = whence == SEEK_SET   ? std::ios::beg
                      : whence == SEEK_CUR ? std::ios::cur
                                           : std::ios::end;
    const int64_t start = of(self).start_;
    const sf_count_t reached = buffer.pubseekoff(offset + (whence == SEEK_SET ? start : 0), from);
    return reached < 0 ? reached : of(self).position_ = reached - start;
  }

  static sf_count_t fill(void* bytes, sf_count_t count, void* self) {
    std::ifstream& stream = of(self).stream_;
    stream.clear();
    stream.read(static_cast<char*>(bytes),
                of(self).is_stream_ ? std::min(count, kReadAhead) : count);
    of(self).position_ += stream.gcount();
    return stream.gcount();
  }

  std::string head_at(int64_t at) {
    std::string head(kReadAhead, '\0');
    if (seek(at, SEEK_SET, this) >= 0) fill(head.data(), kReadAhead, this);
    return head;
  }

  /// libsndfile takes all the rest of a W64 file for sound, later chunks included.
  void end_at_stated_size(const std::string& log) {
    constexpr int64_t kChunkHeader = 24;
    const size_t line = log.find("\ndata : ");
    const int64_t rest = size_ - position_;
    if (line == std::string::npos || info_.frames == 0 || rest < info_.frames) return;
    const int64_t stated = std::strtoll(&log[line + 8], nullptr, 10) - kChunkHeader;
    info_.frames = std::clamp<int64_t>(stated / (rest / info_.frames), 0, info_.frames);
  }

  void require_no_more_sound() {
    for (int64_t at = position_; size_ - at > kHarmlessBytes;) {
      const std::string head = head_at(at);
      const size_t padding = std::min(head.find_first_not_of('\0'), head.size());
      const uint64_t step = padding > 0 ? padding : metadata_size(head, info_.format);
      if (step == 0 || std::cmp_greater(step, size_ - at)) {
        throw BadAudio(c10::str("its sound is stated to end after ",
                                fixed(static_cast<double>(done_) / static_cast<double>(rate), 1),
                                " s, but ", size_ - at, " more bytes follow. ",
                                is_stream_ ? "Make one stream of it with `ffmpeg -i IN OUT.wav`"
                                           : c10::str("If a recorder was cut off, mend it with "
                                                      "`sox --ignore-length IN OUT.wav`. If ",
                                                      kJoined)));
      }
      at += static_cast<int64_t>(step);
    }
    seek(0, SEEK_END, this);
  }

  std::ifstream stream_;
  /// In the file. The size and the position count from here.
  int64_t start_ = 0;
  int64_t size_ = 0, position_ = 0, done_ = 0;
  bool is_stream_ = false;
  SF_INFO info_{};
  SoundFile file_{nullptr, sf_close};
};

}  // namespace

std::unique_ptr<Decoder> open_decoder(const fs::path& path) {
  auto decoder = std::make_unique<SndfileDecoder>(path);
  if (auto mpeg = decoder->starts_as_mpeg() ? open_mpeg(path) : nullptr) return mpeg;
  const std::string failure = decoder->open();
  // An MP3 may also lie in a WAV file, or start with anything.
  if (failure.empty() ? decoder->is_mpeg() : lowercase(path.extension().native()) == ".mp3") {
    if (auto mpeg = open_mpeg(path)) return mpeg;
  }
  // So libsndfile words it when it meets that marker again.
  if (failure.find("'RIFF' chunk") != std::string::npos ||
      failure.find("'FORM' marker") != std::string::npos)
    throw BadAudio(c10::str("it has a second header. If ", kJoined));
  if (!failure.empty()) {
    throw BadAudio("it is not readable as WAV, FLAC, Ogg or MP3 (" + failure +
                   "); if it is audio, convert it with `ffmpeg -i IN OUT.wav`");
  }
  if (decoder->hides_its_sound()) {
    throw BadAudio(
        "its header gives the audio a size of 0 although more follows, as when it is streamed or a "
        "recorder is cut off; rewrite it with `sox --ignore-length IN OUT.wav`, or else with "
        "ffmpeg");
  }
  return decoder;
}

}  // namespace lockstep::vocoder
