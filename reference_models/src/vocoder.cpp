#include <lockstep/core/error.h>
#include <lockstep/reference_models/flowavenet.h>
#include <lockstep/reference_models/waveglow.h>

#include <algorithm>
#include <numeric>

namespace lockstep::reference_models {
namespace {

constexpr int64_t kMaxParameters = 2'000'000'000;

void require_within(const char* name, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high) {
    throw UsageError(c10::str("model: ", name, " is ", value, "; give ", low, " to ", high));
  }
}

void check_audio(const AudioConfig& audio) {
  require_within("sample-rate", audio.sample_rate, 4000, 192000);
  require_within("fft-size", audio.fft_size, 64, 16384);
  if (audio.fft_size % 2 != 0) {
    throw UsageError(c10::str("model: fft-size is ", audio.fft_size, "; give an even number"));
  }
  require_within("window", audio.window, 16, audio.fft_size);
  require_within("hop", audio.hop, 16, audio.window);
  const double highest = static_cast<double>(audio.sample_rate) / 2;
  if (!(audio.fmin < audio.fmax && audio.fmax <= highest)) {
    throw UsageError(c10::str("model: fmin is ", audio.fmin, " and fmax is ", audio.fmax,
                              "; give fmin below fmax, and fmax at most ", highest,
                              ", which is half the sample rate"));
  }
}

void check_flowavenet(const ModelConfig& config) {
  require_within("blocks", config.blocks, 1, 12);
  require_within("split-every", config.split_every, 1, 1024);
  if (const int64_t hop = config.audio.hop; hop % 4 != 0) {
    throw UsageError(c10::str("model: hop is ", hop,
                              ", and FloWaveNet upsamples by two even factors; give a multiple "
                              "of 4, such as ",
                              hop / 4 * 4, " or ", hop / 4 * 4 + 4,
                              ", or use WaveGlow, which takes any hop"));
  }
  if (config.upsampling == Upsampling::fixed) {
    throw UsageError("model: the fixed upsampler is WaveGlow's; choose random or repeat");
  }
}

void check_waveglow(const ModelConfig& config) {
  require_within("group", config.group, 2, kHop);
  require_within("early-every", config.early_every, 1, 1024);
  require_within("early-size", config.early_size, 0, kHop);
  require_within("kernel", config.kernel, 1, 63);
  if (config.kernel % 2 == 0) {
    throw UsageError(c10::str("model: kernel is ", config.kernel, "; give an odd number"));
  }
  const int64_t leaving = (config.flows - 1) / config.early_every * config.early_size;
  if (config.group % 2 != 0 || (leaving > 0 && config.early_size % 2 != 0)) {
    throw UsageError(c10::str("model: group is ", config.group, " and early-size is ",
                              config.early_size, "; give even numbers, since flows take halves"));
  }
  if (config.group - leaving < 2) {
    throw UsageError(c10::str("model: ", leaving, " channels would leave a group of ", config.group,
                              " early; raise early-every or lower early-size, so that 2 remain"));
  }
}

}  // namespace

ModelConfig ModelConfig::preset(Architecture architecture, const std::string& name) {
  if (architecture == Architecture::FloWaveNet) {
    if (name == "tiny") return {};
    if (name == "small") return {.width = 64, .split_every = 4};
    if (name == "paper") return {.flows = 6, .width = 256, .blocks = 8, .split_every = 4};
  } else {
    if (name == "tiny") return {.architecture = architecture, .flows = 6};
    if (name == "small")
      return {.architecture = architecture, .flows = 6, .layers = 4, .width = 64};
    if (name == "paper")
      return {.architecture = architecture, .flows = 12, .layers = 8, .width = 256};
  }
  throw UsageError("model: there is no preset '" + name + "'; choose tiny, small or paper");
}

void ModelConfig::check() const {
  require_within("mels", mels, 1, 512);
  require_within("flows", flows, 1, 256);
  require_within("layers", layers, 1, 16);
  require_within("width", width, 1, 4096);
  check_audio(resolved_audio());
  if (!(pre_emphasis >= 0 && pre_emphasis <= 0.99)) {
    throw UsageError(c10::str("model: pre-emphasis is ", pre_emphasis, "; give 0 to 0.99"));
  }
  if (pre_emphasis != 0 && prior == Prior::spectrum) {
    throw UsageError("model: the spectrum prior does the work of pre-emphasis; set that to 0");
  }
  architecture == Architecture::WaveGlow ? check_waveglow(*this) : check_flowavenet(*this);
  if (parameters() > kMaxParameters) {
    throw UsageError(c10::str("model: it would have ", parameters() / 1'000'000,
                              " million parameters, and the limit is ", kMaxParameters / 1'000'000,
                              " million; give a lower width, or fewer flows, layers or blocks"));
  }
}

int64_t ModelConfig::parameters() const {
  if (architecture == Architecture::WaveGlow) {
    const bool fixed = upsampling == Upsampling::fixed;
    const int64_t layer = 2 * width * ((kernel + 1) * width + mels * (fixed ? 1 : group));
    return flows * (layers * layer - width * width) + (fixed ? 0 : mels * mels * 4 * audio.hop);
  }
  const auto wavenet = [&](int64_t depth, int64_t condition) {
    return width * (depth * (8 * width + 2 * condition) + width);
  };
  int64_t count = 0;
  for (int64_t block = 1; block <= blocks; ++block) {
    count += flows * wavenet(layers, mels << (block - 1));
    if (block % split_every == 0 && block < blocks) count += wavenet(2, mels << block);
  }
  return count;
}

AudioConfig ModelConfig::resolved_audio() const {
  const bool waveglow = architecture == Architecture::WaveGlow;
  AudioConfig resolved = audio;
  if (audio.window == 0) resolved.window = audio.fft_size;
  if (audio.fmin < 0) resolved.fmin = waveglow ? 0 : 125;
  if (audio.fmax < 0) {
    resolved.fmax =
        std::min(waveglow ? 8000.0 : 7600.0, static_cast<double>(audio.sample_rate) / 2);
  }
  return resolved;
}

int64_t ModelConfig::frame_multiple() const {
  const int64_t fold = architecture == Architecture::WaveGlow ? group : int64_t{1} << blocks;
  return fold / std::gcd(fold, audio.hop);
}

Vocoder::Vocoder(const ModelConfig& config) : config_(config) {
  config.check();
}

void Vocoder::check_input(const at::Tensor& signal, const at::Tensor& mel) const {
  if (signal.dim() != 2 || mel.dim() != 3 || signal.numel() == 0 || signal.size(0) != mel.size(0) ||
      mel.size(1) != config_.mels || signal.size(1) != mel.size(2) * config_.audio.hop ||
      mel.size(2) % config_.frame_multiple() != 0) {
    throw UsageError(c10::str("model: got audio ", signal.sizes(), " and mel ", mel.sizes(),
                              "; give [batch, frames * ", config_.audio.hop, "] and [batch, ",
                              config_.mels, ", frames], with the frames a multiple of ",
                              config_.frame_multiple()));
  }
}

std::shared_ptr<Vocoder> make_vocoder(const ModelConfig& config) {
  if (config.architecture == Architecture::WaveGlow) return std::make_shared<WaveGlow>(config);
  return std::make_shared<FloWaveNet>(config);
}

std::string to_string(Architecture architecture) {
  return architecture == Architecture::WaveGlow ? "waveglow" : "flowavenet";
}

}  // namespace lockstep::reference_models
