// Mixed precision across ranks.

#include <torch/nn/modules/batchnorm.h>

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/core/detail/libtorch.h>
#include <torch/serialize.h>

#include <torch/csrc/autograd/autograd.h>

#include "plugin/scenario.h"
#include "support/strict_transport.h"

namespace lockstep::test {
namespace {

using Differentiate = std::function<at::Tensor(const at::Tensor& output, const at::Tensor& input)>;
using Objective = std::function<at::Tensor(const Net&, const at::Tensor&, const Differentiate&)>;

at::Tensor plain_objective(const Net& net, const at::Tensor& x, const Differentiate& /*grad*/) {
  return net.loss(x);
}

at::Tensor penalized_objective(const Net& net, const at::Tensor& x, const Differentiate& grad) {
  const at::Tensor input = x.detach().requires_grad_();
  const at::Tensor loss = net.loss(input);
  return loss + 10 * grad(loss, input).square().sum();
}

/// Gradients for several batches in stock LibTorch, in fp32 or at an opt level.
at::Tensor stock_gradients(const Objective& objective, int size, const PluginOptions& options,
                           double scale) {
  Net net;
  const OptLevel level = options.opt_level;
  const auto half = options.half_dtype.value_or(c10::kFloat);
  if (level >= OptLevel::O2) net.to(half);
  const auto grad = [&](const at::Tensor& output, const at::Tensor& input) {
    return torch::autograd::grad({output * scale}, {input}, {}, true, true)[0].to(c10::kFloat) /
           scale;
  };
  std::vector<at::Tensor> all;
  for (int step = 0; step < 6; ++step) {
    std::vector<at::Tensor> shares;
    shares.reserve(size);
    for (int r = 0; r < size; ++r) shares.push_back(batch(r, step));
    const auto device = test_device().type();
    at::autocast::set_autocast_dtype(device, options.half_dtype.value_or(c10::kHalf));
    at::autocast::set_autocast_enabled(device, level == OptLevel::O1 || level == OptLevel::O2);
    at::Tensor loss = at::zeros({}, test_device());
    for (const auto& share : shares)
      loss = loss + objective(net, level == OptLevel::O3 ? share.to(half) : share, grad) / size;
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::clear_cache();
    net.zero_grad();
    (loss * scale).backward();
    all.push_back(joined(grads_of(net.parameters())) / scale);
  }
  return at::cat(all);
}

at::Tensor plugin_gradients(const World& world, const Objective& objective,
                            const PluginOptions& options) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 0);
  Plugin plugin(world, net, optimizer, options);
  const auto grad = [&](const at::Tensor& output, const at::Tensor& input) {
    return plugin.grad({output}, {input}, {.create_graph = true})[0].to(c10::kFloat);
  };
  std::vector<at::Tensor> all;
  for (int step = 0; step < 6; ++step) {
    plugin.backward(plugin.forward(
        [&] { return objective(net, plugin.cast_input(batch(world.rank(), step)), grad); }));
    plugin.finalize_gradients();
    all.push_back(joined(grads_of(net.parameters())));
    EXPECT_TRUE(plugin.step().applied());
  }
  expect_replicas_equal(world, all);
  return at::cat(all);
}

void expect_near_stock(const World& world, const Objective& objective, PluginOptions options) {
  SCOPED_TRACE(
      c10::str(to_string(options.opt_level), ' ', options.half_dtype.value_or(c10::kFloat)));
  const double scale = options.half_dtype == c10::kHalf ? 1024 : 1;
  options.loss_scale = LossScale::fixed(scale);
  const at::Tensor exact = stock_gradients(objective, world.size(), {}, 1);
  const double stock =
      relative_error(stock_gradients(objective, world.size(), options, scale), exact);
  EXPECT_LT(stock, 0.05);
  EXPECT_LE(relative_error(plugin_gradients(world, objective, options), exact), 2 * stock);
}

RANKS_TEST(Precision, GradientsAreAsGoodAsStockLibTorchs) {
  const StrictScope strict(rank.world());
  for (const auto half : {c10::kBFloat16, c10::kHalf}) {
    for (const OptLevel level : {OptLevel::O1, OptLevel::O2, OptLevel::O3}) {
      expect_near_stock(rank.world(), plain_objective, {.opt_level = level, .half_dtype = half});
      expect_near_stock(rank.world(), penalized_objective,
                        {.opt_level = level, .half_dtype = half});
    }
  }
}

