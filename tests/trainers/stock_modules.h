#pragma once

// Every module of torch::nn, each with a way to call it.

#include <torch/nn/module.h>

#include <functional>

namespace lockstep::test {

struct StockModule {
  struct Instance {
    std::shared_ptr<torch::nn::Module> module;
    /// Takes [N, 48], for an even N.
    std::function<at::Tensor(const at::Tensor&)> call;
  };

  std::string name;
  std::function<Instance()> make;
};

constexpr std::int64_t kFeatures = 48;

std::vector<StockModule> stock_modules();

}  // namespace lockstep::test
