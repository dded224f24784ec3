#pragma once

// Note [Rules]
//
// A rule is all that Lockstep knows of an optimizer that it fuses. It is one struct, listed in
// rules.h, with these members:
//
//   Optimizer, Options, State   its types, which need only be declared
//   kNames                      of its moments, in a checkpoint
//   fields(state)               where a State keeps them
//   visit(options, fn)          calls fn(name, reference) for each option that is compared and
//   stored Coefficients<T>             what is the same for each element prepare<T>(options, step)
//   works those out, for the update with that number, from 1 apply<Lanes>(c, grad, weight, moments)
//   moves the moments, and returns the new weight
//
// and with any of RuleDefaults' that differ. Whatever touches LibTorch's types is a template, so
// that the kernels compile without its headers. apply() follows Note [One source for all
// processors].

#include <lockstep/kernels/detail/lanes/formats.h>

namespace at {
class Tensor;
}

namespace lockstep::kernels {

struct StateFields {
  /// Null for a State that counts no steps.
  std::int64_t* step = nullptr;
  at::Tensor* moments[kMostMoments] = {};
};

struct RuleDefaults {
  /// A bit for each moment that every State has, and for each that these options use.
  static constexpr unsigned kRequired = 0b1;
  template <class Options>
  static unsigned used(const Options& /*options*/) {
    return kRequired;
  }

  /// Of the first moment. The others start at zero.
  template <class Options>
  static double initial_value(const Options& /*options*/) {
    return 0;
  }

  /// Whether its moments may be coded: the first has a sign, and any others are mean squares.
  static constexpr bool kCodes = false;

  /// Whether the step's length depends on the whole parameter. apply() then returns a direction,
  /// and the weight moves against that by rate(c, weight's norm, direction's norm).
  static constexpr bool kNeedsNorms = false;
};

/// std::pow may round differently from one C library or processor to the next.
inline double integer_power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

}  // namespace lockstep::kernels