RANKS_TEST(Precision, WireTypes) {
  const StrictScope strict(rank.world());
  std::int64_t& bytes = strict.transport().reduced_bytes;
  const auto run = [&](OptLevel level, std::optional<c10::ScalarType> wire) {
    bytes = 0;
    return plugin_gradients(
        rank.world(), plain_objective,
        {.opt_level = level, .half_dtype = c10::kBFloat16, .distributed = {.wire_dtype = wire}});
  };
  const at::Tensor exact = run(OptLevel::O0, std::nullopt);
  const std::int64_t fp32_bytes = bytes;
  const double narrow = relative_error(run(OptLevel::O0, c10::kBFloat16), exact);
  EXPECT_EQ(2 * bytes, fp32_bytes);
  EXPECT_TRUE(narrow > 0 && narrow < 1.0 / 128) << narrow;

  // At O1 the same half gradients are summed in fp32, and never rounded again.
  const at::Tensor summed_wide = run(OptLevel::O1, std::nullopt);
  EXPECT_TRUE(
      run(OptLevel::O2, c10::kFloat).equal(summed_wide.to(c10::kBFloat16).to(c10::kDouble)));
  EXPECT_EQ(bytes, fp32_bytes);
}

RANKS_TEST(Precision, OverflowOnOneRankSkipsOnAll) {
  for (const bool sharded : {false, true}) {
    for (const OptLevel level : {OptLevel::O0, OptLevel::O1, OptLevel::O2, OptLevel::O3}) {
      Net net;
      const auto optimizer = make_adam(net.parameters());
      Plugin plugin(rank.world(), net, *optimizer,
                    {.opt_level = level, .half_dtype = c10::kHalf, .shard_optimizer = sharded});
      const auto step = [&](int number, double poison) {
        const at::Tensor loss =
            plugin.forward([&] { return net.loss(plugin.cast_input(batch(rank.number, number))); });
        plugin.backward(rank.number == 1 && poison != 0 ? loss + net.biases[1][3] * poison : loss);
        return plugin.step();
      };
      const auto snapshot = [&](const char* name) {
        const auto path = plugin.save(rank.folder / name);
        return rank.number == 0 ? detail::read_checkpoint(path) : StateDict{};
      };
      EXPECT_TRUE(step(0, 0).applied());
      const StateDict before = snapshot("before");
      const double scale = plugin.loss_scale();
      for (const double poison : {NAN, INFINITY}) {
        const StepResult result = step(1, poison);
        EXPECT_TRUE(result.skipped() && result.overflowed());
      }
      int compared = 0;
      for (const auto& [name, tensor] : snapshot("after").tensors) {
        if (!name.starts_with("model/") && !name.starts_with("moments/")) continue;
        EXPECT_TRUE(tensor.equal(before.tensors.at(name))) << name;
        ++compared;
      }
      // For each parameter: its value, two moments and a step count.
      EXPECT_EQ(compared, rank.number == 0 ? 4 * 6 : 0);
      EXPECT_EQ(plugin.loss_scale(), scale == 1 ? 1 : scale / 4);
      EXPECT_TRUE(step(2, 0).applied());
      EXPECT_EQ(plugin.updates(), 2);
    }
  }
}

RANKS_TEST(Precision, EndlessOverflowsNameTheRankAndTheParameter) {
  Net net;
  const auto optimizer = make_adam(net.parameters());
  Plugin plugin(rank.world(), net, *optimizer,
                {.opt_level = OptLevel::O2, .half_dtype = c10::kHalf});
  const auto train = [&] {
    for (int step = 0; step < 100; ++step) {
      at::Tensor loss = plugin.forward([&] { return net.loss(batch(rank.number, step)); });
      // Zero, with an infinite slope.
      if (rank.number == 1) loss = loss + (net.biases[1] - net.biases[1].detach()).sqrt().sum();
      plugin.backward(loss);
      plugin.step();
    }
  };
  EXPECT_THAT(thrown<TrainingError>(train),
              mentions("50 steps in a row", "on rank 1 the loss was finite", "'b1'"));
  EXPECT_EQ(plugin.steps(), 50);
}

RANKS_TEST(Precision, FiniteGradientsWhoseSumOverflowsAreNoOverflow) {
  for (const double value : {60000.0, 65504.0}) {
    Net net(1);
    torch::optim::SGD optimizer(net.parameters(), 0);
    Plugin plugin(
        rank.world(), net, optimizer,
        {.opt_level = OptLevel::O2, .half_dtype = c10::kHalf, .loss_scale = LossScale::fixed(1)});
    plugin.backward(net.weights[0].to(c10::kFloat).sum() * value);
    const StepResult result = plugin.step();
    EXPECT_TRUE(result.applied()) << value;
    EXPECT_NEAR(result.grad_norm() / (kWidth * value), 1, 2e-3);
  }
}

