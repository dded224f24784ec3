#pragma once

#include <lockstep/amp/detail/engine.h>

namespace lockstep::amp::detail {

/// Which slices of a tensor stay along one dimension, and which are added behind them.
struct Resize {
  /// Checks Plugin::resize()'s arguments, and copies them to the parameter's device. Throws
  /// UsageError.
  Resize(const at::Tensor& parameter, const at::Tensor& keep, const at::Tensor& add,
         std::int64_t along);

  /// For the weights or their like, and for moments, whose added slices are `initial`.
  at::Tensor values(const at::Tensor& whole) const;
  at::Tensor moments(const at::Tensor& whole, double initial) const;

  std::int64_t dim;
  /// Indices.
  at::Tensor kept;
  at::Tensor added;
};

/// Throws UsageError for whatever would keep resize() from going through.
void check_resize(Workspace& work, Engine& engine, std::size_t index);
void resize(Workspace& work, Engine& engine, Peers& peers, std::size_t index, const Resize& how);

/// Leaves zeros, for the caller to overwrite after a refresh.
void reshape(Parameters& parameters, std::size_t index, c10::IntArrayRef shape,
             NamedTensor::History history);

}  // namespace lockstep::amp::detail
