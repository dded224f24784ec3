#pragma once

// The entries that a fused optimizer's state() holds while attached: torch::optim's own types, made
// of views of our slabs, so that the host can read, save and replace them as it always could.

#include <lockstep/core/error.h>
#include <lockstep/kernels/detail/segment.h>
#include <lockstep/training/detail/outcome.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <array>
#include <memory>
#include <type_traits>

namespace lockstep::amp::detail {

/// An entry's content, whatever the rule. SGD uses the first tensor, and counts no steps.
struct Moments {
  std::int64_t step = 0;
  std::array<at::Tensor, 3> tensors{};
};

/// What entries need to know when the host saves them.
struct SaveContext {
  bool sharded = false;
  /// The step that has been counted although it may yet turn out to have overflowed.
  std::shared_ptr<const lockstep::detail::Outcome> unread;
};

/// Calls `visit` with a null pointer of the rule's state type.
template <typename Visit>
decltype(auto) with_state_type(kernels::Rule rule, Visit visit) {
  if (rule == kernels::Rule::adam)
    return visit(static_cast<torch::optim::AdamParamState*>(nullptr));
  if (rule == kernels::Rule::adamw)
    return visit(static_cast<torch::optim::AdamWParamState*>(nullptr));
  return visit(static_cast<torch::optim::SGDParamState*>(nullptr));
}

template <typename State>
constexpr bool kIsSgd = std::is_same_v<State, torch::optim::SGDParamState>;

template <typename State>
Moments read_moments(const State& state) {
  if constexpr (kIsSgd<State>) {
    return {1, {state.momentum_buffer()}};
  } else {
    return {state.step(), {state.exp_avg(), state.exp_avg_sq(), state.max_exp_avg_sq()}};
  }
}

template <typename State>
void write_moments(State& state, const Moments& moments) {
  if constexpr (kIsSgd<State>) {
    state.momentum_buffer(moments.tensors[0]);
  } else {
    state.step(moments.step).exp_avg(moments.tensors[0]).exp_avg_sq(moments.tensors[1]);
    state.max_exp_avg_sq(moments.tensors[2]);
  }
}

/// The part of an entry that does not depend on its rule.
class AttachedState {
 public:
  virtual ~AttachedState() = default;
  /// Whether the host has left these tensors in place.
  virtual bool holds(const std::array<at::Tensor, 3>& tensors) const = 0;
  /// Adds to the step count, and returns it. SGD's is 1 for the first update and then higher.
  virtual std::int64_t count(std::int64_t steps) = 0;

  std::shared_ptr<const SaveContext> context;
  /// How much of the count comes from which step.
  std::int64_t last_step = 0;
  std::int64_t last_counts = 0;
};

template <typename State>
class Attached final : public State, public AttachedState {
 public:
  explicit Attached(const Moments& moments) : sgd_steps_(moments.step) {
    write_moments<State>(*this, moments);
  }

  bool holds(const std::array<at::Tensor, 3>& tensors) const override {
    if constexpr (kIsSgd<State>) {
      return this->momentum_buffer().is_same(tensors[0]);
    } else {
      return this->exp_avg().is_same(tensors[0]) && this->exp_avg_sq().is_same(tensors[1]) &&
             this->max_exp_avg_sq().is_same(tensors[2]);
    }
  }

  std::int64_t count(std::int64_t steps) override {
    if constexpr (kIsSgd<State>) {
      return sgd_steps_ += steps;
    } else {
      return this->step() += steps;
    }
  }

  using State::serialize;
  /// A view would write its whole slab.
  void serialize(torch::serialize::OutputArchive& archive) const override {
    if (context->sharded) {
      throw UsageError(
          "this optimizer's state is sharded over ranks, so torch::save would write "
          "only a part; use the plugin's save(), or detach() first");
    }
    Moments moments = read_moments<State>(*this);
    const auto& unread = context->unread;
    if (unread && unread->step == last_step && unread->overflowed()) {
      moments.step -= last_counts;
    }
    for (at::Tensor& tensor : moments.tensors) {
      if (tensor.defined()) tensor = tensor.clone();
    }
    State plain;
    write_moments(plain, moments);
    plain.serialize(archive);
  }

 private:
  std::int64_t sgd_steps_;
};

}  // namespace lockstep::amp::detail
