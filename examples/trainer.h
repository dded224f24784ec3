#pragma once

// A trainer, a model and data that know nothing of Lockstep. Two examples make them data-parallel
// without changing this file.

#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/step_lr.h>

#include <functional>

struct Regressor : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return output(norm(hidden(x)).tanh()); }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(4, 32));
  torch::nn::LayerNorm norm =
      register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({32})));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 1));
};

struct Trainer {
  using Pass = std::function<torch::Tensor()>;

  /// Returns the last loss.
  double fit(Regressor& model, torch::optim::Optimizer& optimizer, int steps) const {
    torch::optim::StepLR schedule(optimizer, 100, 0.5);
    torch::Tensor loss;
    for (int step = 0; step < steps; ++step) {
      const torch::Tensor x = torch::randn({32, 4}, model.hidden->weight.device());
      const torch::Tensor y = x.sin().sum(1, true);
      optimizer.zero_grad();
      loss = around_forward([&] { return torch::mse_loss(model.forward(x).to(torch::kFloat), y); });
      run_backward(loss);
      optimizer.step();
      schedule.step();
    }
    return loss.item<double>();
  }

  // Its callback points.
  std::function<torch::Tensor(const Pass&)> around_forward = [](const Pass& pass) {
    return pass();
  };
  std::function<void(const torch::Tensor&)> run_backward = [](const torch::Tensor& loss) {
    loss.backward();
  };
};
