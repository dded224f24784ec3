#include <lockstep/ddp/launch.h>
#include <torch/cuda.h>

#include <csignal>

#include "config_file.h"
#include "saved_model.h"
#include "synthesis_jobs.h"
#include "training/batches.h"
#include "training/compare.h"
#include "training/train.h"
#include "verify.h"

namespace lockstep::vocoder {
namespace {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2 };

int complain(Console& console, const std::string& message, ExitStatus status) {
  console.warn("lockstep-vocoder: " + message);
  return status;
}

/// By its words, since another rank's failure comes as text.
std::string with_remedies(const std::string& failure) {
  const auto says = [&](const char* words) { return failure.find(words) != std::string::npos; };
  if (!says("out of memory") && !says("can't allocate memory") && !says("bad_alloc"))
    return failure;
  return "out of memory. To train in less, give --recompute, a larger --accumulate, fewer "
         "--frames, "
         "--opt-level O2 with --compact-masters and --compact-moments, or on several ranks "
         "--shard-gradients. To synthesize in less, give fewer --chunk-frames. The cause was: " +
         failure;
}

/// Nothing for "auto".
std::optional<c10::DeviceType> take_device(Arguments& arguments) {
  const std::string name = lowercase(arguments.take("device").value_or("auto"));
  if (name == "auto") return std::nullopt;
  if (name == "cpu") return c10::kCPU;
  if (name != "cuda") throw UsageError("--device is '" + name + "'; choose auto, cpu or cuda");
  if (!torch::cuda::is_available())
    throw UsageError("--device is cuda, but there is no usable GPU");
  return c10::kCUDA;
}

c10::DeviceType or_best(std::optional<c10::DeviceType> device) {
  return device.value_or(torch::cuda::is_available() ? c10::kCUDA : c10::kCPU);
}

bool take_flag(Arguments& arguments, const std::string& name) {
  const auto value = arguments.take(name);
  return value && parse_flag(name, *value);
}

/// The options that are left, over those in the config file.
OptionValues take_settings(Arguments& arguments) {
  const auto config = arguments.take("config");
  OptionValues values = arguments.options;
  if (config) values.merge(read_config(*config));
  return values;
}

ModelChoice take_model(Arguments& arguments) {
  return {*arguments.take("checkpoint"), take_flag(arguments, "best"),
          take_flag(arguments, "average")};
}

/// Refuses an output that is no file or would replace an input, before the work is done.
fs::path take_output(Arguments& arguments, const std::vector<fs::path>& inputs) {
  const fs::path out = *arguments.take("out");
  std::error_code error;
  if (fs::exists(out, error) && !fs::is_regular_file(out, error)) {
    throw UsageError("--out " + out.string() + " is not a regular file; give a file's name");
  }
  for (const fs::path& input : inputs) {
    if (fs::equivalent(out, input, error)) {
      throw UsageError("--out would replace the input " + input.string() + "; give another name");
    }
  }
  return out;
}

/// NCCL allows several ranks on one GPU only if it takes them for different hosts. They then talk
/// through sockets, and not over NVLink.
void share_gpus(WorldOptions& options, int gpus, Console& console) {
  options.device = c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(options.rank % gpus));
  ::setenv("NCCL_HOSTID", c10::str("host", options.rank / gpus).c_str(), 0);
  if (options.rank != 0) return;
  console.warn(c10::str(options.size, " ranks share ", count_of(gpus, "GPU"),
                        ", so they are slower than one rank on each would be"));
}

World connect(std::optional<c10::DeviceType> device, bool may_share, Console& console) {
  WorldOptions options = WorldOptions::from_env();
  if (device == c10::kCPU) options.device = c10::kCPU;
  options.log = [&console](const std::string& line) { console.warn(line); };
  const bool chosen = options.device && (options.device->is_cpu() || options.device->has_index());
  const int gpus = chosen ? 0 : static_cast<int>(torch::cuda::device_count());
  if (gpus == 0 || options.size <= gpus || options.address != "127.0.0.1") return World(options);
  // A launcher may show each rank only a GPU of its own, and then NCCL finds any that are shared.
  const bool may_have_own = gpus == 1 && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  const std::string remedy =
      "start one rank for each GPU, or give --share-gpus to let them take turns, or --device cpu";
  if (may_share) {
    share_gpus(options, gpus, console);
  } else if (!may_have_own) {
    throw UsageError(
        c10::str(options.size, " ranks have only ", count_of(gpus, "GPU"), "; ", remedy));
  }
  try {
    return World(options);
  } catch (const DistributedError&) {
    if (!may_share) console.warn("these ranks may have been given the same GPU; " + remedy);
    throw;
  }
}

int in_world(const World& world, Console& console, const std::function<int(const World&)>& work) {
  try {
    return work(world);
  } catch (const UsageError& error) {
    // Caught while the World lives, or ranks about to refuse the same input would see a crash.
    return complain(console, error.what(), kBadInput);
  }
}

int train_command(Arguments& arguments, const std::vector<std::string>& words, Console& console) {
  const RunPaths paths{*arguments.take("out")};
  const auto device = take_device(arguments);
  const bool may_share = take_flag(arguments, "share-gpus");
  const bool resume = take_flag(arguments, "resume");
  const bool overwrite = take_flag(arguments, "overwrite");
  if (resume && overwrite) throw UsageError("give --resume or --overwrite, not both");
  const StartMode mode = resume      ? StartMode::resume
                         : overwrite ? StartMode::overwrite
                                     : StartMode::fresh;
  const OptionValues given = take_settings(arguments);
  return in_world(connect(device, may_share, console), console, [&](const World& world) {
    world.stop_on_signals();
    train(world, paths, mode, given, console, launch_marks(words));
    return kSuccess;
  });
}

