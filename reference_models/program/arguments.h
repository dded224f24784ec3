#pragma once

#include <optional>

#include "values.h"

namespace lockstep::vocoder {

struct OptionInfo {
  std::string name;
  /// What the help shows for its value; empty for a flag.
  std::string value;
  std::string help;
  std::string group = "Options";
  bool required = false;
};

/// The options that stand for settings. `compare` takes only those that shape a training step.
std::vector<OptionInfo> training_options(bool for_compare);

struct Arguments {
  std::string command;
  OptionValues options;

  /// Removes an option and returns its value.
  std::optional<std::string> take(const std::string& name);
};

/// Returns nothing after printing the help. Throws UsageError.
std::optional<Arguments> parse_arguments(int argc, const char* const* argv);

}  // namespace lockstep::vocoder
