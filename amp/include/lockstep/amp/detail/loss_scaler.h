#pragma once

#include <lockstep/amp/detail/config.h>

namespace lockstep::amp::detail {

/// The loss scale, which lives in the passes' status on the device.
class LossScaler {
 public:
  LossScaler(const Config& config, const at::Tensor& status);

  at::Tensor scale(const at::Tensor& loss) const;
  /// Waits for the device.
  double value() const { return state[0].item<double>(); }
  kernels::ScalerPolicy policy() const;

  /// The status's `scale` and `clean_steps`.
  const at::Tensor state;

 private:
  const Config& config_;
};

}  // namespace lockstep::amp::detail
