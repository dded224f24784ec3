#pragma once

#include <torch/optim/optimizer.h>

#include <limits>
#include <tuple>
#include <vector>

namespace lockstep::optim {

struct LambOptions : torch::optim::OptimizerCloneableOptions<LambOptions> {
  using Betas = std::tuple<double, double>;

  LambOptions(double lr = 1e-3)
      : lr_(lr) {}  // NOLINT(google-explicit-constructor): as in torch::optim
  TORCH_ARG(double, lr);
  TORCH_ARG(Betas, betas) = {0.9, 0.999};
  TORCH_ARG(double, eps) = 1e-6;
  TORCH_ARG(double, weight_decay) = 0.01;
  /// The bounds of the weight's norm in the trust ratio. The lower one lets a layer that starts at
  /// or near zero grow.
  TORCH_ARG(double, min_weight_norm) = 0;
  TORCH_ARG(double, max_weight_norm) = std::numeric_limits<double>::infinity();
  /// Without it the trust ratio is 1, as is usual for a group of biases and norm layers.
  TORCH_ARG(bool, adapt) = true;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

struct LambParamState : torch::optim::OptimizerCloneableParamState<LambParamState> {
  TORCH_ARG(std::int64_t, step) = 0;
  TORCH_ARG(at::Tensor, exp_avg);
  TORCH_ARG(at::Tensor, exp_avg_sq);

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

/// LAMB, from "Large Batch Optimization for Deep Learning" (You and others, ICLR 2020). Each
/// parameter moves along AdamW's direction, by `lr` times its own norm. Where either norm is zero,
/// it takes AdamW's step. It works by itself, and a plugin or an Amp fuses it.
class Lamb : public torch::optim::Optimizer {
 public:
  /// These two throw UsageError for options that are out of range.
  explicit Lamb(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const LambOptions& defaults = {});
  explicit Lamb(std::vector<at::Tensor> parameters, const LambOptions& defaults = {})
      : Lamb({torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace lockstep::optim
