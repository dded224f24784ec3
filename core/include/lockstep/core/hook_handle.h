#pragma once

#include <memory>
#include <utility>

namespace lockstep {

namespace detail {
template <typename Hook>
class HookList;
}

/// Removes a hook. Dropping the handle leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;

  /// Safe at any time: twice, from inside a hook, or after the plugin is gone.
  void remove() const {
    if (const auto active = active_.lock()) *active = false;
  }

  /// Whether the hook is still in place.
  bool active() const {
    const auto active = active_.lock();
    return active && *active;
  }

 private:
  template <typename Hook>
  friend class detail::HookList;
  explicit HookHandle(std::weak_ptr<bool> active) : active_(std::move(active)) {}

  std::weak_ptr<bool> active_;
};

}  // namespace lockstep
