#pragma once

// Checks against silent failure. The `explain` functions are collective, and run only once a vote
// has shown a difference.

#include <lockstep/ddp/options.h>
#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/passes.h>

#include <string>
#include <vector>

#include "channel.h"

namespace lockstep::detail {

/// The tensors' types and shapes, as a line each and as a quick hash.
std::vector<std::string> describe_shapes(const char* kind, const std::vector<NamedTensor>& entries);
std::uint64_t hash_shapes(const std::vector<NamedTensor>& entries);

/// One line for each fact that ranks must share at start-up.
std::vector<std::string> describe_setup(const ParameterSet& parameters,
                                        const ddp::Options& options);
/// One line for each optimizer option and each parameter's group.
std::vector<std::string> describe_optimizers(const ParameterSet& parameters);

/// Throws DivergenceError with the first line that differs between the ranks that `vote`.
[[noreturn]] void explain_lines(Channel& channel, const std::vector<std::string>& lines, bool vote,
                                const std::string& when, const std::string& remedy);

/// A checksum of each parameter. Waits for the device.
std::vector<std::int64_t> weight_checksums(const ParameterSet& parameters);

/// Names the first parameter that differs, and the ranks that are in the minority on it.
DivergenceError explain_weights(Channel& channel, const ParameterSet& parameters,
                                const std::vector<std::int64_t>& checksums);

/// Finds the parameters that get no gradient, or only zeros, in a run's first steps.
class UnusedReport {
 public:
  UnusedReport(Channel& channel, const ParameterSet& parameters, const GradientStore& store,
               std::int64_t report_at)
      : channel_(channel),
        parameters_(parameters),
        store_(store),
        remaining_(report_at),
        steps_(report_at) {}

  /// Looks at one step's averaged gradients, and reports after the last. Waits for the device.
  void observe();

 private:
  enum class Seen : std::uint8_t { nothing, zeros, values };
  void report() const;

  Channel& channel_;
  const ParameterSet& parameters_;
  const GradientStore& store_;
  std::int64_t remaining_;
  std::int64_t steps_;
  std::vector<Seen> seen_;
};

}  // namespace lockstep::detail
