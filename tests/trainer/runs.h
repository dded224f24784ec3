// Reads and judges what test_trainer leaves.
#pragma once

#include <lockstep/samplers/distributed_sampler.h>

#include "launcher/shell.h"
#include "task.h"

namespace lockstep::shell_test {

/// The loss at each step, from stock LibTorch in one process on the whole batch.
inline std::vector<double> oracle_losses(int64_t steps) {
  torch::manual_seed(0);
  task::Learner learner(7, false);
  const samplers::DistributedSampler sampler(task::kData);
  std::vector<double> losses;
  for (int64_t step = 0; step < steps; ++step) {
    const auto [epoch, index] = std::div(step, sampler.batches_per_epoch());
    std::vector<at::Tensor> rows;
    for (const size_t item : sampler.global_batch(epoch, index)) {
      rows.push_back(task::example(item, sampler.random(item, epoch)));
    }
    const auto loss = learner.net.loss(torch::stack(rows));
    learner.optimizer.zero_grad();
    loss.backward();
    learner.optimizer.step();
    learner.schedule.step();
    losses.push_back(loss.item<double>());
  }
  return losses;
}

class WithTrainer : public InShell {
 protected:
  /// Runs a script that must succeed.
  Transcript succeed(const std::string& script) const {
    Transcript result = run(script);
    EXPECT_EQ(result.status, 0) << script << "\n" << result.out << result.err;
    return result;
  }

  static std::string step_folder(int step) {
    const std::string digits = std::to_string(step);
    return "/step-" + std::string(8 - digits.size(), '0') + digits;
  }

  /// Every byte of the two runs' checkpoints: weights, masters, moments, scale, schedule, position
  /// and random state.
  void expect_same_checkpoint(const std::string& one, const std::string& other, int step) const {
    for (const char* file : {"/model.safetensors", "/state.safetensors", "/manifest.json"}) {
      const std::string bytes = text_of(one + step_folder(step) + file);
      EXPECT_FALSE(bytes.empty()) << one << file;
      EXPECT_TRUE(bytes == text_of(other + step_folder(step) + file)) << other << file;
    }
  }

  /// Expects that the run logged exactly these `steps`, with the oracle's losses.
  void expect_oracle_losses(const std::string& out, const std::vector<int>& steps,
                            double tolerance = 1e-5) const {
    const auto expected = oracle_losses(steps.back());
    std::vector<int> logged;
    for (const std::string& line : lines_in(text_of(out + "/log"))) {
      int step = 0;
      double loss = 0;
      std::istringstream(line) >> step >> loss;
      logged.push_back(step);
      EXPECT_NEAR(loss / expected.at(step - 1), 1, tolerance) << out << ", step " << step;
    }
    EXPECT_EQ(logged, steps) << out;
  }
};

/// From `first` to `last`, after `before`.
inline std::vector<int> step_range(int first, int last, std::vector<int> before = {}) {
  while (first <= last) before.push_back(first++);
  return before;
}

}  // namespace lockstep::shell_test
