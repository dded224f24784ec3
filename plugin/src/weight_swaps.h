#pragma once

#include <ATen/core/Tensor.h>
#include <lockstep/core/scope.h>

#include <list>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Other values that stand in the parameters for a while, such as their average. The scopes may
/// outlive this, which gives the trained weights back when it is destroyed.
class WeightSwaps {
 public:
  /// Parameters, and a value for each.
  using Values = std::vector<std::pair<at::Tensor, at::Tensor>>;

  ~WeightSwaps() { state_->take_out(); }

  Scope swap_in(Values values) {
    const auto swap = state_->swaps.insert(state_->swaps.end(), std::move(values));
    state_->update();
    return undo([swap](State& state) { state.swaps.erase(swap); });
  }

  /// The parameters hold their trained values until the scope ends.
  Scope suspend() {
    ++state_->suspended;
    state_->update();
    return undo([](State& state) { --state.suspended; });
  }

  bool active() const { return !state_->swaps.empty() && state_->suspended == 0; }

 private:
  struct State {
    void take_out() {
      for (; !trained.empty(); trained.pop_back())
        trained.back().first.copy_(trained.back().second);
    }
    void update() {
      take_out();
      if (suspended > 0) return;
      for (const Values& values : swaps) {
        for (const auto& [parameter, value] : values) {
          // A load may have taken it back to a shape for which there is no such value.
          if (parameter.sizes() != value.sizes()) continue;
          trained.emplace_back(parameter.detach(), parameter.detach().clone());
          parameter.detach().copy_(value);
        }
      }
    }

    std::list<Values> swaps;
    Values trained;
    int suspended = 0;
  };

  template <typename Change>
  Scope undo(Change change) {
    return Scope([change, weak = std::weak_ptr(state_)] {
      const auto state = weak.lock();
      if (!state) return;
      change(*state);
      state->update();
    });
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace lockstep::detail
