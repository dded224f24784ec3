// The tensors that only an optimizer has.
#pragma once

#include <lockstep/core/detail/prefixes.h>
#include <lockstep/training/detail/model/parameters.h>

#include <algorithm>

namespace lockstep::detail {

inline bool is_extra(const std::string& name) {
  return name.starts_with("extra_parameter_");
}

/// Both in the order of their numbers.
inline std::vector<std::string> stored_extras(const StateDict& state) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : with_prefix(state, "model/").tensors) {
    if (is_extra(name)) names.push_back(name);
  }
  std::ranges::stable_sort(names, {}, &std::string::size);
  return names;
}

inline std::vector<std::string> own_extras(const Parameters& parameters) {
  std::vector<std::string> names;
  for (const std::size_t i : parameters.present()) {
    if (is_extra(parameters[i].name)) names.push_back(parameters[i].name);
  }
  return names;
}

}  // namespace lockstep::detail
