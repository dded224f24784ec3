#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>

namespace lockstep::ddp {

/// How replicas are kept in step. All ranks pass the same values.
struct Options {
  /// Gradients leave in buckets of about this size. A parameter is never split.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  /// Whether buckets leave during backward. Turn it off if your backward calls collectives.
  bool overlap = true;
  /// The type that gradients travel and are summed in: kFloat or kBFloat16. Default: their own.
  /// fp64 gradients always travel as they are.
  std::optional<c10::ScalarType> wire_dtype{};
  /// At each step, buffers take the values of the lowest rank that ran a backward.
  bool broadcast_buffers = true;
  /// Steps between comparisons of the replicas' weights, which wait for the device. 0: only at
  /// the first step.
  std::int64_t checksum_every = 100;
  /// After this many steps since attaching, parameters that have had no gradient, or only zeros,
  /// are logged. If that is all of them it throws TrainingError. 0: never.
  std::int64_t report_unused_at = 10;
};

}  // namespace lockstep::ddp
