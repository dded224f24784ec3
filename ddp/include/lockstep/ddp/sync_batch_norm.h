#pragma once

#include <lockstep/ddp/world.h>
#include <torch/nn/modules/batchnorm.h>

namespace lockstep::ddp {

/// Batch normalisation over the joined batch of all ranks, for input [N, C] to [N, C, D, H, W].
/// It has the options, tensors and members of torch::nn::BatchNorm1d, 2d and 3d.
///
/// In training mode forward and backward are collective, and ranks may hold any number of samples,
/// or none. Gradient buckets then leave only after backward. A rank without samples runs both on an
/// empty batch, with `{.samples = 0}`. Inside Plugin::initialize() the layer sees only rank 0's
/// batch.
class SyncBatchNormImpl
    : public torch::nn::NormImplBase<1, SyncBatchNormImpl, torch::nn::BatchNormOptions> {
 public:
  /// All ranks construct their layers in the same order.
  SyncBatchNormImpl(World world, const torch::nn::BatchNormOptions& norm_options);

  /// Throws UsageError for a wrong shape, and in training mode what World's collectives do. Does
  /// not wait for the device.
  at::Tensor forward(const at::Tensor& input);

  void pretty_print(std::ostream& stream) const override;

 private:
  void _check_input_dim(const at::Tensor& input) override;

  World world_;
  /// Tells layers of one width apart: their order of construction on this World.
  std::int64_t number_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace lockstep::ddp
