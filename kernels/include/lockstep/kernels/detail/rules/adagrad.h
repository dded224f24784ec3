#pragma once

#include <lockstep/kernels/detail/rules/rule.h>

namespace torch::optim {
class Adagrad;
struct AdagradOptions;
struct AdagradParamState;
}  // namespace torch::optim

namespace lockstep::kernels {

struct AdagradRule : RuleDefaults {
  using Optimizer = torch::optim::Adagrad;
  using Options = torch::optim::AdagradOptions;
  using State = torch::optim::AdagradParamState;

  static constexpr const char* kNames[kMostMoments] = {"sum"};

  template <class S>
  static StateFields fields(S& state) {
    return {&state.step(), {&state.sum()}};
  }

  template <class O, class Fn>
  static void visit(O& options, const Fn& fn) {
    fn("lr", options.lr());
    fn("lr_decay", options.lr_decay());
    fn("weight_decay", options.weight_decay());
    fn("eps", options.eps());
  }

  template <class O>
  static double initial_value(const O& options) {
    return options.initial_accumulator_value();
  }

  template <class T>
  struct Coefficients {
    bool decays;
    T decay, eps, step_size;
  };

  template <class T, class O>
  static Coefficients<T> prepare(const O& options, std::int64_t step) {
    return {options.weight_decay() != 0, T(options.weight_decay()), T(options.eps()),
            T(options.lr() / (1 + static_cast<double>(step - 1) * options.lr_decay()))};
  }

  template <class Lanes, class T, class Value>
  LOCKSTEP_INLINE static Value apply(const Coefficients<T>& c, Value grad, Value weight,
                                     Value* moments) {
    if (c.decays) grad += weight * c.decay;
    moments[0] += grad * grad;
    return weight - grad * c.step_size / (Lanes::sqrt(moments[0]) + c.eps);
  }
};

}  // namespace lockstep::kernels
