#pragma once

#include <lockstep/core/detail/text.h>
#include <lockstep/plugin/displays.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace lockstep::hooks {

/// A line of a MetricsLog that has just come. Flags are 0 or 1, and null is NaN.
struct LogLine : detail::Arrival {
  explicit LogLine(const std::string& text) {
    const auto json = nlohmann::ordered_json::parse(text, nullptr, /*allow_exceptions=*/false);
    detail::require(json.is_object() && json.contains("step") && json["step"].is_number_unsigned(),
                    R"(a log's line is a JSON object such as {"step": 1, "loss": 0.5})");
    step = json["step"];
    for (const auto& [name, value] : json.items()) {
      detail::require(value.is_primitive() && !value.is_string(), "'", name,
                      "' in a log's line is no number");
      if (name == "step") continue;
      numbers.emplace_back(name, value.is_number()    ? value.get<double>()
                                 : value.is_boolean() ? value.get<bool>()
                                                      : NAN);
    }
  }

  double seconds_since(const Arrival& earlier) const {
    return std::chrono::duration<double>(time - earlier.time).count();
  }
  double steps_per_second(const Arrival& earlier) const {
    return static_cast<double>(step - earlier.step) / seconds_since(earlier);
  }

  std::vector<std::pair<std::string, double>> numbers;
};

}  // namespace lockstep::hooks
