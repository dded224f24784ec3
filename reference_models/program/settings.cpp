#include "settings.h"

#include <lockstep/core/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <variant>

#include "notes.h"
#include "sampling.h"

namespace lockstep::vocoder {
namespace {

using reference_models::Architecture;
using reference_models::ModelConfig;
using reference_models::Prior;
using reference_models::Upsampling;
using SettingsJson = nlohmann::ordered_json;

constexpr int64_t kManySteps = 1'000'000'000;

/// The plugin takes bf16 for the half type where the GPU has it.
const OptionValues kGpuDefaults{{"opt-level", "O2"}, {"capture", "true"}};

struct IntegerField {
  int64_t* value;
  int64_t low, high;

  void parse(const std::string& name, const std::string& text) const {
    *value = parse_integer(name, text, low, high);
  }
  static std::string placeholder() { return "N"; }
};

struct RealField {
  double* value;
  double low, high;

  void parse(const std::string& name, const std::string& text) const {
    *value = parse_real(name, text, low, high);
  }
  static std::string placeholder() { return "X"; }
};

struct FlagField {
  bool* value;

  void parse(const std::string& name, const std::string& text) const {
    *value = parse_flag(name, text);
  }
  static std::string placeholder() { return ""; }
};

struct PathField {
  std::string* value;

  /// Absolute, so that the stored setting holds from any working directory.
  void parse(const std::string& /*name*/, const std::string& text) const {
    *value = text.empty() ? text : fs::absolute(text).string();
  }
  static std::string placeholder() { return "PATH"; }
};

struct ChoiceField {
  std::string* value;
  std::vector<std::string> choices;

  void parse(const std::string& name, const std::string& text) const {
    *value = choices[parse_choice(name, text, choices)];
  }
  std::string placeholder() const { return c10::Join("|", choices); }
};

template <typename Enum>
struct EnumField {
  Enum* value;
  /// In the order of the enumerators.
  std::vector<std::string> choices;

  void parse(const std::string& name, const std::string& text) const {
    *value = static_cast<Enum>(parse_choice(name, text, choices));
  }
  std::string placeholder() const { return c10::Join("|", choices); }
};

template <typename Field>
SettingsJson value_of(const Field& field) {
  return *field.value;
}

template <typename Enum>
SettingsJson value_of(const EnumField<Enum>& field) {
  return field.choices[static_cast<size_t>(*field.value)];
}

enum SettingTrait : uint8_t {
  /// May change when a run is resumed.
  kFree = 1,
  kTrainOnly = 2,
  /// Its default depends on the model and the preset.
  kPreset = 4,
  kFloWaveNet = 8,
  kWaveGlow = 16,
  /// Ranks may differ in it.
  kOwn = 32,
  /// A part of the model.
  kShape = 64,
};

struct Setting {
  const char* group;
  const char* name;
  std::variant<IntegerField, RealField, FlagField, PathField, ChoiceField, EnumField<Upsampling>,
               EnumField<Prior>>
      field;
  const char* help;
  int traits = 0;

