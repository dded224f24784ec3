#pragma once

// One StateDict inside another.

#include <lockstep/core/state_dict.h>

namespace lockstep::detail {

/// The entries of `state` that start with `prefix`, without it.
inline StateDict with_prefix(const StateDict& state, const std::string& prefix) {
  StateDict part;
  const auto copy = [&](const auto& from, auto& to) {
    for (auto it = from.lower_bound(prefix); it != from.end() && it->first.starts_with(prefix);
         ++it) {
      to.emplace(it->first.substr(prefix.size()), it->second);
    }
  };
  copy(state.tensors, part.tensors);
  copy(state.values, part.values);
  return part;
}

inline void insert_under(StateDict& state, const std::string& prefix, const StateDict& part) {
  for (const auto& [name, tensor] : part.tensors) state.tensors[prefix + name] = tensor;
  for (const auto& [name, value] : part.values) state.values[prefix + name] = value;
}

}  // namespace lockstep::detail
