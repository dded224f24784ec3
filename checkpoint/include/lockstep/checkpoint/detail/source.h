#pragma once

// Note [Placeholders]
//
// A state that is being loaded is a StateDict in which the large tensors are on the meta device.
// They can be checked and renamed like any others, and their values are fetched a window at a time.

#include <lockstep/core/state_dict.h>

#include <functional>

namespace lockstep::detail {

/// So many elements are read, decoded or written at a time. It is a whole number of coded blocks.
inline constexpr std::int64_t kWindow = std::int64_t{1} << 18;

/// Where placeholders' values come from. The base class serves a state that has none.
///
/// If one rank reads for all, all make the same calls in the same order. So a rank also asks for
/// what it has no use for, but not as `wanted`, and may then get an undefined tensor.
class Source {
 public:
  virtual ~Source() = default;

  /// A 1-D run of a dense tensor's elements, in memory order.
  virtual at::Tensor read(const at::Tensor& stored, std::int64_t first, std::int64_t count,
                          bool wanted);
  at::Tensor whole(const at::Tensor& stored, bool wanted = true);
  /// Replaces the placeholders that `chosen` names.
  void fetch(StateDict& state, const std::function<bool(const std::string&)>& chosen);
};

}  // namespace lockstep::detail
