#include "output/sound_writer.h"

#include <lockstep/core/detail/files.h>

#include <fstream>
#include <iomanip>
#include <optional>
#include <sstream>

#include "data/sndfile_handle.h"
#include "random.h"

namespace lockstep::vocoder {
namespace {

/// The file's comment is this and a checksum of all that follows. Editors keep comments, so the
/// words alone would not do.
constexpr std::string_view kComment = "Written by lockstep-vocoder, checksum ";
constexpr int kDigits = 16;

struct Seal {
  std::streamoff place;
  std::string stored, actual;
};

std::optional<Seal> seal_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(1024, '\0');
  file.read(block.data(), std::ssize(block));
  const size_t comment = block.find(kComment);
  if (comment == std::string::npos) return std::nullopt;
  const size_t place = comment + kComment.size();
  Seal seal{static_cast<std::streamoff>(place), block.substr(place, kDigits), ""};
  file.clear();
  file.seekg(seal.place + kDigits);
  uint64_t hash = 0;
  block.resize(1 << 16);
  while (file.read(block.data(), std::ssize(block)).gcount() > 0)
    hash = stable_hash(std::string_view(block.data(), file.gcount()), hash);
  seal.actual =
      (std::ostringstream() << std::hex << std::setw(kDigits) << std::setfill('0') << hash).str();
  return seal;
}

}  // namespace

struct SoundWriter::Encoder {
  fs::path path;
  detail::FileReplacement replacement{path};
  SoundFile file{nullptr, sf_close};
};

SoundWriter::SoundWriter(const fs::path& path, int64_t rate) {
  detail::naming_file<UsageError>("write", path, [&] { encoder_.reset(new Encoder{path}); });
  SF_INFO info{};
  info.samplerate = static_cast<int>(rate);
  info.channels = 1;
  const bool is_flac = lowercase(path.extension().native()) == ".flac";
  info.format = (is_flac ? SF_FORMAT_FLAC : SF_FORMAT_WAV) | SF_FORMAT_PCM_16;
  std::string failure;
  encoder_->file = open_sound(
      [&] { return sf_open(encoder_->replacement.draft().c_str(), SFM_WRITE, &info); }, failure);
  if (!encoder_->file) throw UsageError("cannot write " + path.string() + ": " + failure);
  sf_command(encoder_->file.get(), SFC_SET_CLIPPING, nullptr, SF_TRUE);
  const std::string comment = std::string(kComment) + std::string(kDigits, '0');
  sf_set_string(encoder_->file.get(), SF_STR_COMMENT, comment.c_str());
}

SoundWriter::~SoundWriter() = default;

void SoundWriter::write(std::span<const float> samples) {
  const auto count = static_cast<sf_count_t>(samples.size());
  if (sf_write_float(encoder_->file.get(), samples.data(), count) != count) {
    throw Error("cannot write " + encoder_->path.string() + ": " +
                sf_strerror(encoder_->file.get()));
  }
}

void SoundWriter::finish() {
  detail::naming_file<Error>("write", encoder_->path, [&] {
    if (const int error = sf_close(encoder_->file.release()); error != 0)
      throw detail::FileFault(sf_error_number(error));
    const fs::path& draft = encoder_->replacement.draft();
    const auto seal = seal_of(draft);
    std::fstream file(draft, std::ios::in | std::ios::out | std::ios::binary);
    if (!seal || !(file.seekp(seal->place) << seal->actual << std::flush))
      detail::throw_errno(errno);
    encoder_->replacement.commit();
  });
}

bool is_our_sound(const fs::path& file) {
  std::error_code error;
  const auto seal = fs::is_regular_file(file, error) ? seal_of(file) : std::nullopt;
  return seal && seal->stored == seal->actual;
}

}  // namespace lockstep::vocoder
