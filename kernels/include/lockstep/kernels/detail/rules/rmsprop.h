#pragma once

#include <lockstep/kernels/detail/rules/rule.h>

namespace torch::optim {
class RMSprop;
struct RMSpropOptions;
struct RMSpropParamState;
}  // namespace torch::optim

namespace lockstep::kernels {

struct RmspropRule : RuleDefaults {
  using Optimizer = torch::optim::RMSprop;
  using Options = torch::optim::RMSpropOptions;
  using State = torch::optim::RMSpropParamState;

  static constexpr const char* kNames[kMostMoments] = {"square_avg", "momentum_buffer", "grad_avg"};

  template <class S>
  static StateFields fields(S& state) {
    return {&state.step(), {&state.square_avg(), &state.momentum_buffer(), &state.grad_avg()}};
  }

  template <class O, class Fn>
  static void visit(O& options, const Fn& fn) {
    fn("lr", options.lr());
    fn("alpha", options.alpha());
    fn("eps", options.eps());
    fn("weight_decay", options.weight_decay());
    fn("momentum", options.momentum());
    fn("centered", options.centered());
  }

  template <class O>
  static unsigned used(const O& options) {
    return 0b1U | (options.momentum() > 0 ? 0b10U : 0) | (options.centered() ? 0b100U : 0);
  }

  template <class T>
  struct Coefficients {
    bool decays, buffers, centered;
    T decay, keep, take, eps, momentum, lr;
  };

  template <class T, class O>
  static Coefficients<T> prepare(const O& options, std::int64_t /*step*/) {
    return {options.weight_decay() != 0,
            options.momentum() > 0,
            options.centered(),
            T(options.weight_decay()),
            T(options.alpha()),
            T(1 - options.alpha()),
            T(options.eps()),
            T(options.momentum()),
            T(options.lr())};
  }

  template <class Lanes, class T, class Value>
  LOCKSTEP_INLINE static Value apply(const Coefficients<T>& c, Value grad, Value weight,
                                     Value* moments) {
    if (c.decays) grad += weight * c.decay;
    Value variance = moments[0] = moments[0] * c.keep + grad * c.take * grad;
    if (c.centered) {
      const Value mean = moments[2] = moments[2] * c.keep + grad * c.take;
      variance -= mean * mean;
    }
    Value move = grad / (Lanes::sqrt(variance) + c.eps);
    if (c.buffers) move = moments[1] = moments[1] * c.momentum + move;
    return weight - move * c.lr;
  }
};

}  // namespace lockstep::kernels
