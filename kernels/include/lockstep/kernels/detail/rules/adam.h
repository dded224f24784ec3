#pragma once

#include <lockstep/kernels/detail/rules/rule.h>

#include <tuple>

namespace torch::optim {
class Adam;
struct AdamOptions;
struct AdamParamState;
class AdamW;
struct AdamWOptions;
struct AdamWParamState;
}  // namespace torch::optim

namespace lockstep::kernels {

/// Adam adds its weight decay to the gradient, and AdamW shrinks the weight instead.
template <bool kShrinks>
struct AdamFamily : RuleDefaults {
  static constexpr const char* kNames[kMostMoments] = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
  static constexpr unsigned kRequired = 0b11;
  static constexpr bool kCodes = true;

  template <class State>
  static StateFields fields(State& state) {
    return {&state.step(), {&state.exp_avg(), &state.exp_avg_sq(), &state.max_exp_avg_sq()}};
  }

  template <class Options, class Fn>
  static void visit(Options& options, const Fn& fn) {
    fn("lr", options.lr());
    fn("beta1", std::get<0>(options.betas()));
    fn("beta2", std::get<1>(options.betas()));
    fn("eps", options.eps());
    fn("weight_decay", options.weight_decay());
    fn("amsgrad", options.amsgrad());
  }

  template <class Options>
  static unsigned used(const Options& options) {
    return options.amsgrad() ? 0b111 : 0b11;
  }

  template <class T>
  struct Coefficients {
    bool decays, amsgrad;
    T decay, keep_first, take_first, keep_second, take_second, second_correction, eps, step_size;
  };

  template <class T, class Options>
  static Coefficients<T> prepare(const Options& options, std::int64_t step) {
    const auto [beta1, beta2] = options.betas();
    return {options.weight_decay() != 0,
            options.amsgrad(),
            T(kShrinks ? 1 - options.lr() * options.weight_decay() : options.weight_decay()),
            T(beta1),
            T(1 - beta1),
            T(beta2),
            T(1 - beta2),
            T(1 / std::sqrt(1 - integer_power(beta2, step))),
            T(options.eps()),
            T(options.lr() / (1 - integer_power(beta1, step)))};
  }

  template <class Lanes, class T, class Value>
  LOCKSTEP_INLINE static Value apply(const Coefficients<T>& c, Value grad, Value weight,
                                     Value* moments) {
    if (!kShrinks && c.decays) grad += weight * c.decay;
    if (kShrinks) weight *= c.decay;
    const Value first = moments[0] = moments[0] * c.keep_first + grad * c.take_first;
    Value second = moments[1] = moments[1] * c.keep_second + grad * c.take_second * grad;
    if (c.amsgrad) second = moments[2] = moments[2] > second ? moments[2] : second;
    return weight - first * c.step_size / (Lanes::sqrt(second) * c.second_correction + c.eps);
  }
};

struct AdamRule : AdamFamily<false> {
  using Optimizer = torch::optim::Adam;
  using Options = torch::optim::AdamOptions;
  using State = torch::optim::AdamParamState;
};

struct AdamWRule : AdamFamily<true> {
  using Optimizer = torch::optim::AdamW;
  using Options = torch::optim::AdamWOptions;
  using State = torch::optim::AdamWParamState;
};

}  // namespace lockstep::kernels
