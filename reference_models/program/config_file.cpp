#include "config_file.h"

#include <c10/util/StringUtil.h>
#include <lockstep/core/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace lockstep::vocoder {

OptionValues parse_config(const std::string& text, const std::string& source) {
  using Event = nlohmann::ordered_json::parse_event_t;
  const std::string form = R"(write one JSON object, such as {"preset": "small", "lr": 1e-3})";
  const auto known = training_options(false);
  std::set<std::string> seen;
  std::string last_key;
  const auto not_plain = [&](const std::string& key) {
    return UsageError(c10::str(source, ": '", key, "' needs a number, a string, true or false"));
  };
  // While parsing, since deep or wide JSON would take a large stack or a long time to build.
  const auto refuse_early = [&](int depth, Event event, nlohmann::ordered_json& parsed) {
    if (event == Event::array_start && depth == 0)
      throw UsageError(source + " has no settings; " + form);
    if ((event == Event::object_start && depth > 0) || (event == Event::array_start && depth > 1))
      throw not_plain(last_key);
    if (event != Event::key) return true;
    last_key = parsed.get<std::string>();
    if (std::ranges::count(known, option_name(last_key), &OptionInfo::name) == 0) {
      throw UsageError(c10::str(source, " has the unknown setting '", last_key,
                                "'; lockstep-vocoder train --help lists them"));
    }
    if (!seen.insert(option_name(last_key)).second)
      throw UsageError(source + " sets " + parsed.dump() + " twice; keep one");
    return true;
  };
  nlohmann::ordered_json config;
  try {
    config = nlohmann::ordered_json::parse(text, refuse_early, true, /*ignore_comments=*/true);
  } catch (const nlohmann::ordered_json::exception& error) {
    const std::string what = error.what();
    throw UsageError(source + ": " + what.substr(what.find("] ") + 2) + "; " + form +
                     ", with no comma after the last setting");
  }
  if (!config.is_object()) throw UsageError(source + " has no settings; " + form);

  OptionValues values;
  for (const auto& [key, value] : config.items()) {
    const std::string name = option_name(key);
    const auto option = std::ranges::find(known, name, &OptionInfo::name);
    // JSON has no string for a path that is not UTF-8, so to_config() lists its bytes.
    if (option->value == "PATH" && value.is_array() && !value.empty() &&
        std::ranges::all_of(value, [](const auto& byte) {
          return byte.is_number_unsigned() && byte > 0 && byte < 256;
        })) {
      const auto bytes = value.get<std::vector<uint8_t>>();
      values[name].assign(bytes.begin(), bytes.end());
      continue;
    }
    if (value.is_null() || value.is_structured()) throw not_plain(key);
    values[name] = value.is_string() ? value.get<std::string>() : value.dump();
  }
  return values;
}

OptionValues read_config(const fs::path& file) {
  OptionValues values = parse_config(read_text(file, "config file", 1 << 20), file);
  for (const char* name : {"data", "mel-data", "init-from"}) {
    if (const auto path = values.find(name); path != values.end() && !path->second.empty()) {
      path->second = file.parent_path() / path->second;
    }
  }
  return values;
}

}  // namespace lockstep::vocoder
