#pragma once

// Settings and figures, from text and into it.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::vocoder {

namespace fs = std::filesystem;

/// Options by name, without the dashes, as the user wrote them.
using OptionValues = std::map<std::string, std::string>;

/// Receives a line for the user, from any thread.
using Log = std::function<void(const std::string&)>;

/// The option that a key of a config file or of metadata stands for.
std::string option_name(std::string_view key);

/// These throw UsageError, naming the option and its range.
int64_t parse_integer(const std::string& name, const std::string& text, int64_t low, int64_t high);
/// The index of one of `choices`, in any letter case.
size_t parse_choice(const std::string& name, const std::string& text,
                    const std::vector<std::string>& choices);
bool parse_flag(const std::string& name, const std::string& text);
double parse_real(const std::string& name, const std::string& text, double low, double high);

/// Without surrounding white space, no-break spaces included.
std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);

std::string fixed(double value, int decimals);
std::string significant(double value, int digits = 3);
/// "1 clip", "2 clips".
std::string count_of(int64_t count, const std::string& noun);

}  // namespace lockstep::vocoder
