#pragma once

#include <lockstep/ddp/world.h>
#include <torch/nn/module.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/pimpl.h>

namespace lockstep::ddp {

/// Batch normalisation over the joined batch of all ranks, for input [N, C] to [N, C, D, H, W].
/// It has the options, parameters and buffers of torch::nn::BatchNorm1d, 2d and 3d.
///
/// In training mode forward and backward are collective, and ranks may hold any number of samples,
/// or none. Gradient buckets then leave only after backward.
class SyncBatchNormImpl : public torch::nn::Module {
 public:
  /// All ranks construct their layers in the same order.
  SyncBatchNormImpl(World world, const torch::nn::BatchNormOptions& norm_options);

  /// Throws UsageError for a wrong shape, and in training mode what World's collectives do. Does
  /// not wait for the device.
  at::Tensor forward(const at::Tensor& input);

  torch::nn::BatchNormOptions options;
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;

 private:
  World world_;
  /// Tells layers of one width apart: their order of construction on this World.
  std::int64_t number_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace lockstep::ddp
