#pragma once

#include <lockstep/lockstep.h>
#include <torch/optim/sgd.h>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {

/// One network for Lockstep, and its twin for stock LibTorch in one process.
struct Twins {
  explicit Twins(std::uint64_t seed = 0) : net(3, seed), stock(3, seed) {}

  void step_stock(const at::Tensor& loss) {
    plain.zero_grad();
    loss.backward();
    plain.step();
  }
  /// Of the weights' change.
  double error() const {
    return relative_error(joined(net.parameters()) - start, joined(stock.parameters()) - start);
  }

  Net net, stock;
  torch::optim::SGD sgd{net.parameters(), 0.1}, plain{stock.parameters(), 0.1};
  at::Tensor start = joined(stock.parameters());
};

/// All ranks' rows of a step.
inline at::Tensor whole_batch(int size, int step) {
  std::vector<at::Tensor> shares;
  shares.reserve(size);
  for (int r = 0; r < size; ++r) shares.push_back(batch(r, step));
  return at::cat(shares);
}

inline PluginOptions in_fp16(double scale = 1024) {
  return {.opt_level = OptLevel::O1,
          .half_dtype = c10::kHalf,
          .loss_scale = LossScale{.initial = scale}};
}

}  // namespace lockstep::test
