#pragma once

#include <lockstep/amp/options.h>
#include <lockstep/kernels/detail/gradient_store.h>

#include <optional>
#include <string>
#include <vector>

namespace lockstep::amp::detail {

using lockstep::detail::GradientStore;
using lockstep::detail::NamedTensor;
using lockstep::detail::ParameterSet;

/// Options that have been checked, with their defaults filled in.
struct Config {
  /// Throws UsageError with the valid choices. Changes nothing.
  Config(const Options& given, const ParameterSet& parameters, bool sharded);

  /// Whether an fp32 parameter or buffer becomes half.
  bool casts(const NamedTensor& entry, bool is_buffer) const;
  lockstep::detail::StoreOptions store_options(int ranks) const;
  /// "name = value" lines, for comparing ranks.
  std::vector<std::string> describe() const;

  Options options;
  /// None at O0.
  std::optional<c10::ScalarType> half;
  std::optional<c10::ScalarType> autocast;
  bool keep_norms = false;
  bool masters = false;
  LossScale scale;
  bool scaled = false;
  /// Whether a step's result is awaited only in the next step. Tests turn this on for the CPU.
  bool deferred = false;
};

}  // namespace lockstep::amp::detail
