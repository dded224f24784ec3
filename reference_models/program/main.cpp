#include <lockstep/ddp/launch.h>
#include <torch/cuda.h>

#include <csignal>

#include "common_options.h"
#include "file_commands.h"
#include "training/batches.h"
#include "training/compare.h"
#include "training/train.h"
#include "verify.h"

namespace lockstep::vocoder {
namespace {

enum ExitStatus : uint8_t { kSuccess = 0, kFailure = 1, kBadInput = 2 };

int complain(Console& console, const std::string& message, ExitStatus status) {
  const std::string text = "lockstep-vocoder: " + message;
  status == kBadInput ? console.warn(text) : console.warn_lines(text);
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
  options.log = [&console](const std::string& line) { console.warn_lines(line); };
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
  const fs::path report = fs::path(out.value_or("")) / "comparison.html";
  if (out) {
    prepare_folder(*out);
    require_own_report(report);
  }

  if (const int started = launched.size; started == 1 && ranks > 1) {
    words[0] = fs::read_symlink("/proc/self/exe");
    return ddp::launch({.ranks = ranks, .command = words});
  } else if (started != ranks) {
    throw UsageError(c10::str("--ranks is ", ranks, ", but a launcher started ", started,
                              "; compare starts its own ranks, so run it without one"));
  }
  return in_world(connect(device, /*may_share=*/true, console), console, [&](const World& world) {
    const auto corpus = open_corpus(world, settings, console.warnings());
    if (world.is_main()) console.say(corpus->summary());
    const Comparison comparison = compare(
        world, settings, *corpus, [&](const std::string& line) { console.say_lines(line); });
    if (!world.is_main()) return kSuccess;
    console.say_lines("\n" + comparison_text(comparison));
    if (out) {
      write_comparison_report(comparison, report);
      console.say("report: " + report.string());
    }
    return comparison.passed ? kSuccess : kFailure;
  });
}

int verify_command(Arguments& arguments, Console& console) {
  const auto checks = verify(*arguments.take("file"));
  const bool passed = all_passed(checks);
  console.say_lines(check_table(checks) + (passed ? "\nPASSED" : "\nFAILED"));
  return passed ? kSuccess : kFailure;
}

int run_command(int argc, const char* const* argv, Console& console) {
  auto arguments = parse_arguments(argc, argv);
  if (!arguments) return kSuccess;
  const std::string command = arguments->command;
  if (command == "train") return train_command(*arguments, {argv, argv + argc}, console);
  if (command == "compare") return compare_command(*arguments, {argv, argv + argc}, console);
  if (command == "verify") return verify_command(*arguments, console);
  const auto on_files = command == "synthesize" ? synthesize_command
                        : command == "mel"      ? mel_command
                                                : export_command;
  on_files(*arguments, console);
  return kSuccess;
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