int compare_command(Arguments& arguments, std::vector<std::string> words, Console& console) {
  const auto ranks = static_cast<int>(parse_integer("ranks", *arguments.take("ranks"), 1, 512));
  const auto out = arguments.take("out");
  const auto device = take_device(arguments);
  // A run's own length, from its config file, is no length for a comparison.
  arguments.options.try_emplace("steps", std::to_string(kCompareSteps));
  const WorldOptions launched = WorldOptions::from_env();
  const Settings settings = resolve_settings(
      with_tuned_defaults(take_settings(arguments),
                          launched.device && !device ? launched.device->type() : or_best(device)));
  if (out) prepare_folder(*out);

  if (const int started = launched.size; started == 1 && ranks > 1) {
    words[0] = fs::read_symlink("/proc/self/exe");
    return ddp::launch({.ranks = ranks, .command = words});
  } else if (started != ranks) {
    throw UsageError(c10::str("--ranks is ", ranks, ", but a launcher started ", started,
                              "; compare starts its own ranks, so run it without one"));
  }
  return in_world(connect(device, /*may_share=*/true, console), console, [&](const World& world) {
    const auto corpus =
        open_corpus(world, settings, [&](const std::string& line) { console.warn(line); });
    if (world.is_main()) console.say(corpus->summary());
    const Comparison comparison =
        compare(world, settings, *corpus, [&](const std::string& line) { console.say(line); });
    if (!world.is_main()) return kSuccess;
    console.say("\n" + comparison_text(comparison));
    if (out) {
      const fs::path report = fs::path(*out) / "comparison.html";
      write_comparison_report(comparison, report);
      console.say("report: " + report.string());
    }
    return comparison.passed ? kSuccess : kFailure;
  });
}

int verify_command(Arguments& arguments, Console& console) {
  const auto checks = verify(*arguments.take("file"));
  const bool passed = all_passed(checks);
  console.say(check_table(checks) + (passed ? "\nPASSED" : "\nFAILED"));
  return passed ? kSuccess : kFailure;
}

int synthesize_command(Arguments& arguments, Console& console) {
  const ModelChoice choice = take_model(arguments);
  const fs::path input = *arguments.take("input");
  const auto device = or_best(take_device(arguments));
  SynthesisOptions options;
  if (const auto seed = arguments.take("seed"))
    options.seed = parse_integer("seed", *seed, 0, kMaxSeed);
  if (const auto frames = arguments.take("chunk-frames")) {
    options.chunk_frames = parse_integer("chunk-frames", *frames, 1, 1 << 20);
  }
  const SavedModel saved = load_model(choice, console);
  const auto& shape = saved.model->config();
  const auto temperature = arguments.take("temperature");
  options.temperature =
      temperature ? parse_real("temperature", *temperature, 0, 10) : default_temperature(shape);
  std::error_code error;
  const auto jobs =
      fs::is_directory(input, error)
          ? folder_jobs(input, *arguments.take("out"), console)
          : std::vector<SynthesisJob>{{input, take_output(arguments, {input, saved.source})}};
  saved.model->to(c10::Device(device));
  console.say(to_string(shape.architecture) + " from " + saved.source.string());
  run_jobs(saved, jobs, options, console);
  return kSuccess;
}

int export_command(Arguments& arguments, Console& console) {
  const SavedModel saved = load_model(take_model(arguments), console);
  const auto& shape = saved.model->config();
  const fs::path out = take_output(arguments, {saved.source, saved.source / "model.safetensors"});
  prepare_folder(fs::absolute(out).parent_path());
  export_model(saved, out);
  console.say(c10::str("wrote ", out.string(), ": ", to_string(shape.architecture), " from ",
                       saved.source.string()));
  if (shape.prior != reference_models::Prior::standard || shape.pre_emphasis != 0 ||
      shape.upsampling == reference_models::Upsampling::fixed) {
    console.warn(
        "the authors' code cannot run these weights: it has no --prior, --pre-emphasis or fixed "
        "upsampler");
  }
  return kSuccess;
}

int run_command(int argc, const char* const* argv, Console& console) {
  auto arguments = parse_arguments(argc, argv);
  if (!arguments) return kSuccess;
  const std::string command = arguments->command;
  if (command == "train") return train_command(*arguments, {argv, argv + argc}, console);
  if (command == "compare") return compare_command(*arguments, {argv, argv + argc}, console);
  if (command == "verify") return verify_command(*arguments, console);
  if (command == "synthesize") return synthesize_command(*arguments, console);
  return export_command(*arguments, console);
}

}  // namespace
}  // namespace lockstep::vocoder

int main(int argc, char** argv) {
  using namespace lockstep::vocoder;
  // A reader that has gone, as `tee` does on Ctrl-C, is no reason to end.
  std::signal(SIGPIPE, SIG_IGN);
  Console console;
  try {
    return run_command(argc, argv, console);
  } catch (const lockstep::UsageError& error) {
    return complain(console, error.what(), kBadInput);
  } catch (const c10::Error& error) {
    return complain(console, with_remedies(error.what_without_backtrace()), kFailure);
  } catch (const std::exception& error) {
    return complain(console, with_remedies(error.what()), kFailure);
  }
}
