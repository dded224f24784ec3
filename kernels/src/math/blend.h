#pragma once

// blend()'s arithmetic. See Note [One source for all processors].

#include "math/masters.h"

namespace lockstep::kernels {

/// A Flow in its own types.
template <class From, class Onto, class To>
struct Blending {
  using Value = Real<To>;

  const From* from;
  const Onto* onto;
  To* to;
  Mix mix;
  Value rate;
  Value divisor;

  template <class Values>
  LOCKSTEP_INLINE static Values if_finite(Values value, Values otherwise) {
    return value * Value{0} == Value{0} ? value : otherwise;
  }

  /// An operand that is missing is given as zero.
  template <class Lanes, class Values>
  LOCKSTEP_INLINE Values apply(Lanes /*lanes*/, Values fresh, Values old) const {
    Values result = from != nullptr ? fresh : old;
    if (from != nullptr && onto != nullptr) {
      if (mix == Mix::add) {
        result = old + fresh;
      } else if (mix == Mix::average) {
        // From the nearer end, so that rates of 0 and 1 are exact.
        result = rate < 0.5 ? old + (fresh - old) * rate : fresh - (fresh - old) * (1 - rate);
        result = if_finite(result, fresh);
      } else if (mix == Mix::repair) {
        result = if_finite(fresh, old);
      } else if constexpr (kIsHalf<From>) {
        result = reconcile<Lanes>(From{}, fresh, old);
      }
      if constexpr (kIsHalf<Onto>) result = Lanes::round(Onto{}, result);
    }
    return divisor != 1 ? result / divisor : result;
  }
};

}  // namespace lockstep::kernels
