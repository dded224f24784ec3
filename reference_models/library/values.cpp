#include "values.h"

#include <c10/util/StringUtil.h>
#include <lockstep/core/error.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <optional>
#include <sstream>

namespace lockstep::vocoder {
namespace {

std::optional<double> to_number(std::string_view text) {
  text = trim(text);
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc{} && end == text.end() ? std::optional(value) : std::nullopt;
}

}  // namespace

std::string option_name(std::string_view key) {
  std::string name = lowercase(trim(key));
  std::ranges::replace(name, '_', '-');
  return name.starts_with("--") ? name.substr(2) : name;
}

size_t parse_choice(const std::string& name, const std::string& text,
                    const std::vector<std::string>& choices) {
  const auto choice = std::ranges::find(choices, lowercase(trim(text)), lowercase);
  if (choice == choices.end()) {
    throw UsageError("--" + name + " is '" + text + "'; choose " + c10::Join(", ", choices));
  }
  return choice - choices.begin();
}

int64_t parse_integer(const std::string& name, const std::string& text, int64_t low, int64_t high) {
  // Through a double, so that 2e5 is accepted. Every range is exact in one.
  const auto value = to_number(text);
  if (!value || *value != std::floor(*value) || *value < static_cast<double>(low) ||
      *value > static_cast<double>(high)) {
    throw UsageError("--" + name + " is '" + text + "'; give a whole number from " +
                     std::to_string(low) + " to " + std::to_string(high));
  }
  return static_cast<int64_t>(*value);
}

bool parse_flag(const std::string& name, const std::string& text) {
  const std::string word = lowercase(trim(text));
  if (word != "true" && word != "false") {
    throw UsageError("--" + name + " is '" + text + "'; give true or false");
  }
  return word == "true";
}

double parse_real(const std::string& name, const std::string& text, double low, double high) {
  const auto value = to_number(text);
  if (!value || std::isnan(*value) || *value < low || *value > high) {
    throw UsageError("--" + name + " is '" + text + "'; give a number from " + significant(low, 8) +
                     " to " + significant(high, 8));
  }
  return *value;
}

std::string_view trim(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\n", "\xC2\xA0"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

std::string fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

std::string significant(double value, int digits) {
  std::ostringstream text;
  text << std::setprecision(digits) << value;
  return text.str();
}

std::string count_of(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

}  // namespace lockstep::vocoder
