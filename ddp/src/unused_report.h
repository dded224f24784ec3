#pragma once

#include <lockstep/kernels/detail/gradient_store.h>

#include <vector>

#include "channel.h"

namespace lockstep::detail {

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
