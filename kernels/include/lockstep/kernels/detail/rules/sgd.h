#pragma once

#include <lockstep/kernels/detail/rules/rule.h>

namespace torch::optim {
class SGD;
struct SGDOptions;
struct SGDParamState;
}  // namespace torch::optim

namespace lockstep::kernels {

struct SgdRule : RuleDefaults {
  using Optimizer = torch::optim::SGD;
  using Options = torch::optim::SGDOptions;
  using State = torch::optim::SGDParamState;

  static constexpr const char* kNames[kMostMoments] = {"momentum_buffer"};
  static constexpr bool kCodes = true;

  template <class S>
  static StateFields fields(S& state) {
    return {nullptr, {&state.momentum_buffer()}};
  }

  template <class O, class Fn>
  static void visit(O& options, const Fn& fn) {
    fn("lr", options.lr());
    fn("momentum", options.momentum());
    fn("dampening", options.dampening());
    fn("weight_decay", options.weight_decay());
    fn("nesterov", options.nesterov());
  }

  template <class O>
  static unsigned used(const O& options) {
    return options.momentum() != 0 ? 0b1 : 0;
  }

  template <class T>
  struct Coefficients {
    /// At the start the buffer's old contents mean nothing.
    bool decays, buffers, starts, nesterov;
    T decay, keep, take, lr;
  };

  template <class T, class O>
  static Coefficients<T> prepare(const O& options, std::int64_t step) {
    return {options.weight_decay() != 0,
            options.momentum() != 0,
            step == 1,
            options.nesterov(),
            T(options.weight_decay()),
            T(options.momentum()),
            T(1 - options.dampening()),
            T(options.lr())};
  }

  template <class Lanes, class T, class Value>
  LOCKSTEP_INLINE static Value apply(const Coefficients<T>& c, Value grad, Value weight,
                                     Value* moments) {
    if (c.decays) grad += weight * c.decay;
    if (!c.buffers) return weight - grad * c.lr;
    const Value buffer = moments[0] = c.starts ? grad : moments[0] * c.keep + grad * c.take;
    return weight - (c.nesterov ? grad + buffer * c.keep : buffer) * c.lr;
  }
};

}  // namespace lockstep::kernels
