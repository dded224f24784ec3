#include <lockstep/amp/detail/loss_scaler.h>

namespace lockstep::amp::detail {

LossScaler::LossScaler(const Config& config, const at::Tensor& status)
    : state(status.narrow(0, 0, 2)), config_(config) {
  state[0].fill_(config.scale().initial);
}

kernels::ScalerPolicy LossScaler::policy() const {
  const LossScale scale = config_.scale();
  return {.dynamic = scale.dynamic,
          .growth = scale.growth_factor,
          .backoff = scale.backoff_factor,
          .min_scale = scale.min,
          .max_scale = scale.max,
          .interval = scale.growth_interval};
}

at::Tensor LossScaler::scale(const at::Tensor& loss) const {
  if (!config_.scaled) return loss;
  // A copy, since the step moves the scale while a graph may still hold this one.
  return loss * state[0].to(loss.device(), c10::promoteTypes(loss.scalar_type(), c10::kFloat),
                            /*non_blocking=*/false, /*copy=*/true);
}

}  // namespace lockstep::amp::detail
