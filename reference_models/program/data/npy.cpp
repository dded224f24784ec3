#include <lockstep/core/detail/files.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <sstream>

#include "data/mel_files.h"

namespace lockstep::vocoder {
namespace {

constexpr uint32_t kMaxNpyHeader = 1 << 16;
constexpr std::string_view kMagic = "\x93NUMPY";

/// The text between `open` and `close` that follows `key` in the header's Python dictionary.
std::string npy_field(const std::string& header, const std::string& key, char open, char close) {
  const size_t begin = header.find(open, header.find(':', header.find("'" + key + "'")));
  if (begin == std::string::npos) throw UsageError("its header has no " + key);
  return header.substr(begin + 1, header.find(close, begin + 1) - begin - 1);
}

class NpyMel final : public MelSource {
 public:
  NpyMel(const fs::path& path, const reference_models::ModelConfig& model, MelLayout layout)
      : mels_(model.mels), audio_(model.audio) {
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    if (error) throw UsageError(error.message());
    file_.open(path, std::ios::binary);
    if (!file_) throw UsageError(std::strerror(errno));
    const std::string header = read_header();
    data_offset_ = file_.tellg();
    parse_type(npy_field(header, "descr", '\'', '\''));
    parse_shape(npy_field(header, "shape", '(', ')'),
                npy_field(header, "fortran_order", ':', ',').find("True") != std::string::npos,
                layout);
    if (size < data_offset_ + extent_.frames * mels_ * element_size()) {
      throw UsageError("it is cut short");
    }
  }

  at::Tensor read(int64_t first, int64_t count) override {
    if (frame_major_) {
      const auto frames = at::empty({count, mels_}, type_);
      read_into(frames, first * mels_);
      return frames.t().to(at::kFloat).contiguous();
    }
    const auto bands = at::empty({mels_, count}, type_);
    for (int64_t band = 0; band < mels_; ++band) {
      read_into(bands[band], band * extent_.frames + first);
    }
    return bands.to(at::kFloat);
  }

 private:
  int64_t element_size() const { return static_cast<int64_t>(c10::elementSize(type_)); }

  std::string read_header() {
    std::array<char, 8> magic{};
    file_.read(magic.data(), magic.size());
    if (std::string_view(magic.data(), kMagic.size()) != kMagic) {
      throw UsageError("it is not a NumPy array; write it with numpy.save");
    }
    uint32_t length = 0;
    file_.read(reinterpret_cast<char*>(&length), magic[6] == 1 ? 2 : 4);
    std::string header(std::min(length, kMaxNpyHeader), ' ');
    if (!file_.read(header.data(), std::ssize(header)) || length > kMaxNpyHeader) {
      throw UsageError("its header is damaged");
    }
    return header;
  }

  void parse_type(const std::string& type) {
    if (type != "<f2" && type != "<f4" && type != "<f8") {
      throw UsageError("its type is '" + type + "'; save it with .astype('float32')");
    }
    type_ = type == "<f4" ? at::kFloat : type == "<f8" ? at::kDouble : at::kHalf;
  }

  void parse_shape(const std::string& text, bool fortran_order, MelLayout layout) {
    std::vector<int64_t> shape;
    std::istringstream numbers(text);
    for (int64_t size = 0; numbers >> size; numbers.ignore(2, ',')) shape.push_back(size);
    while (shape.size() > 2 && shape[0] == 1) shape.erase(shape.begin());
    if (shape.size() != 2 || (shape[0] != mels_ && shape[1] != mels_)) {
      throw UsageError(c10::str("its shape is (", text, "), and the model takes (", mels_,
                                ", frames) or (frames, ", mels_, ")"));
    }
    if (shape[0] == shape[1] && mels_ > 1 && layout == MelLayout::by_shape) {
      throw UsageError(c10::str("its shape is (", text, "), which could be (bands, frames) or ",
                                "(frames, bands); give --mel-layout bands-first or frames-first"));
    }
    const bool bands_first =
        shape[0] == shape[1] ? layout != MelLayout::frames_first : shape[0] == mels_;
    frame_major_ = bands_first == fortran_order;
    const int64_t frames = shape[bands_first ? 1 : 0];
    if (frames < 1) throw UsageError(c10::str("it has ", frames, " frames; give at least one"));
    check_input_length(static_cast<double>(frames) * static_cast<double>(audio_.hop),
                       audio_.sample_rate);
    extent_ = {frames, 0, frames * audio_.hop};
  }

  void read_into(const at::Tensor& values, int64_t element) {
    file_.seekg(data_offset_ + element * element_size());
    if (!file_.read(static_cast<char*>(values.data_ptr()), values.numel() * element_size())) {
      throw Error("the mel changed while it was being read");
    }
  }

  int64_t mels_;
  reference_models::AudioConfig audio_;
  std::ifstream file_;
  int64_t data_offset_ = 0;
  at::ScalarType type_ = at::kFloat;
  bool frame_major_ = false;
};

}  // namespace

std::unique_ptr<MelSource> open_npy(const fs::path& path,
                                    const reference_models::ModelConfig& model, MelLayout layout) {
  return std::make_unique<NpyMel>(path, model, layout);
}

void write_npy(const fs::path& path, MelSource& mel, int64_t bands) {
  constexpr int64_t kPiece = 4096;
  constexpr int64_t kDataOffset = 128;
  constexpr int64_t kWidth = sizeof(float);
  const int64_t frames = mel.extent().frames;
  // Version 1.0, and the length of the rest, which is padded so that the data is aligned.
  std::string header =
      std::string(kMagic) + std::string{1, 0, kDataOffset - 10, 0} +
      c10::str("{'descr': '<f4', 'fortran_order': False, 'shape': (", bands, ", ", frames, "), }");
  header.resize(kDataOffset - 1, ' ');
  detail::naming_file<Error>("write", path, [&] {
    const detail::FileReplacement replacement(path);
    std::ofstream file(replacement.draft(), std::ios::binary);
    file << header << '\n';
    for (int64_t first = 0; first < frames && file; first += kPiece) {
      const auto piece = mel.read(first, std::min(kPiece, frames - first)).contiguous();
      for (int64_t band = 0; band < bands; ++band) {
        file.seekp(kDataOffset + (band * frames + first) * kWidth);
        file.write(static_cast<const char*>(piece[band].const_data_ptr()), piece.size(1) * kWidth);
      }
    }
    file.close();
    if (!file) detail::throw_errno(errno);
    replacement.commit();
  });
}

}  // namespace lockstep::vocoder
