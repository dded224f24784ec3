#pragma once

#include <functional>
#include <utility>

namespace lockstep {

/// Keeps a mode switched on until it is destroyed. It may outlive whatever returned it.
class [[nodiscard]] Scope {
 public:
  explicit Scope(std::function<void()> on_exit) : on_exit_(std::move(on_exit)) {}
  ~Scope() {
    if (on_exit_) on_exit_();
  }
  Scope(Scope&& other) noexcept : on_exit_(std::exchange(other.on_exit_, nullptr)) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  std::function<void()> on_exit_;
};

}  // namespace lockstep
