#pragma once

#include <lockstep/amp/detail/engine.h>
#include <lockstep/kernels/detail/passes.h>

#include "fused_state.h"
#include "weights.h"

namespace lockstep::amp::detail {

struct Engine::Impl {
  Impl(const Config& given, ParameterSet& set, GradientStore& gradients, Shards shards)
      : config(given),
        parameters(set),
        store(gradients),
        passes(set.device()),
        align(shards.align),
        weights(given, set, std::move(shards)),
        fused(set, gradients, weights) {}

  /// The status's `scale` and `clean_steps`, as a view on the device.
  at::Tensor scaler() {
    close_abandoned();
    return passes.status().narrow(0, 0, 2);
  }
  at::Tensor scale_like(const at::Tensor& tensor);
  void close_abandoned();
  void refresh();
  void set_skips(std::int64_t count);
  std::vector<kernels::Segment> gradient_table() const;
  void step_unfused();

  const Config& config;
  ParameterSet& parameters;
  GradientStore& store;
  kernels::Passes passes;
  std::function<void(const std::vector<at::Tensor>&)> align;
  Weights weights;
  FusedState fused;

  std::shared_ptr<const Outcome> unsettled;
  /// Gradients were made final, and no step has measured them.
  bool finalized = false;
  std::int64_t updates = 0;
  /// Overflows in a row.
  std::int64_t skips = 0;
};

}  // namespace lockstep::amp::detail
