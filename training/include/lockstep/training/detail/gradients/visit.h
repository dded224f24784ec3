#pragma once

// Note [Visits]
//
// One plugin's backward may reach another's parameters. In a GAN those gradients are waste, and a
// stock loop clears them. With two losses on one trunk they are wanted, but they have the other
// plugin's loss scale and sample weights, so they cannot be added. Waste is from a pass whose
// step comes before the owner's next backward, or that the host clears. If both passes come first,
// it must also lie on the way to the visitor's own parameters, and the visitor must step first.
// Anything else is refused.

#include <ATen/core/Tensor.h>

namespace lockstep::detail {

/// Lasts until the visiting plugin steps, or the host clears either one's gradients.
class Visit {
 public:
  explicit Visit(std::string of) : name(std::move(of)) {}

  bool is_open() const { return open_ && (!went_on_to.defined() || went_on_to.grad().defined()); }
  /// Gives one parameter a `.grad` of zeros, on which a zero_grad() shows.
  void leave_witness(const at::Tensor& parameter);
  /// Takes that away. If the host has cleared it, the visit ends.
  void lift_witness();
  void end() {
    lift_witness();
    open_ = false;
  }

  /// Of the first parameter that was reached.
  const std::string name;
  /// The visitor's own parameter that the backward has reached since, if any.
  at::Tensor went_on_to;

 private:
  bool open_ = true;
  at::Tensor parameter_;
  at::Tensor witness_;
  std::int64_t version_ = 0;
};

}  // namespace lockstep::detail
