#pragma once

// Things that befall a training program and must leave its result alone.

#include <lockstep/lockstep.h>

#include <filesystem>
#include <functional>
#include <optional>

namespace lockstep::test {

/// Plugins that are attached meanwhile read each step's result late, as on a GPU.
class Deferral {
 public:
  Deferral();
  ~Deferral();
  Deferral(const Deferral&) = delete;
  Deferral& operator=(const Deferral&) = delete;

 private:
  bool was_on_;
};

struct Tripwire {
  std::function<void()> trip = [] {};
};

/// An optimizer that is not fused, and calls `trip` before each step.
template <typename Base>
struct Tripped : Base, Tripwire {
  using Base::Base;
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    trip();
    return Base::step(closure);
  }
};

struct Events {
  enum class Point : std::uint8_t {
    none,
    before_step,
    on_gradients,
    on_update,
    on_step,
    optimizer
  };

  bool deferred = false;
  /// The host's code throws there once, on that rank, from that step on. The host goes on.
  Point failure = Point::none;
  int failing_rank = 0;
  int failing_step = 0;
  /// Before that step, the host saves and loads inside swap_in(). Within it, a save is refused.
  int saving_step = -1;
  std::filesystem::path folder{};
};

/// Makes the events happen to one rank's plugin, if it has one, and optimizer.
class Disturber {
 public:
  /// After each update the parameters are multiplied by `shrink`.
  Disturber(Events events, const World& world, Plugin* plugin, torch::optim::Optimizer& optimizer,
            std::function<std::int64_t()> steps, double shrink);

  /// Returns whether `action` ran to its end, which the failure may keep it from.
  bool survives(const std::function<void()>& action);
  void before_step(int step);
  void with_gradients(int step);
  /// Collective. `all_active` ranks have each seen the failure, if there was one.
  void expect_reported(bool all_active) const;

 private:
  void fail_at(Events::Point point);

  Events events_;
  World world_;
  Plugin* plugin_;
  std::function<std::int64_t()> steps_;
  std::optional<hooks::WeightAverage> average_;
  int thrown_ = 0;
  int caught_ = 0;
};

}  // namespace lockstep::test
