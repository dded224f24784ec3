#include "config_file.h"

#include <c10/util/StringUtil.h>
#include <lockstep/core/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace lockstep::vocoder {

OptionValues parse_config(const std::string& text, const std::string& source) {
  const auto option_name = [](const std::string& key) {
    std::string name = lowercase(trim(key));
    std::ranges::replace(name, '_', '-');
    return name.starts_with("--") ? name.substr(2) : name;
  };
  std::set<std::string> seen;
  const auto refuse_repeats = [&](int depth, nlohmann::ordered_json::parse_event_t event,
                                  nlohmann::ordered_json& key) {
    if (depth == 1 && event == nlohmann::ordered_json::parse_event_t::key &&
        !seen.insert(option_name(key.get<std::string>())).second) {
      throw UsageError(source + " sets " + key.dump() + " twice; keep one");
    }
    return true;
  };
  const std::string form = R"(write one JSON object, such as {"preset": "small", "lr": 1e-3})";
  nlohmann::ordered_json config;
  try {
    config = nlohmann::ordered_json::parse(text, refuse_repeats, true, /*ignore_comments=*/true);
  } catch (const nlohmann::ordered_json::exception& error) {
    const std::string what = error.what();
    throw UsageError(source + ": " + what.substr(what.find("] ") + 2) + "; " + form);
  }
  if (!config.is_object()) throw UsageError(source + " has no settings; " + form);

  const auto known = training_options(false);
  OptionValues values;
  for (const auto& [key, value] : config.items()) {
    const std::string name = option_name(key);
    const auto option = std::ranges::find(known, name, &OptionInfo::name);
    if (option == known.end()) {
      throw UsageError(c10::str(source, " has the unknown setting '", key,
                                "'; lockstep-vocoder train --help lists them"));
    }
    // JSON has no string for a path that is not UTF-8, so to_config() lists its bytes.
    if (option->value == "PATH" && value.is_array() && !value.empty() &&
        std::ranges::all_of(value, [](const auto& byte) {
          return byte.is_number_unsigned() && byte > 0 && byte < 256;
        })) {
      const auto bytes = value.get<std::vector<uint8_t>>();
      values[name].assign(bytes.begin(), bytes.end());
      continue;
    }
    if (value.is_null() || value.is_structured()) {
      throw UsageError(c10::str(source, ": '", key, "' needs a number, a string, true or false"));
    }
    values[name] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return values;
}

OptionValues read_config(const fs::path& file) {
  OptionValues values = parse_config(read_text(file, "config file", 1 << 20), file);
  for (const char* name : {"data", "init-from"}) {
    if (const auto path = values.find(name); path != values.end() && !path->second.empty()) {
      path->second = file.parent_path() / path->second;
    }
  }
  return values;
}

}  // namespace lockstep::vocoder
