#pragma once

// Pass 2's arithmetic. See Note [One source for all processors].

#include <lockstep/kernels/detail/lanes/formats.h>

namespace lockstep::kernels {

/// Turns a stored gradient into the one that the optimizer sees.
template <class T>
struct Rescaling {
  /// The multiplier as two factors: clipping a gradient near fp32's maximum needs one that fp32
  /// could only hold as a subnormal.
  T coarse;
  T fine;
  T limit;

  template <class Value>
  LOCKSTEP_INLINE Value operator()(Value stored) const {
    const Value grad = stored * coarse * fine;
    const Value capped = grad > limit ? Value{} + limit : grad;
    return capped < -limit ? Value{} - limit : capped;
  }
};

template <class T>
LOCKSTEP_INLINE Rescaling<T> make_rescaling(double multiplier, double clip_value) {
  const double coarse = ::fabs(multiplier) < 0x1p-64 ? 0x1p-64 : 1;
  return {static_cast<T>(coarse), static_cast<T>(multiplier / coarse), static_cast<T>(clip_value)};
}

/// Which terms of the update apply.
struct Form {
  /// How many of the segment's states are in use: 0 or 1 for SGD, 2 for Adam, 3 with AMSGrad.
  std::uint8_t states;
  bool nesterov;
  /// SGD's first step, where the buffer's old contents mean nothing.
  bool starts_buffer;
  bool adds_decay;
};

/// An optimizer's options at one step, with all that is the same for each element worked out.
template <class T>
struct Coefficients {
  Form form;
  T added_decay;  // Adam and SGD add this much of the weight to the gradient
  T keep_weight;  // AdamW shrinks the weight instead
  T keep_first;
  T take_first;
  T keep_second;
  T take_second;
  T second_correction;
  T eps;
  T step_size;
};

template <class T>
LOCKSTEP_INLINE Coefficients<T> narrow(const Coefficients<double>& c) {
  return {c.form,
          static_cast<T>(c.added_decay),
          static_cast<T>(c.keep_weight),
          static_cast<T>(c.keep_first),
          static_cast<T>(c.take_first),
          static_cast<T>(c.keep_second),
          static_cast<T>(c.take_second),
          static_cast<T>(c.second_correction),
          static_cast<T>(c.eps),
          static_cast<T>(c.step_size)};
}

/// The master, unless the host has written to the half weight since that was rounded from it.
template <class Lanes, class Half, class Value>
LOCKSTEP_INLINE Value reconcile(Half format, Value weight, Value master) {
  return Lanes::round(format, master) == weight ? master : weight;
}

/// Returns the new weight, and updates the states that the form uses.
template <class Lanes, class T, class Value>
LOCKSTEP_INLINE Value optimize(const Coefficients<T>& c, Value grad, Value weight, Value& first,
                               Value& second, Value& second_peak) {
  if (c.form.adds_decay) grad += weight * c.added_decay;
  if (c.form.states == 0) return weight - grad * c.step_size;
  first = c.form.starts_buffer ? grad : first * c.keep_first + grad * c.take_first;
  if (c.form.states == 1) {
    return weight - (c.form.nesterov ? grad + first * c.keep_first : first) * c.step_size;
  }
  second = second * c.keep_second + grad * c.take_second * grad;
  Value variance = second;
  if (c.form.states == 3) variance = second_peak = second_peak > second ? second_peak : second;
  const Value denominator = Lanes::sqrt(variance) * c.second_correction + c.eps;
  return weight * c.keep_weight - first * c.step_size / denominator;
}

}  // namespace lockstep::kernels
