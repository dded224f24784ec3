#pragma once

// The optimizers that the kernels step. See Note [Rules].

#include <lockstep/kernels/detail/float_mode.h>
#include <lockstep/kernels/detail/rules/adagrad.h>
#include <lockstep/kernels/detail/rules/adam.h>
#include <lockstep/kernels/detail/rules/lamb.h>
#include <lockstep/kernels/detail/rules/rmsprop.h>
#include <lockstep/kernels/detail/rules/sgd.h>

namespace lockstep::kernels {

template <class... Rules>
struct RuleList {
  template <class Fn>
  static void for_each(const Fn& fn) {
    (fn(Rules{}), ...);
  }

  /// Calls `fn` with a value of the rule that has this number.
  template <class Fn>
  LOCKSTEP_INLINE static void with(int number, const Fn& fn) {
    int next = 0;
    ((number == next++ ? fn(Rules{}) : void()), ...);
  }

  template <class Rule>
  static constexpr std::uint8_t number_of() {
    std::uint8_t number = 0;
    static_cast<void>(((std::is_same_v<Rule, Rules> || (++number, false)) || ...));
    return number;
  }
};

using Rules = RuleList<AdamRule, AdamWRule, SgdRule, RmspropRule, AdagradRule, LambRule>;

/// For the update with that number, from 1.
template <class Rule>
Recipe make_recipe(const typename Rule::Options& options, std::int64_t step) {
  const FloatMode mode;
  Recipe recipe;
  recipe.rule = Rules::number_of<Rule>();
  recipe.moments = static_cast<std::uint8_t>(Rule::used(options));
  // Multiples of the golden ratio, which spread more evenly than random numbers.
  recipe.dither = static_cast<std::uint32_t>(step) * 0x9e3779b9U;
  const auto narrow = Rule::template prepare<float>(options, step);
  const auto wide = Rule::template prepare<double>(options, step);
  static_assert(sizeof narrow <= sizeof recipe.narrow && sizeof wide <= sizeof recipe.wide);
  memcpy(recipe.narrow, &narrow, sizeof narrow);
  memcpy(recipe.wide, &wide, sizeof wide);
  return recipe;
}

template <class Rule, class T>
LOCKSTEP_INLINE auto coefficients_of(const Recipe& recipe) {
  typename Rule::template Coefficients<T> coefficients;
  memcpy(&coefficients, std::is_same_v<T, float> ? recipe.narrow : recipe.wide,
         sizeof coefficients);
  return coefficients;
}

}  // namespace lockstep::kernels