  SettingsJson value() const {
    return std::visit([](const auto& typed) { return value_of(typed); }, field);
  }
  void parse(const OptionValues& given) const {
    if (!given.contains(name)) return;
    std::visit([&](const auto& typed) { typed.parse(name, given.at(name)); }, field);
  }
  bool applies_to(Architecture architecture) const {
    return (traits & (architecture == Architecture::WaveGlow ? kFloWaveNet : kWaveGlow)) == 0;
  }
};

/// The one list behind the options, the config file and the rules for resuming.
std::vector<Setting> setting_table(Settings& s) {
  // ModelConfig::check has the real limits.
  const auto size = [](int64_t& value) { return IntegerField{&value, 0, kManySteps}; };
  const auto period = size;
  auto& audio = s.shape.audio;
  // clang-format off
  return {
      {"Data", "data", PathField{&s.data},
       "A folder, an LJSpeech tree or a file list [a generated corpus]", kFree | kOwn},
      {"Data", "pairs", FlagField{&s.pairs},
       "Train on the mel in NAME.npy, where NAME.wav has one [true]"},
      {"Data", "mel-data", PathField{&s.mel_data},
       "The folder of those mels, which all clips must then have [beside the clips]", kFree | kOwn},
      {"Data", "held-out", IntegerField{&s.held_out, -1, 100'000},
       "Clips kept for validation; -1 is one in 16, at most 64"},
      {"Data", "frames", IntegerField{&s.frames, 1, 8192},
       "Frames in an example, each of --hop samples", kPreset},
      {"Data", "workers", IntegerField{&s.workers, 0, 256},
       "Loader threads on each rank", kFree | kTrainOnly | kOwn},

      {"Audio", "sample-rate", size(audio.sample_rate),
       "The model's rate in Hz; other recordings are resampled", kShape},
      {"Audio", "fft-size", size(audio.fft_size), "Points of the FFT", kShape},
      {"Audio", "window", size(audio.window), "Samples in its window; 0 for as many", kShape},
      {"Audio", "hop", size(audio.hop), "Samples from one frame to the next", kShape},
      {"Audio", "fmin", RealField{&audio.fmin, 0, 1e6},
       "Lower edge of the mel bands in Hz", kShape | kPreset},
      {"Audio", "fmax", RealField{&audio.fmax, 0, 1e6}, "Their upper edge", kShape | kPreset},

      {"Model", "model", ChoiceField{&s.model, {"flowavenet", "waveglow"}}, "The vocoder", kShape},
      {"Model", "preset", ChoiceField{&s.preset, {"tiny", "small", "paper"}}, "Its size"},
      {"Model", "mels", size(s.shape.mels), "Mel bands", kShape},
      {"Model", "flows", size(s.shape.flows), "Flows in a block; for WaveGlow, in all",
       kShape | kPreset},
      {"Model", "layers", size(s.shape.layers), "Gated layers in a flow", kShape | kPreset},
      {"Model", "width", size(s.shape.width), "Channels of those layers", kShape | kPreset},
      {"Model", "blocks", size(s.shape.blocks), "FloWaveNet: blocks",
       kShape | kPreset | kFloWaveNet},
      {"Model", "split-every", size(s.shape.split_every),
       "FloWaveNet: blocks between splits", kShape | kPreset | kFloWaveNet},
      {"Model", "group", size(s.shape.group), "WaveGlow: samples in a group", kShape | kWaveGlow},
      {"Model", "early-every", size(s.shape.early_every),
       "WaveGlow: flows between early outputs", kShape | kWaveGlow},
      {"Model", "early-size", size(s.shape.early_size),
       "WaveGlow: channels in an early output", kShape | kWaveGlow},
      {"Model", "kernel", size(s.shape.kernel), "WaveGlow: taps of a layer", kShape | kWaveGlow},
      {"Model", "alternate-halves", FlagField{&s.shape.alternate_halves},
       "WaveGlow: as in its authors' glow_old.py", kShape | kWaveGlow},
      {"Model", "upsampler",
       EnumField<Upsampling>{&s.shape.upsampling, {"random", "repeat", "fixed"}},
       "How it starts; WaveGlow's may be a fixed interpolation", kShape},
      {"Model", "prior", EnumField<Prior>{&s.shape.prior, prior_names()},
       "What the noise takes from the mel before any training", kShape},
      {"Model", "pre-emphasis", RealField{&s.shape.pre_emphasis, 0, 0.99},
       "Model each sample less this much of the one before", kShape},
      {"Model", "init-from", PathField{&s.init_from},
       "Start from the weights of a run, a checkpoint or a safetensors file",
       kFree | kTrainOnly | kOwn},

      {"Training", "steps", period(s.steps), "The step to stop at", kFree},
      {"Training", "batch-size", IntegerField{&s.batch_size, 1, 65536},
       "Examples in a step, over all ranks", kPreset},
      {"Training", "accumulate", IntegerField{&s.accumulate, 1, 65536},
       "Micro-batches into which a rank splits its part", kFree},
      {"Training", "shares", IntegerField{&s.shares, 0, 65536},
       "Fixed parts of a batch, for the same bits on any number of ranks; 0 for none", kFree},
      {"Training", "seed", IntegerField{&s.seed, 0, kMaxSeed},
       "Seed of the weights, the data order and the crops"},
      {"Training", "optimizer", ChoiceField{&s.optimizer, {"adam", "rmsprop", "adagrad", "lamb"}},
       "The update rule"},
      {"Training", "lr", RealField{&s.lr, 1e-12, 10}, "Its learning rate", kPreset},
      {"Training", "lr-decay-every", period(s.lr_decay_every),
       "Updates between decays of that rate; 0 for none", kPreset | kTrainOnly},
      {"Training", "lr-decay", RealField{&s.lr_decay, 1e-6, 1}, "Factor of a decay", kTrainOnly},
      {"Training", "warmup", period(s.warmup), "Updates over which the rate rises", kTrainOnly},
      {"Training", "max-grad-norm", RealField{&s.max_grad_norm, 0, 1e12},
       "Clip the gradient to this norm; 0 for never", kPreset},
      {"Training", "average-decay", RealField{&s.average_decay, 0, 0.999999},
       "Keep a moving average of the weights; 0 for none", kTrainOnly},

      {"Precision", "opt-level", ChoiceField{&s.opt_level, {"O0", "O1", "O2", "O3"}},
       "fp32; autocast; half weights with fp32 masters; all half", kFree},
      {"Precision", "dtype", ChoiceField{&s.dtype, {"auto", "bf16", "fp16"}},
       "The half type", kFree},
      {"Precision", "recompute", FlagField{&s.recompute},
       "Compute each flow again in backward, to save memory", kFree},
      {"Precision", "shard-optimizer", FlagField{&s.shard_optimizer},
       "Keep 1/N of the masters and moments on each rank", kFree | kTrainOnly},
      {"Precision", "shard-gradients", FlagField{&s.shard_gradients},
       "The same, and 1/N of the gradients", kFree | kTrainOnly},
      {"Precision", "compact-masters", FlagField{&s.compact_masters},
       "Keep a master as its bf16 weight and 2 more bytes", kFree | kTrainOnly},
      {"Precision", "compact-moments", FlagField{&s.compact_moments},
       "Keep Adam's or LAMB's moments in a byte each", kFree | kTrainOnly},
      {"Precision", "capture", FlagField{&s.capture},
       "Replay forward and backward as a CUDA graph", kFree | kOwn},

      {"Output", "save-every", period(s.save_every),
       "Steps between checkpoints; 0 for only at the end", kFree | kTrainOnly},
      {"Output", "keep", IntegerField{&s.keep, 1, 1'000'000},
       "Checkpoints kept, beside the best", kFree | kTrainOnly | kOwn},
      {"Output", "validate-every", period(s.validate_every),
       "Steps between validations; 0 for only at the end", kFree | kTrainOnly},
      {"Output", "validation-frames", IntegerField{&s.validation_frames, 4, 65536},
       "Frames used from the middle of a held-out clip", kTrainOnly},
      {"Output", "sample-every", period(s.sample_every),
       "Steps between audio samples; 0 for only at the end", kFree | kTrainOnly},
      {"Output", "temperature", RealField{&s.temperature, 0, 10},
       "Of those samples", kFree | kPreset | kTrainOnly | kOwn},
  };
  // clang-format on
}

/// The `paper` presets train as the authors do.
void apply_preset(Settings& s) {
  const bool waveglow = s.model == "waveglow";
  s.shape =
      ModelConfig::preset(waveglow ? Architecture::WaveGlow : Architecture::FloWaveNet, s.preset);
  s.frames = s.preset == "tiny" ? 8 : s.preset == "small" ? 16 : 62;
  if (waveglow) s.lr_decay_every = 0;
  if (waveglow && s.preset == "paper") {
    s.lr = 1e-4;
    s.batch_size = 12;
    s.max_grad_norm = 0;
  }
}

void check_compact_state(const Settings& s) {
  if (s.compact_masters && (s.opt_level != "O2" || s.dtype == "fp16")) {
    throw UsageError(
        "--compact-masters needs bf16 weights with masters; use --opt-level O2 --dtype bf16, or "
        "--compact-masters=false");
  }
  if (s.compact_moments && s.optimizer != "adam" && s.optimizer != "lamb") {
    throw UsageError("--compact-moments is not for " + s.optimizer +
                     "; use --optimizer adam or lamb, or leave it out");
  }
}

std::string option_text(const SettingsJson& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

}  // namespace

std::vector<OptionInfo> training_options(bool for_compare) {
  Settings defaults;
  if (for_compare) defaults.steps = kCompareSteps;
  std::vector<OptionInfo> options;
  for (const Setting& setting : setting_table(defaults)) {
    if (for_compare && (setting.traits & kTrainOnly) != 0) continue;
    const auto placeholder =
        std::visit([](const auto& typed) { return typed.placeholder(); }, setting.field);
    const std::string value = option_text(setting.value());
    std::string shown = (setting.traits & kPreset) != 0 ? "by preset" : value;
    if (const auto tuned = kGpuDefaults.find(setting.name); tuned != kGpuDefaults.end()) {
      shown = tuned->second + " on a GPU, else " + value;
    } else if (value.empty() || placeholder.empty()) {
      shown.clear();
    }
    options.push_back({setting.name, placeholder,
                       setting.help + (shown.empty() ? "" : " [" + shown + "]"), setting.group});
  }
  return options;
}

Settings resolve_settings(const OptionValues& given) {
  Settings settings;
  const auto table = setting_table(settings);
  // Once to learn the preset, and again to override it.
  for (const Setting& setting : table) setting.parse(given);
  apply_preset(settings);
  for (const Setting& setting : table) {
    setting.parse(given);
    if (given.contains(setting.name) && !setting.applies_to(settings.shape.architecture)) {
      throw UsageError(c10::str("--", setting.name, " is not a setting of ", settings.model,
                                "; leave it out, or change --model"));
    }
  }
  settings.shape.check();
  settings.shape.audio = settings.shape.resolved_audio();
  if (!given.contains("temperature")) settings.temperature = default_temperature(settings.shape);
  const int64_t multiple = settings.shape.frame_multiple();
  if (!given.contains("frames"))
    settings.frames += (multiple - settings.frames % multiple) % multiple;
  if (settings.frames % multiple != 0) {
    throw UsageError(
        c10::str("--frames is ", settings.frames, "; this model needs a multiple of ", multiple));
  }
  check_compact_state(settings);
  return settings;
}

OptionValues with_tuned_defaults(OptionValues given, c10::DeviceType device) {
  // A graph needs whole gradients.
  if (const auto sharded = given.find("shard-gradients");
      sharded != given.end() && parse_flag(sharded->first, sharded->second))
    given.emplace("capture", "false");
  if (device == c10::kCUDA) given.insert(kGpuDefaults.begin(), kGpuDefaults.end());
  return given;
}

Settings resume_settings(const OptionValues& stored, const OptionValues& given) {
  Settings settings = resolve_settings(stored);
  // A run whose settings do not have this has computed all of its mels.
  if (!stored.contains("pairs")) settings.pairs = false;
  for (const Setting& setting : setting_table(settings)) {
    const auto before = setting.value();
    setting.parse(given);
    settings.shape.audio = settings.shape.resolved_audio();
    if ((setting.traits & kFree) == 0 && setting.value() != before) {
      throw UsageError(c10::str("--", setting.name, " is ", option_text(setting.value()),
                                ", but the run was started with ", option_text(before),
                                "; leave it out to resume, or give another --out"));
    }
  }
  check_compact_state(settings);
  return settings;
}

std::vector<std::string> shared_options(Settings settings) {
  std::vector<std::string> options;
  for (const Setting& setting : setting_table(settings)) {
    if ((setting.traits & kOwn) != 0) continue;
    options.push_back(c10::str("--", setting.name, ' ', option_text(setting.value())));
  }
  return options;
}

OptionValues model_options(const ModelConfig& shape) {
  Settings settings{.model = to_string(shape.architecture), .shape = shape};
  settings.shape.audio = shape.resolved_audio();
  OptionValues values;
  for (const Setting& setting : setting_table(settings)) {
    if ((setting.traits & kShape) != 0 && setting.applies_to(shape.architecture)) {
      values[setting.name] = option_text(setting.value());
    }
  }
  return values;
}

std::string to_config(const Settings& settings) {
  Settings copy = settings;
  SettingsJson config;
  for (const Setting& setting : setting_table(copy)) {
    if (!setting.applies_to(settings.shape.architecture)) continue;
    const std::string text = option_text(setting.value());
    config[setting.name] = valid_utf8(text) == text
                               ? setting.value()
                               : SettingsJson(std::vector<uint8_t>(text.begin(), text.end()));
  }
  return config.dump(2) + "\n";
}

}  // namespace lockstep::vocoder
