// What a host may do to gradients, weights and the model between Lockstep's calls.

#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/optim/rmsprop.h>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

/// With SGD at a rate of 1, a weight moves by its gradient.
struct Edited {
  explicit Edited(Rank& rank, const PluginOptions& options = {})
      : number(rank.number), plugin(rank.world(), net, optimizer, options) {}

  at::Tensor loss(int step = 0) {
    return plugin.forward([&] { return net.loss(batch(number, step)); });
  }

  int number;
  Net net;
  torch::optim::SGD optimizer{net.parameters(), 1};
  Plugin plugin;
};

RANKS_TEST(Edit, DiscardingOverflowedFinalGradientsLowersTheScale, .sizes = {2}) {
  Edited run(rank, {.loss_scale = LossScale{}});
  const auto overflow = [&] { run.plugin.backward(run.loss() * (rank.number == 0 ? NAN : 1)); };
  for (int i = 0; i < 2; ++i) {
    overflow();
    run.plugin.finalize_gradients();
    run.optimizer.zero_grad();
  }
  const HookHandle discard = run.plugin.on_gradients([&] { run.optimizer.zero_grad(); });
  overflow();
  EXPECT_TRUE(run.plugin.step().skipped());
  discard.remove();

  // Rank 1 runs no backward, and must have lowered its scale all the same.
  if (rank.number == 0) run.plugin.backward(run.loss());
  const StepResult result = run.plugin.step();
  EXPECT_TRUE(result.applied());
  EXPECT_EQ(result.loss_scale(), 65536 / 8);
  Net reference;
  reference.loss(batch(0, 0)).backward();
  EXPECT_LE(relative_error(joined(reference.parameters()) - joined(run.net.parameters()),
                           joined(grads_of(reference.parameters()))),
            1e-4);
}

RANKS_TEST(Edit, DiscardingFinalGradientsWhileARankHasJoined) {
  Edited run(rank);
  Net reference;
  if (rank.number == 0) {
    run.plugin.backward(run.loss(0));
    run.plugin.finalize_gradients();
    run.optimizer.zero_grad();
    run.plugin.backward(run.loss(1));
    run.plugin.step();
  }
  run.plugin.join();
  reference.loss(batch(0, 1)).backward();
  EXPECT_LE(relative_error(joined(reference.parameters()) - joined(run.net.parameters()),
                           joined(grads_of(reference.parameters()))),
            1e-4);
}

RANKS_TEST(Edit, ReplacingAndResettingAMastersGradient, .sizes = {2}) {
  Edited run(rank, {.opt_level = OptLevel::O2});
  const auto masters = run.plugin.master_params();
  const at::Tensor first = masters[0].clone();
  const at::Tensor second = masters[1].clone();
  run.plugin.backward(run.loss());
  run.plugin.finalize_gradients();
  masters[0].mutable_grad() = at::ones_like(first);
  masters[1].mutable_grad().reset();
  run.plugin.step();
  EXPECT_TRUE(masters[0].equal(first - 1));
  EXPECT_TRUE(masters[1].equal(second));
}

RANKS_TEST(Edit, AGradientThatTheHostKeepsStaysAsItWas, .sizes = {1, 2}) {
  for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
    Edited run(rank, {.opt_level = level});
    std::vector<at::Tensor> kept;
    std::vector<at::Tensor> copies;
    for (int step = 0; step < 6; ++step) {
      run.plugin.backward(run.loss(step));
      if (step >= 3) run.plugin.finalize_gradients();
      kept.push_back(run.net.weights[0].grad());
      copies.push_back(kept.back().clone());
      if (step % 2 == 0) {
        run.optimizer.zero_grad();
      } else {
        run.plugin.step();
      }
    }
    EXPECT_TRUE(joined(kept).equal(joined(copies)));
  }
}

RANKS_TEST(Edit, NoiseOnAZeroedGradientStaysInItsStep, .sizes = {2}) {
  Edited run(rank);
  run.plugin.backward(run.loss());
  run.net.biases[2].grad().zero_();
  run.plugin.finalize_gradients();
  run.net.biases[2].grad().add_(100);
  run.plugin.step();

  const at::Tensor& bias = run.net.biases[2];
  run.plugin.backward(rank.number == 0 ? bias.sum() : run.net.biases[0].sum());
  EXPECT_TRUE(bias.grad().equal(at::full_like(bias, 0.5)));
}

RANKS_TEST(Edit, AHookSeesItsParametersWholeGradient, .sizes = {1, 2}) {
  Edited run(rank);
  Net reference;
  const auto sums_seen = [&](Net& net, const std::function<void(const at::Tensor&)>& backward) {
    std::vector<at::Tensor> seen;
    const auto node = torch::autograd::impl::grad_accumulator(net.weights[1]);
    node->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [&](const auto& outputs, const auto&) {
          seen.push_back(net.weights[1].grad().clone());
          return outputs;
        }));
    for (int part = 0; part < 3; ++part) backward(net.loss(batch(rank.number, 0, part)));
    return joined(seen);
  };
  EXPECT_LE(relative_error(
                sums_seen(run.net, [&](const auto& x) { run.plugin.backward(x, {.sync = false}); }),
                sums_seen(reference, [](const auto& x) { x.backward(); })),
            1e-6);
}

