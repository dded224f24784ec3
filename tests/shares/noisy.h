#pragma once

#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/utils.h>

#include "defaults/twins.h"

namespace lockstep::test {

struct Numbers : torch::data::datasets::Dataset<Numbers, int> {
  int get(std::size_t item) override { return static_cast<int>(item); }
  std::optional<std::size_t> size() const override { return std::nullopt; }
};

/// Has statistics that its forward reads, dropout, and a table that spans several chunks.
struct Noisy : Net {
  Noisy() : Net(4) { to(test_device()); }

  at::Tensor forward(const std::vector<int>& items, bool short_cut = false) {
    std::vector<at::Tensor> rows;
    rows.reserve(items.size());
    for (const int item : items) rows.push_back(seeded({2, kWidth}, item));
    at::Tensor x = layer(0, at::cat(rows).to(input_type));
    const at::Tensor earlier_mean = norm->running_mean.clone();
    x = at::dropout(norm(x) + earlier_mean, 0.2, true) * table.mean(0).add(1);
    return short_cut ? loss({1}, x) : loss({1, 2, 1}, x);
  }

  c10::ScalarType input_type = c10::kFloat;
  at::Tensor table = register_parameter("table", seeded({7001, kWidth}, 1));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(kWidth));
};

inline World alone(const World& world) {
  return World({.device = world.device(), .log = [](const std::string& /*line*/) {}});
}

}  // namespace lockstep::test
