#pragma once

#include <torch/optim/optimizer.h>

#include "training/batches.h"

namespace lockstep::vocoder {

/// One for each parameter, undefined where there is none.
using Gradients = std::vector<at::Tensor>;

/// The oracle of `compare`: one process that trains in fp32 with nothing but stock LibTorch.
class StockTrainer {
 public:
  /// Initialises as a run does.
  StockTrainer(const Settings& settings, const Batches& batches, c10::Device device);

  const std::vector<at::Tensor>& parameters() const { return parameters_; }

  /// Leaves the gradients in the parameters, and returns the loss.
  double backward(const Examples& batch);
  void set_weights(const std::vector<at::Tensor>& weights);
  void set_gradients(const Gradients& gradients);

  /// Clips and updates. Returns the norm before clipping.
  double step();

 private:
  c10::Device device_;
  double max_grad_norm_;
  std::shared_ptr<reference_models::Vocoder> model_;
  std::vector<at::Tensor> parameters_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
};

struct StockPrecision {
  std::optional<at::ScalarType> autocast{};
  /// Halved until nothing overflows.
  double loss_scale = 1;
  /// The batch is dealt into this many parts, whose gradients add up in the weights' types.
  int64_t parts = 1;
};

/// Stock LibTorch's gradient at the given weights, which keep their types.
Gradients stock_gradients(const Settings& settings, const std::vector<at::Tensor>& weights,
                          const Examples& batch, const StockPrecision& precision = {});

}  // namespace lockstep::vocoder