RANKS_TEST(Edit, AHostsOwnBackwardReturnsWithTheSumSoFar, .sizes = {1, 2}) {
  Edited run(rank);
  Net reference;
  for (int part = 0; part < 2; ++part) {
    reference.loss(batch(rank.number, part)).backward();
    const auto backward = [&](const at::Tensor& scaled) {
      scaled.backward();
      EXPECT_LE(relative_error(joined(grads_of(run.net.parameters())),
                               joined(grads_of(reference.parameters()))),
                1e-6);
    };
    run.plugin.scale_loss(run.loss(part), backward, {.sync = false});
  }
}

RANKS_TEST(Edit, APlainBackwardThatThrowsLeavesWhatStockLibTorchDoes, .sizes = {1}) {
  for (const bool discard : {false, true}) {
    Edited run(rank);
    Net reference;
    torch::optim::SGD stock(reference.parameters(), 1);
    for (const auto& [net, optimizer] :
         {std::pair{&run.net, &run.optimizer}, {&reference, &stock}}) {
      const auto early =
          during_backward(net->layer(0, batch(0, 0)), [] { throw std::range_error(""); });
      EXPECT_ANY_THROW(net->loss({1, 2}, early).backward());
      if (discard) optimizer->zero_grad();
      net->loss({0, 1}, batch(0, 1)).backward();
    }
    run.plugin.step();
    stock.step();
    EXPECT_LE(relative_error(joined(run.net.parameters()), joined(reference.parameters())), 1e-6);
  }
}

RANKS_TEST(Edit, SharpnessAwareSteps) {
  const Scenario scenario{.work =
                              [](const Turn& turn) {
                                const auto parameters = turn.net.parameters();
                                turn.backward(turn.net.loss(turn.data()), {.sync = false});
                                std::vector<at::Tensor> originals;
                                for (const auto& parameter : parameters) {
                                  originals.push_back(parameter.detach().clone());
                                  parameter.detach().add_(parameter.grad(), 0.05);
                                }
                                turn.optimizer.zero_grad();
                                turn.backward(turn.net.loss(turn.data()));
                                for (std::size_t i = 0; i < parameters.size(); ++i)
                                  parameters[i].detach().copy_(originals[i]);
                              },
                          .needs_whole_gradients = true};
  expect_equal_to_oracle(rank.world(), scenario);
}

RANKS_TEST(Edit, UnfreezingBetweenFinalizingAndAnUnfusedStep, .sizes = {2}) {
  const auto train = [&](bool unfreeze) {
    Net net;
    net.weights[0].set_requires_grad(false);
    Unfused<torch::optim::RMSprop> optimizer(net.parameters());
    Plugin plugin(rank.world(), net, optimizer, {.opt_level = OptLevel::O2});
    plugin.backward(plugin.forward([&] { return net.loss(batch(rank.number, 0)); }));
    plugin.finalize_gradients();
    net.weights[0].set_requires_grad(unfreeze);
    plugin.step();
    return joined(plugin.master_params());
  };
  EXPECT_TRUE(train(true).equal(train(false)));
}

RANKS_TEST(Edit, NewParametersTakeRankZerosValues) {
  for (const bool declared : {true, false}) {
    Edited run(rank);
    run.plugin.backward(run.loss());
    run.plugin.step();
    const at::Tensor head = run.net.register_parameter("head", seeded({kWidth}, rank.number));
    run.optimizer.add_param_group(std::vector{head});
    if (declared) run.plugin.initialize([] {});
    for (int step = 0; step < 2; ++step) {
      run.plugin.backward(run.loss() + head.sum());
      EXPECT_EQ(run.plugin.step().applied(), declared || step > 0);
    }
    EXPECT_LE(relative_error(head, seeded({kWidth}, 0) - (declared ? 2 : 1)), 1e-6);
    expect_replicas_equal(rank.world(), run.net.parameters());
  }
}

RANKS_TEST(Edit, LateBuffersAreSavedAndMustKeepOneShape, .sizes = {2}) {
  Edited run(rank);
  const at::Tensor table = run.net.register_buffer("table", seeded({3}, rank.number));
  run.plugin.save(rank.folder);
  table.zero_();
  run.plugin.load(rank.folder);
  EXPECT_TRUE(table.equal(seeded({3}, 0)));

  run.plugin.initialize([] {});
  table.resize_({3 + rank.number});
  run.plugin.backward(run.loss());
  EXPECT_THAT(thrown<DivergenceError>([&] { run.plugin.step(); }),
              mentions("'table' = Float [3]", "[4]", "broadcast_buffers = false"));
  EXPECT_THAT(thrown<DivergenceError>([&] { run.plugin.initialize([] {}); }), mentions("'table'"));
}

}  // namespace
}  // namespace lockstep::test
