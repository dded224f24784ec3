#pragma once

#include <lockstep/reference_models/vocoder.h>

#include "arguments.h"
#include "text.h"

namespace lockstep::vocoder {

inline constexpr int64_t kMaxSeed = int64_t{1} << 52;
/// How many steps `compare` takes unless told.
inline constexpr int64_t kCompareSteps = 30;

/// Everything that defines a run. Each field is an option; `training_options()` describes them.
struct Settings {
  std::string data{};
  bool pairs = true;
  std::string mel_data{};
  int64_t held_out = -1;
  int64_t frames = 8;
  int64_t workers = 1;

  std::string model = "flowavenet";
  std::string preset = "tiny";
  reference_models::ModelConfig shape{};
  std::string init_from{};

  int64_t steps = 1000;
  int64_t batch_size = 8;
  int64_t accumulate = 1;
  int64_t shares = 0;
  int64_t seed = 0;
  std::string optimizer = "adam";
  double lr = 1e-3;
  int64_t lr_decay_every = 200000;
  double lr_decay = 0.5;
  int64_t warmup = 0;
  double max_grad_norm = 1;
  double average_decay = 0;

  std::string opt_level = "O0";
  std::string dtype = "auto";
  bool recompute = false;
  bool shard_optimizer = false;
  bool shard_gradients = false;
  bool compact_masters = false;
  bool compact_moments = false;
  bool capture = false;

  int64_t save_every = 1000;
  int64_t keep = 3;
  int64_t validate_every = 500;
  int64_t validation_frames = 256;
  int64_t sample_every = 1000;
  double temperature = 0.8;
};

/// The defaults of the model and preset that `given` names, overridden by the rest of it.
/// Throws UsageError, naming the option.
Settings resolve_settings(const OptionValues& given);

/// `given`, and where it is silent, what is fastest on that kind of device.
OptionValues with_tuned_defaults(OptionValues given, c10::DeviceType device);

/// The stored settings of a run with `given` on top. Throws UsageError for a change that would
/// make it another run.
Settings resume_settings(const OptionValues& stored, const OptionValues& given);

/// Those that all ranks must share, each as "--seed 3".
std::vector<std::string> shared_options(Settings settings);

/// The options that describe `shape` whole.
OptionValues model_options(const reference_models::ModelConfig& shape);

/// A config file with every setting.
std::string to_config(const Settings& settings);

}  // namespace lockstep::vocoder
