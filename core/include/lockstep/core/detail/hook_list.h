#pragma once

#include <lockstep/core/hook_handle.h>
#include <lockstep/core/scope.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

template <typename Hook>
class HookList {
 public:
  /// With an `owner`, it is also removed with that.
  HookHandle add(Hook hook, std::optional<HookHandle> owner = {}) {
    std::erase_if(entries_, [](const auto& entry) { return !entry->is_active(); });
    const auto& entry =
        entries_.emplace_back(std::make_shared<Entry>(Entry{std::move(hook), std::move(owner)}));
    return HookHandle(std::shared_ptr<bool>(entry, &entry->active));
  }

  /// In the order of adding. Hooks may add and remove hooks; an added one waits for the next time.
  template <typename Visit>
  void for_each(Visit visit) const {
    if (entries_.empty()) return;
    ++running_;
    const Scope done([this] { --running_; });
    const auto entries = entries_;
    for (const auto& entry : entries) {
      if (entry->is_active()) visit(entry->hook);
    }
  }

  template <typename... Arguments>
  void run(const Arguments&... arguments) const {
    for_each([&](const Hook& hook) { hook(arguments...); });
  }

  bool running() const { return running_ > 0; }

  bool empty() const {
    bool none = true;
    for_each([&](const Hook&) { none = false; });
    return none;
  }

 private:
  struct Entry {
    Hook hook;
    std::optional<HookHandle> owner;
    bool active = true;

    bool is_active() const { return active && (!owner || owner->active()); }
  };
  std::vector<std::shared_ptr<Entry>> entries_;
  mutable int running_ = 0;
};

}  // namespace lockstep::detail
