// Optimizers that evaluate the loss by themselves.

#include <torch/optim/lbfgs.h>

#include <limits>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

namespace optim = torch::optim;

/// Looks uphill first, and steps with the gradient there.
struct SharpnessAware : optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure closure) override {
    const at::Tensor loss = closure();
    std::vector<at::Tensor> offsets;
    const auto& tensors = param_groups()[0].params();
    for (const at::Tensor& tensor : tensors)
      tensor.detach().add_(offsets.emplace_back(0.5 * tensor.grad()));
    closure();
    for (std::size_t k = 0; k < tensors.size(); ++k) tensors[k].detach().sub_(offsets[k]);
    SGD::step();
    return loss;
  }
};

enum class Method : std::uint8_t { fixed_steps, line_search, whole_search, sharpness, adam };

/// A ridge regression, so that rounding does not grow from step to step.
struct Regression : Loop {
  explicit Regression(Method method) {
    const auto all = net.parameters();
    auto options =
        optim::LBFGSOptions(method == Method::line_search ? 1 : 0.3).max_iter(3).history_size(2);
    if (method == Method::line_search) options.line_search_fn("strong_wolfe").max_eval(8);
    if (method == Method::whole_search)
      options.line_search_fn("strong_wolfe").lr(1).max_iter(12).max_eval(20);
    if (method == Method::sharpness) {
      optimizer = std::make_unique<SharpnessAware>(all, 0.2);
    } else {
      optimizer = method == Method::adam ? adam(all) : std::make_unique<optim::LBFGS>(all, options);
    }
  }
  Models models() override { return {{"", net}}; }
  std::vector<at::Tensor> tensors() override { return net.parameters(); }
  at::Tensor loss(const at::Tensor& rows) override {
    ++evaluations;
    const at::Tensor fit =
        at::linear(rows, net.weights[0], net.biases[0]).to(c10::kFloat) - rows - 1;
    return fit.square().mean() + 0.2 * joint_square();
  }
  at::Tensor joint_square() const {
    return net.weights[0].to(c10::kFloat).square().sum() +
           net.biases[0].to(c10::kFloat).square().sum();
  }

  Net net{1};
  int evaluations = 0;
};

RANKS_TEST(Closure, StepsAsInOneProcess) {
  for (const Method method :
       {Method::fixed_steps, Method::whole_search, Method::sharpness, Method::adam}) {
    SCOPED_TRACE(static_cast<int>(method));
    expect_like_one_process(rank, {.make = making<Regression>(method), .closure = true});
  }
  // Where a search that is cut short ends depends on comparisons that half precision can turn.
  for (const bool uneven : {false, true}) {
    expect_like_one_process(rank, {.make = making<Regression>(Method::line_search),
                                   .closure = true,
                                   .uneven = uneven,
                                   .levels = {OptLevel::O0}});
  }
}

RANKS_TEST(Closure, OnEachFrontAndThroughTheStandIn, .sizes = {2}) {
  const World& world = rank.world();
  Regression stock(Method::line_search), alone(Method::line_search), plain(Method::line_search),
      hidden(Method::line_search);
  auto amp = amp::initialize(alone.net, *alone.optimizer, {.loss_scale = LossScale::fixed(8)});
  ddp::DistributedDataParallel ddp(world, plain.net, *plain.optimizer);
  Plugin plugin(world, hidden.net, *hidden.optimizer);
  const auto closure = [](Regression& loop, const at::Tensor& rows, auto backward) {
    return [&loop, rows, backward] {
      loop.optimizer->zero_grad();
      at::Tensor loss = loop.loss(rows);
      backward(loss);
      return loss;
    };
  };
  const auto by_itself = [](const at::Tensor& loss) { loss.backward(); };
  const at::Tensor all = batch(0, 0, 0, 12);
  const at::Tensor expected = stock.optimizer->step(closure(stock, all, by_itself));
  amp.step(closure(alone, all, [&](const at::Tensor& loss) { amp.backward(loss); }));
  ddp.step(closure(plain, share(world, 0), [&](const at::Tensor& loss) { ddp.backward(loss); }));
  EXPECT_LE(relative_error(plugin.as_optimizer().step(closure(hidden, share(world, 0), by_itself)),
                           expected),
            1e-6);
  EXPECT_GT(stock.evaluations, 3);
  for (Regression* loop : {&alone, &plain, &hidden}) {
    EXPECT_EQ(loop->evaluations, stock.evaluations);
    EXPECT_LE(relative_error(joined(loop->tensors()), joined(stock.tensors())), 1e-5);
  }
}

struct Search {
  Search(Rank& rank, const PluginOptions& options)
      : plugin(rank.world(), loop.net, *loop.optimizer, options) {}

