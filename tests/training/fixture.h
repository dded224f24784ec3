#pragma once

#include <lockstep/training/detail/workspace.h>
#include <torch/optim/sgd.h>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {

/// A net of two layers with its workspace: parameters "w0", "b0", "w1" and "b1".
struct Bench {
  explicit Bench(detail::StepOptions options = {})
      : work(parameters, logging(std::move(options))) {}

  detail::StepOptions logging(detail::StepOptions options) {
    options.log = [this](const std::string& line) { log += line; };
    return options;
  }
  at::Tensor loss(int step = 0) const { return net.loss(batch(0, step)); }

  std::string log;
  Net net{2};
  torch::optim::SGD optimizer{net.parameters(), torch::optim::SGDOptions(0.5).momentum(0.5)};
  detail::Parameters parameters{{{"", net}}, {optimizer}};
  detail::Workspace work;
};

}  // namespace lockstep::test
