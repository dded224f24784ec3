// What is particular to sharded gradients. The scenarios and random programs run with them too.

#include <lockstep/ddp/detail/forwarding_transport.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/lbfgs.h>

#include "defaults/twins.h"

namespace lockstep::test {
namespace {

/// Its tables are cut among the ranks. The first is registered last, and its gradient comes last.
struct Wide : Net {
  static constexpr std::int64_t kRows = 9001;

  Wide() {
    for (int k = 5; k >= 0; --k)
      tables.insert(tables.begin(),
                    register_parameter(c10::str("t", k), seeded({kRows, kWidth}, k)));
  }
  at::Tensor forward(at::Tensor x) const {
    for (const at::Tensor& table : tables) x = layer(1, x + (x * table.mean(0)).sin());
    return loss(x);
  }

  std::vector<at::Tensor> tables;
};

RANKS_TEST(ShardedGradients, ClipAndOverflowAsWholeOnesDo, .sizes = {2, 4}) {
  const std::vector<PluginOptions> cases{{.max_grad_norm = 1e-3},
                                         {.max_grad_norm = 1e-3, .norm_type = GradNorm::max},
                                         {.opt_level = OptLevel::O2,
                                          .half_dtype = c10::kHalf,
                                          .loss_scale = LossScale{.initial = 512},
                                          .fp32_gradients = true,
                                          .max_grad_norm = 1e-3},
                                         {.opt_level = OptLevel::O2,
                                          .fp32_gradients = true,
                                          .max_grad_value = 1e-3,
                                          .compact_masters = true}};
  for (PluginOptions options : cases) {
    std::vector<at::Tensor> weights;
    std::array<std::vector<double>, 2> norms;
    for (const bool sharded : {false, true}) {
      Wide net;
      optim::Lamb lamb(net.parameters(), optim::LambOptions(1e-2));
      options.shard_gradients = sharded;
      Plugin plugin(rank.world(), net, lamb, options);
      for (int step = 0; step < 4; ++step) {
        at::Tensor loss = plugin.forward([&] { return net.forward(batch(rank.number, step)); });
        // In one element, which another rank keeps.
        if (step == 1 && rank.number == 1) loss = loss + net.tables[2][0][0] * INFINITY;
        plugin.backward(loss);
        const StepResult result = plugin.step();
        EXPECT_EQ(result.overflowed(), step == 1);
        if (step != 1) norms[sharded].push_back(result.grad_norm());
      }
      plugin.detach();
      weights.push_back(joined(net.parameters()));
    }
    // A GPU adds up the norm of whole gradients in other slices.
    const double tolerance = test_device().is_cpu() ? 0 : 1e-6;
    EXPECT_LE(relative_error(at::tensor(norms[1]), at::tensor(norms[0])), tolerance);
    EXPECT_LE(relative_error(weights[1], weights[0]), tolerance);
  }
}

struct Counter : detail::ForwardingTransport {
  std::unique_ptr<detail::Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                               const std::vector<std::int64_t>& sizes) override {
    pieces.push_back(sizes);
    return ForwardingTransport::all_to_all(output, input, sizes);
  }
  std::vector<std::vector<std::int64_t>> pieces;
};

RANKS_TEST(ShardedGradients, EvenTheFirstStepHoldsFewAndLoadsAllLinksAlike, .sizes = {2}) {
  const auto counter = std::make_shared<Counter>();
  detail::wrap_transport(rank.world(), [&](auto inner) { return counter->wrap(inner), counter; });
  Wide net;
  torch::optim::SGD sgd(net.parameters(), 0.1);
  constexpr std::int64_t kTableBytes = Wide::kRows * kWidth * 4;
  Plugin plugin(rank.world(), net, sgd,
                {.shard_gradients = true, .distributed = {.bucket_bytes = kTableBytes}});
  std::size_t before_last = 0;
  net.tables[0].register_hook([&](const at::Tensor&) { before_last = counter->pieces.size(); });
  plugin.backward(net.forward(batch(rank.number, 0)));
  EXPECT_GE(before_last, 5);
  for (const auto& sizes : counter->pieces) EXPECT_LT(std::ranges::max(sizes), 0.65 * kTableBytes);
}

RANKS_TEST(ShardedGradients, ManyMicroBatchesAddUpInFp32, .sizes = {2}) {
  const at::Tensor weight = at::zeros({40}, test_device()).requires_grad_();
  torch::optim::SGD sgd({weight}, 1);
  Plugin plugin(rank.world(), {{"w", weight}}, {sgd},
                {.opt_level = OptLevel::O2, .shard_gradients = true});
  const Scope local = plugin.no_sync();
  for (int pass = 0; pass < 300; ++pass) plugin.backward((weight * (1 + rank.number)).sum());
  // Added up in bf16, these would stop at 256.
  for (int pass = 0; pass < 300; ++pass) (weight * (1 + rank.number)).sum().backward();
  plugin.step();
  EXPECT_EQ(plugin.weights().tensors.at("w").mean().item<double>(), -900);
}

RANKS_TEST(ShardedGradients, ZeroGradDiscardsThem) {
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, {.shard_gradients = true});
  const std::vector<std::function<void()>> discards{
      [&] { run.sgd.zero_grad(); }, [&] { run.sgd.zero_grad(false); },
      [&] { run.net.zero_grad(false); },
      [&] {
        for (const at::Tensor& grad : grads_of(run.net.parameters())) grad.data().zero_();
      }};
  for (int step = 0; step < 4; ++step) {
    plugin.backward(run.net.loss(batch(rank.number, 9)));
    discards[step]();
    plugin.backward(run.net.loss(batch(rank.number, step)));
    plugin.step();
    run.step_stock(run.stock.loss(whole_batch(rank.size, step)));
  }
  EXPECT_LE(run.error(), 1e-4);
}

RANKS_TEST(ShardedGradients, WhatNeedsWholeOnesIsRefusedByName, .sizes = {2}) {
  Twins run;
  const PluginOptions options{.shard_gradients = true};
  torch::optim::LBFGS lbfgs(run.net.parameters());
  EXPECT_THAT(thrown<UsageError>([&] { Plugin(rank.world(), run.net, lbfgs, options); }),
              mentions("LBFGS", "shard_gradients"));
  EXPECT_THAT(thrown<UsageError>([&] { amp::Amp(run.net, run.sgd, options); }),
              mentions("shard_gradients"));
  Plugin plugin(rank.world(), run.net, run.sgd, options);
  Capture pass = plugin.capture([&](const auto& x) { return std::vector{run.net.loss(x[0])}; });
  pass({batch(rank.number, 0)});
  EXPECT_THAT(pass.refusal(), mentions("shard_gradients"));
  const std::vector<std::pair<const char*, std::function<void()>>> calls{
      {"on_gradients", [&] { plugin.on_gradients([] {}); }},
      {"finalize_gradients()", [&] { plugin.finalize_gradients(); }},
      {"'w0'", [&] { torch::nn::utils::clip_grad_norm_(run.net.parameters(), 1e-3); }},
      {"'b2'", [&] { run.net.biases[2].grad().mul_(2); }},
      {"'w0'", [&] { run.sgd.step(); }}};
  for (const auto& [name, call] : calls)
    EXPECT_THAT(thrown<UsageError>(call), mentions(name, "shard_gradients", "max_grad_norm"));
  plugin.step();
  run.step_stock(run.stock.loss(whole_batch(rank.size, 0)));
  EXPECT_LE(run.error(), 1e-4);
}

}  // namespace
}  // namespace lockstep::test