  /// `meddle` gets each evaluation's number and loss.
  StepResult step(const std::function<at::Tensor(int, const at::Tensor&)>& meddle = {}) {
    loop.evaluations = 0;
    return plugin.step([&] {
      at::Tensor loss = plugin.forward([&] { return loop.loss(share(plugin.world(), 0)); });
      if (meddle) loss = meddle(loop.evaluations, loss);
      plugin.backward(loss);
      plugin.finalize_gradients();
      return loss;
    });
  }
  at::Tensor weights() { return plugin.weights().tensors.at("w0"); }

  Regression loop{Method::fixed_steps};
  Plugin plugin;
};

RANKS_TEST(Closure, AnEvaluationThatFailsOnOneRankLeavesTheWeights) {
  for (const int failing : {1, 2, 3}) {
    SCOPED_TRACE(failing);
    Search run(rank, {.opt_level = OptLevel::O2,
                      .half_dtype = c10::kHalf,
                      .loss_scale = LossScale{.initial = 256}});
    ASSERT_TRUE(run.step().applied());
    const at::Tensor before = run.weights();
    const auto due = [&](int evaluation) { return evaluation == failing && rank.number == 1; };

    EXPECT_TRUE(run.step([&](int evaluation, const at::Tensor& loss) {
                     return due(evaluation) ? loss * std::numeric_limits<double>::infinity() : loss;
                   })
                    .overflowed());
    EXPECT_EQ(run.plugin.loss_scale(), 128);
    EXPECT_TRUE(run.weights().equal(before));

    EXPECT_THAT(thrown<std::runtime_error>([&] {
                  run.step([&](int evaluation, const at::Tensor& loss) {
                    if (due(evaluation)) throw std::runtime_error("no data");
                    return loss;
                  });
                }),
                mentions("no data"));
    EXPECT_TRUE(run.weights().equal(before));
    EXPECT_EQ(run.plugin.updates(), 1);

    EXPECT_TRUE(run.step().applied());
    EXPECT_FALSE(run.weights().equal(before));
    expect_replicas_equal(rank.world(), {run.weights()});
  }
}

/// Stands for ranks whose rounding ends a search at different points.
struct Wilful : optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure closure) override {
    for (int k = 0; k < std::abs(rounds); ++k) {
      closure();
      SGD::step();
    }
    if (rounds < 0) throw std::runtime_error("no descent");
    return {};
  }
  int rounds = 0;
};

RANKS_TEST(Closure, RankZeroDecidesHowOftenItRuns, .sizes = {3}) {
  const World& world = rank.world();
  Regression stock(Method::adam), ours(Method::adam);
  optim::SGD plain(stock.net.parameters(), 0.1);
  Wilful wilful(ours.net.parameters(), 0.1);
  Plugin plugin(world, ours.net, wilful);
  const auto closure = [&] {
    const at::Tensor loss = ours.loss(share(world, 0));
    plugin.backward(loss);
    return loss;
  };
  wilful.rounds = std::array{3, 1, 5}[rank.number];
  plugin.step(closure);
  for (int k = 0; k < 3; ++k) {
    plain.zero_grad();
    stock.loss(batch(0, 0, 0, 12)).backward();
    plain.step();
  }
  EXPECT_EQ(ours.evaluations, 3);
  EXPECT_LE(relative_error(joined(ours.tensors()), joined(stock.tensors())), 1e-6);

  const at::Tensor before = joined(ours.tensors());
  wilful.rounds = rank.number == 2 ? -2 : 4;
  EXPECT_THAT(thrown<std::runtime_error>([&] { plugin.step(closure); }), mentions("no descent"));
  EXPECT_TRUE(joined(ours.tensors()).equal(before));
}

RANKS_TEST(Closure, WhatCannotWorkIsRefused, .sizes = {2}) {
  const auto refusal = [&](const PluginOptions& options) {
    return thrown<UsageError>([&] { const Search run(rank, options); });
  };
  EXPECT_THAT(refusal({.opt_level = OptLevel::O3}),
              mentions("'w0' would be half with no master", "O2"));
  EXPECT_THAT(refusal({.accumulation_steps = 2}), mentions("inside the closure"));
  EXPECT_THAT(refusal({.shard_optimizer = true}), mentions("cannot be sharded"));

  Search run(rank, {});
  Plugin& plugin = run.plugin;
  EXPECT_THAT(thrown<UsageError>([&] { plugin.step(); }),
              mentions("LBFGS", "pass step() a closure"));
  EXPECT_THAT(thrown<UsageError>([&] { plugin.step([&] { return run.loop.net.biases[0] * 2; }); }),
              mentions("a loss of one element"));
  EXPECT_THAT(thrown<UsageError>([&] {
                run.step([&](int, const at::Tensor& loss) {
                  plugin.step();
                  return loss;
                });
              }),
              mentions("inside a step's closure"));
  EXPECT_TRUE(run.step().applied());
}

}  // namespace
}  // namespace lockstep::test