RANKS_TEST(Precision, SampleCountsAndAccumulationUnderALossScale) {
  Net net;
  Net reference;
  torch::optim::SGD optimizer(net.parameters(), 0);
  Plugin plugin(rank.world(), net, optimizer,
                {.opt_level = OptLevel::O0, .loss_scale = LossScale{}, .accumulation_steps = 2});
  for (int step = 0; step < 2; ++step) {
    std::vector<at::Tensor> shares;
    for (int share = 0; share < 2 * rank.size; ++share) {
      shares.push_back(batch(share, step, 0, 1 + share));
      if (share % rank.size != rank.number) continue;
      plugin.backward(net.loss(shares.back()), {.samples = 1 + share});
      if (!plugin.finalize_gradients()) plugin.step();
    }
    reference.zero_grad();
    reference.loss(at::cat(shares)).backward();
    EXPECT_LE(relative_error(joined(grads_of(net.parameters())),
                             joined(grads_of(reference.parameters()))),
              1e-5);
    plugin.step();
  }
}

RANKS_TEST(Precision, SyncBatchNormAtO2UnderALossScale) {
  const auto forward = [](const Net& net, auto& norm, const at::Tensor& x) {
    return net.loss({1, 2}, norm->forward(net.layer(0, x)));
  };
  Net net;
  auto norm = net.register_module("norm", ddp::SyncBatchNorm(rank.world(), kWidth));
  net.to(test_device());
  const auto optimizer = make_adam(net.parameters());
  Plugin plugin(
      rank.world(), net, *optimizer,
      {.opt_level = OptLevel::O2, .half_dtype = c10::kHalf, .loss_scale = LossScale::fixed(256)});
  plugin.initialize([&] { forward(net, norm, batch(0, 9)); });
  const std::int64_t rows = 3 + rank.number;
  plugin.backward(
      plugin.forward([&] { return forward(net, norm, batch(rank.number, 0, 0, rows)); }),
      {.samples = rows});
  plugin.finalize_gradients();

  std::vector<at::Tensor> shares;
  shares.reserve(rank.size);
  for (int r = 0; r < rank.size; ++r) shares.push_back(batch(r, 0, 0, 3 + r));
  const auto stock_gradients = [&](c10::ScalarType dtype) {
    Net stock;
    stock.to(dtype);
    auto stock_norm = stock.register_module("norm", torch::nn::BatchNorm1d(kWidth));
    stock.to(test_device());
    (256 * forward(stock, stock_norm, at::cat(shares).to(dtype))).backward();
    return joined(grads_of(stock.parameters())) / 256;
  };
  const at::Tensor expected = stock_gradients(c10::kFloat);
  EXPECT_LE(relative_error(joined(grads_of(net.parameters())), expected),
            2 * relative_error(stock_gradients(c10::kHalf), expected));
}

RANKS_TEST(Sharding, GivesTheUnshardedBitsAndDetachesWhole) {
  const StrictScope strict(rank.world());
  for (const OptLevel level : {OptLevel::O0, OptLevel::O2, OptLevel::O3}) {
    std::vector<at::Tensor> results;
    for (const bool sharded : {false, true}) {
      Net net;
      net.weights[1].set_data(net.weights[1].t().contiguous().t());
      const auto optimizer = make_adam(net.parameters());
      Plugin plugin(rank.world(), net, *optimizer,
                    {.opt_level = level, .max_grad_norm = 0.05, .shard_optimizer = sharded});
      for (int step = 0; step < 4; ++step) {
        plugin.backward(
            plugin.forward([&] { return net.loss(plugin.cast_input(batch(rank.number, step))); }));
        plugin.step();
        net.biases[0].data()[step] = 0.5;
      }
      if (sharded) {
        std::ostringstream file;
        EXPECT_THAT(thrown<UsageError>([&] { torch::save(*optimizer, file); }),
                    mentions("sharded", "detach()"));
      }
      plugin.detach();
      EXPECT_EQ(net.weights[0].scalar_type(), c10::kFloat);
      net.loss(batch(0, 9)).backward();
      optimizer->step();
      results.push_back(joined(net.parameters()));
    }
    EXPECT_TRUE(results[0].equal(results[1])) << to_string(level);
    expect_replicas_equal(rank.world(), results);
  }
}

RANKS_TEST(Sharding, SpansSeveralWindows, .sizes = {3}) {
  Net net(1);
  const at::Tensor large = net.register_parameter("large", at::zeros({9'000'001}, test_device()));
  torch::optim::SGD optimizer(net.parameters(), 1);
  Plugin plugin(rank.world(), net, optimizer, {.opt_level = OptLevel::O2, .shard_optimizer = true});
  const at::Tensor slope = (at::arange(large.numel(), test_device()) % 83).to(c10::kFloat) * 3;
  plugin.backward((large * slope).sum(), {.sync = false});
  plugin.step();
  EXPECT_TRUE(large.to(c10::kFloat).equal(-slope));
  EXPECT_TRUE(plugin.weights().tensors.at("large").equal(-slope.cpu()));
}

}  // namespace
}  // namespace lockstep::test
