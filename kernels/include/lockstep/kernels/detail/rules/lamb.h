#pragma once

#include <lockstep/kernels/detail/rules/rule.h>

#include <tuple>

namespace lockstep::optim {
class Lamb;
struct LambOptions;
struct LambParamState;
}  // namespace lockstep::optim

namespace lockstep::kernels {

struct LambRule : RuleDefaults {
  using Optimizer = lockstep::optim::Lamb;
  using Options = lockstep::optim::LambOptions;
  using State = lockstep::optim::LambParamState;

  static constexpr const char* kNames[kMostMoments] = {"exp_avg", "exp_avg_sq"};
  static constexpr unsigned kRequired = 0b11;
  static constexpr bool kCodes = true;
  static constexpr bool kNeedsNorms = true;

  template <class S>
  static StateFields fields(S& state) {
    return {&state.step(), {&state.exp_avg(), &state.exp_avg_sq()}};
  }

  template <class O, class Fn>
  static void visit(O& options, const Fn& fn) {
    fn("lr", options.lr());
    fn("beta1", std::get<0>(options.betas()));
    fn("beta2", std::get<1>(options.betas()));
    fn("eps", options.eps());
    fn("weight_decay", options.weight_decay());
    fn("min_weight_norm", options.min_weight_norm());
    fn("max_weight_norm", options.max_weight_norm());
    fn("adapt", options.adapt());
  }

  template <class O>
  static unsigned used(const O& /*options*/) {
    return kRequired;
  }

  template <class T>
  struct Coefficients {
    bool adapts;
    T keep_first, take_first, keep_second, take_second, first_correction, second_correction;
    T eps, decay, lr, min_norm, max_norm;
  };

  template <class T, class O>
  static Coefficients<T> prepare(const O& options, std::int64_t step) {
    const auto [beta1, beta2] = options.betas();
    return {options.adapt(),
            T(beta1),
            T(1 - beta1),
            T(beta2),
            T(1 - beta2),
            T(1 / (1 - integer_power(beta1, step))),
            T(1 / std::sqrt(1 - integer_power(beta2, step))),
            T(options.eps()),
            T(options.weight_decay()),
            T(options.lr()),
            T(options.min_weight_norm()),
            T(options.max_weight_norm())};
  }

  template <class Lanes, class T, class Value>
  LOCKSTEP_INLINE static Value apply(const Coefficients<T>& c, Value grad, Value weight,
                                     Value* moments) {
    const Value first = moments[0] = moments[0] * c.keep_first + grad * c.take_first;
    const Value second = moments[1] = moments[1] * c.keep_second + grad * c.take_second * grad;
    return first * c.first_correction / (Lanes::sqrt(second) * c.second_correction + c.eps) +
           weight * c.decay;
  }

  LOCKSTEP_INLINE static double rate(const Coefficients<double>& c, double weight_norm,
                                     double direction_norm) {
    const double raised = weight_norm < c.min_norm ? c.min_norm : weight_norm;
    const double bounded = raised > c.max_norm ? c.max_norm : raised;
    return c.adapts && bounded > 0 && direction_norm > 0 ? c.lr * bounded / direction_norm : c.lr;
  }
};

}  // namespace lockstep::kernels
