#include "fixtures.h"

#include <ATen/Parallel.h>
#include <torch/utils.h>

#include <numbers>

#include "data/audio_file.h"

namespace lockstep::vocoder {
namespace {

/// The models here are so small that a second thread only waits, the longer the busier the machine.
class OneThread : public ::testing::Environment {
  void SetUp() override { at::set_num_threads(1); }
};
[[maybe_unused]] const auto* const kOneThread = ::testing::AddGlobalTestEnvironment(new OneThread);

}  // namespace

void InFolder::SetUp() {
  std::string name = fs::temp_directory_path() / "lockstep-vocoder-XXXXXX";
  ASSERT_NE(::mkdtemp(name.data()), nullptr);
  folder = name;
}

fs::path InFolder::put(const fs::path& name, const std::string& bytes) const {
  fs::create_directories((folder / name).parent_path());
  fs::remove(folder / name);
  std::ofstream(folder / name, std::ios::binary) << bytes;
  return folder / name;
}

fs::path InFolder::put_sound(const fs::path& name, const at::Tensor& samples, int rate,
                             int format) const {
  fs::create_directories((folder / name).parent_path());
  SF_INFO info{};
  info.samplerate = rate;
  info.channels = samples.dim() == 2 ? static_cast<int>(samples.size(1)) : 1;
  info.format = format;
  SNDFILE* file = sf_open((folder / name).c_str(), SFM_WRITE, &info);
  if (file == nullptr) throw std::runtime_error(sf_strerror(nullptr));
  sf_writef_float(file, samples.contiguous().const_data_ptr<float>(), samples.size(0));
  sf_close(file);
  return folder / name;
}

fs::path InFolder::put_npy(const fs::path& name, const at::Tensor& values,
                           std::string header) const {
  if (header.empty()) {
    header = "{'descr': '<f4', 'fortran_order': False, 'shape': (" +
             c10::Join(", ", values.sizes()) + "), }\n";
  }
  const auto flat = values.contiguous();
  return put(name, std::string("\x93NUMPY\x01") + '\0' + static_cast<char>(header.size()) + '\0' +
                       header +
                       std::string(static_cast<const char*>(flat.data_ptr()), flat.nbytes()));
}

std::string contents(const fs::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

at::Tensor read_sound(const fs::path& file, int rate) {
  std::vector<float> samples;
  for (AudioReader reader(file, rate); reader.read(samples);) {
  }
  return at::tensor(samples);
}

at::Tensor chord(double seconds, int rate, double pitch) {
  const auto time = at::arange(std::llround(seconds * rate), at::kDouble) / rate;
  const auto phase = time * (2 * std::numbers::pi * pitch) + (time * 30).sin();
  auto sound = at::zeros_like(time);
  for (int harmonic = 1; harmonic <= 12; ++harmonic) sound += (phase * harmonic).sin() / harmonic;
  return (sound * (time * (std::numbers::pi / seconds)).sin() * 0.3).to(at::kFloat);
}

std::vector<ModelConfig> test_models() {
  return {{.mels = 8, .flows = 3, .width = 6, .blocks = 3, .split_every = 2},
          {.architecture = Architecture::WaveGlow,
           .mels = 8,
           .flows = 4,
           .layers = 3,
           .width = 6,
           .early_every = 2}};
}

std::vector<ModelConfig> variant_models() {
  using reference_models::Prior;
  using reference_models::Upsampling;
  const auto variant = [](size_t base, reference_models::AudioConfig audio, Upsampling upsampling,
                          Prior prior, double pre_emphasis) {
    ModelConfig config = test_models()[base];
    config.audio = audio;
    config.upsampling = upsampling;
    config.prior = prior;
    config.pre_emphasis = pre_emphasis;
    return config;
  };
  return {variant(0, {24000, 2048, 1200, 300}, Upsampling::repeat, Prior::energy, 0.97),
          variant(0, {16000, 512, 0, 128}, Upsampling::random, Prior::spectrum, 0),
          variant(1, {22050, 2048, 1100, 275}, Upsampling::repeat, Prior::standard, 0.9),
          variant(1, {8000, 256, 0, 64}, Upsampling::fixed, Prior::energy, 0),
          variant(1, {}, Upsampling::fixed, Prior::spectrum, 0)};
}

std::shared_ptr<reference_models::Vocoder> lively_model(const ModelConfig& config,
                                                        bool initialized) {
  torch::manual_seed(1);
  auto model = reference_models::make_vocoder(config);
  const at::NoGradGuard no_grad;
  for (const auto& parameter : model->parameters()) parameter.add_(at::randn_like(parameter), 0.1);
  if (initialized) model->mark_initialized();
  return model;
}

std::string usage_error(const std::function<void()>& work) {
  try {
    work();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "accepted";
}

}  // namespace lockstep::vocoder
