#pragma once

#include <lockstep/amp/options.h>
#include <lockstep/training/detail/workspace.h>

#include <optional>
#include <string>
#include <vector>

namespace lockstep::amp::detail {

using lockstep::detail::NamedTensor;
using lockstep::detail::Parameters;

/// Options that have been checked, with their defaults filled in.
struct Config {
  /// Throws UsageError with the valid choices. Changes nothing.
  Config(const Options& given, const Parameters& parameters, bool sharded);

  /// Whether an fp32 parameter or buffer becomes half.
  bool casts(const NamedTensor& entry, bool is_buffer) const;
  /// Half weights under autocast, where any of them may as well be fp32.
  bool is_o2() const { return options.opt_level == OptLevel::O2; }
  /// Those of one process.
  lockstep::detail::StepOptions step_options() const;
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
  /// Whether some optimizer's step depends on the norms of whole parameters.
  bool needs_norms = false;
  /// Tests turn this on for the CPU.
  bool deferred = false;
};

}  // namespace lockstep::amp::detail
