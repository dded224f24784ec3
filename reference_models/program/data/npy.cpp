#include <lockstep/core/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <sstream>

#include "data/mel_source.h"

namespace lockstep::vocoder {
namespace {

constexpr uint32_t kMaxNpyHeader = 1 << 16;
constexpr int64_t kSurveyFrames = 4096;

/// The text between `open` and `close` that follows `key` in the header's Python dictionary.
std::string npy_field(const std::string& header, const std::string& key, char open, char close) {
  const size_t begin = header.find(open, header.find(':', header.find("'" + key + "'")));
  if (begin == std::string::npos) throw UsageError("its header has no " + key);
  return header.substr(begin + 1, header.find(close, begin + 1) - begin - 1);
}

class NpyMel final : public MelSource {
 public:
  NpyMel(const fs::path& path, const reference_models::ModelConfig& model)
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
                npy_field(header, "fortran_order", ':', ',').find("True") != std::string::npos);
    if (size < data_offset_ + extent_.frames * mels_ * element_size()) {
      throw UsageError("it is cut short");
    }
    check_values(model.architecture);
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
    if (std::string_view(magic.data(), 6) != "\x93NUMPY") {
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

  void parse_shape(const std::string& text, bool fortran_order) {
    std::vector<int64_t> shape;
    std::istringstream numbers(text);
    for (int64_t size = 0; numbers >> size; numbers.ignore(2, ',')) shape.push_back(size);
    while (shape.size() > 2 && shape[0] == 1) shape.erase(shape.begin());
    if (shape.size() != 2 || (shape[0] != mels_ && shape[1] != mels_)) {
      throw UsageError(c10::str("its shape is (", text, "), and the model takes (", mels_,
                                ", frames) or (frames, ", mels_, ")"));
    }
    const bool bands_first = shape[0] == mels_;
    frame_major_ = bands_first == fortran_order;
    const int64_t frames = shape[bands_first ? 1 : 0];
    if (frames < 1) throw UsageError(c10::str("it has ", frames, " frames; give at least one"));
    check_input_length(static_cast<double>(frames) * static_cast<double>(audio_.hop),
                       audio_.sample_rate);
    extent_ = {frames, 0, frames * audio_.hop};
  }

  /// A mel on another scale would give noise, with nothing to say why.
  void check_values(reference_models::Architecture architecture) {
    float lowest = std::numeric_limits<float>::max();
    float highest = -lowest;
    MelTally tally;
    for (int64_t first = 0; first < extent_.frames; first += kSurveyFrames) {
      const auto mel = NpyMel::read(first, std::min(kSurveyFrames, extent_.frames - first));
      if (!mel.isfinite().all().item<bool>()) throw UsageError("it holds NaN or infinity");
      lowest = std::min(lowest, mel.min().item<float>());
      highest = std::max(highest, mel.max().item<float>());
      tally.add(mel);
    }
    findings_.statistics = tally.statistics();
    const bool normalized = architecture == reference_models::Architecture::FloWaveNet;
    // With room for a predicted mel, which overshoots.
    if (normalized ? lowest < -0.5 || highest > 1.5 : lowest < -20 || lowest >= 0 || highest > 8) {
      throw UsageError("its values run from " + significant(lowest) + " to " +
                       significant(highest) + ", but " +
                       (normalized ? "FloWaveNet takes decibels scaled to between 0 and 1"
                                   : "WaveGlow takes log magnitudes, from -11.5 to about 2") +
                       "; docs/vocoder-inputs.md defines the features");
    }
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
                                    const reference_models::ModelConfig& model) {
  try {
    return std::make_unique<NpyMel>(path, model);
  } catch (const UsageError& problem) {
    throw UsageError("cannot use " + path.string() + ": " + problem.what());
  }
}

}  // namespace lockstep::vocoder
