#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::vocoder {

/// Options by name, without the dashes, as the user wrote them.
using OptionValues = std::map<std::string, std::string>;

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

/// These throw UsageError, naming the option and its range.
int64_t parse_integer(const std::string& name, const std::string& text, int64_t low, int64_t high);
bool parse_flag(const std::string& name, const std::string& text);
double parse_real(const std::string& name, const std::string& text, double low, double high);

}  // namespace lockstep::vocoder
