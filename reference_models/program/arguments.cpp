#include "arguments.h"

#include <lockstep/core/error.h>

#include <CLI/CLI.hpp>

namespace lockstep::vocoder {
namespace {

struct CommandInfo {
  std::string name, help;
  std::vector<OptionInfo> options;
};

OptionInfo required(const char* name, const char* value, const char* help) {
  return {.name = name, .value = value, .help = help, .required = true};
}

std::vector<CommandInfo> commands() {
  const OptionInfo config{"config", "FILE", "A JSON file of settings; options override it"};
  const auto checkpoint =
      required("checkpoint", "PATH", "A run's folder, one checkpoint, or a safetensors file");
  const OptionInfo device{"device", "auto|cpu|cuda", "Where to run [auto]"};
  const OptionInfo best{"best", "", "Take the run's best checkpoint instead of its newest"};
  const OptionInfo average{"average", "", "Take the checkpoint's averaged weights"};
  const OptionInfo overwrite{"overwrite", "",
                             "Replace files that this command cannot tell for its own"};
  std::vector<CommandInfo> all{
      {"train",
       "Train a vocoder; under lockstep-run, on several ranks",
       {required("out", "DIR", "The run's folder"),
        config,
        device,
        {"share-gpus", "", "Let this machine's ranks outnumber its GPUs, which is slow"},
        {"resume", "", "Go on from the newest checkpoint in --out, if there is one"},
        {"overwrite", "", "Delete the run in --out first"}}},
      {"compare",
       "Check training on several ranks against stock LibTorch in one process",
       {required("ranks", "N", "How many ranks to start"),
        {"out", "DIR", "Where to write comparison.html"},
        config,
        device}},
      {"verify", "Check a model against a file of reference values", {}},
      {"synthesize",
       "Turn recordings or mel spectrograms into sound",
       {checkpoint,
        required("input", "PATH", "A recording, a mel as .npy, or a folder of them"),
        required("out", "PATH", "The WAV or FLAC file to write; for a folder, a folder"),
        {"temperature", "X", "Deviation of the noise [0.8; WaveGlow 0.6; with a prior, 1]"},
        {"seed", "N", "Seed of the noise [0]"},
        {"denoise", "X", "How much of the model's hum to subtract; 0.01 to 0.1 is usual [0]"},
        {"mel-layout", "bands-first|frames-first", "Of a mel with as many frames as bands"},
        {"chunk-frames", "N", "Frames synthesised at once, which bounds the memory [256]"},
        device,
        best,
        average,
        overwrite}},
      {"mel",
       "Write the mels that an acoustic model should learn, as .npy files",
       {required("input", "PATH", "A recording, or a folder of them"),
        required("out", "PATH", "The .npy file to write; for a folder, a folder"),
        {"checkpoint", "PATH", "Take the settings below from this run, checkpoint or file"},
        config,
        overwrite}},
      {"export",
       "Write fp32 weights that the authors' PyTorch models load",
       {checkpoint, required("out", "FILE", "The safetensors file to write"), best, average,
        overwrite}}};
  std::ranges::copy(training_options(false), std::back_inserter(all[0].options));
  std::ranges::copy(training_options(true), std::back_inserter(all[1].options));
  std::ranges::copy_if(
      training_options(false), std::back_inserter(all[4].options), [](const OptionInfo& option) {
        return option.group == "Audio" || option.name == "model" || option.name == "mels";
      });
  return all;
}

}  // namespace

std::optional<std::string> Arguments::take(const std::string& name) {
  auto entry = options.extract(name);
  return entry ? std::optional(std::move(entry.mapped())) : std::nullopt;
}

std::optional<Arguments> parse_arguments(int argc, const char* const* argv) {
  CLI::App app("Trains and runs the FloWaveNet and WaveGlow vocoders.", "lockstep-vocoder");
  app.set_version_flag("--version", LOCKSTEP_VOCODER_VERSION);
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  for (const CommandInfo& info : commands()) {
    CLI::App* command = app.add_subcommand(info.name, info.help);
    for (const OptionInfo& option : info.options) {
      (option.value.empty() ? command->add_flag("--" + option.name)
                            : command->add_option("--" + option.name)->type_name(option.value))
          ->description(option.help)
          ->group(option.group)
          ->required(option.required)
          ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    }
  }
  app.get_subcommand("verify")->add_option("file", "A safetensors file")->required();

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      throw CLI::RequiredError("A command (train, compare, verify, synthesize, mel or export)");
    }
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    throw UsageError(std::string(error.what()) + "; see lockstep-vocoder " +
                     (chosen.empty() ? "" : chosen[0]->get_name() + " ") + "--help");
  }
  const CLI::App* command = app.get_subcommands()[0];
  Arguments arguments{command->get_name(), {}};
  for (const CLI::Option* option : command->get_options()) {
    if (option->count() == 0) continue;
    const std::string& value = option->results().back();
    if (value.empty()) throw UsageError(option->get_name() + " is empty; give it a value");
    arguments.options[option->get_single_name()] = value;
  }
  return arguments;
}

}  // namespace lockstep::vocoder
