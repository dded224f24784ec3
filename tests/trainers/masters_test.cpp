// Masters on several ranks: what averages, shards, initialisation and long sums make of them.

#include <lockstep/lockstep.h>
#include <torch/serialize.h>

#include "support/nets.h"
#include "support/ranks.h"
#include "trainers/loop.h"

namespace lockstep::test {
namespace {

PluginOptions o2(bool sharded = false, bool compact = false) {
  return {.opt_level = OptLevel::O2,
          .half_dtype = c10::kBFloat16,
          .shard_optimizer = sharded,
          .compact_masters = compact};
}

struct Trained {
  Trained(Rank& rank, const PluginOptions& options)
      : plugin(rank.world(), net, optimizer, options) {}
  void train(int steps) {
    for (int k = 0; k < steps; ++k) {
      const at::Tensor rows = share(plugin.world(), static_cast<int>(plugin.steps()));
      plugin.backward(plugin.forward([&] { return net.loss(rows); }));
      EXPECT_TRUE(plugin.step().applied());
    }
  }
  at::Tensor weight() { return plugin.weights().tensors.at("w0"); }

  Net net{2};
  torch::optim::SGD optimizer{net.parameters(), 1e-3};
  Plugin plugin;
};

RANKS_TEST(Masters, AnAverageAndItsExportAreOfThem) {
  for (const PluginOptions& options : {o2(), o2(true), o2(true, true)}) {
    Trained run(rank, options);
    hooks::WeightAverage average(run.plugin, 0.75);
    at::Tensor expected;
    for (int step = 0; step < 6; ++step) {
      run.train(1);
      expected = step == 0 ? run.weight() : expected.lerp(run.weight(), 0.25);
    }
    const at::Tensor trained = run.weight();
    {
      const Scope averaged = average.swap_in();
      const auto file = rank.folder / c10::str(rank.number, ".safetensors");
      run.plugin.export_weights(file);
      EXPECT_LE(relative_error(read_safetensors(file).tensors.at("w0"), expected), 3e-7);
    }
    EXPECT_TRUE(run.weight().equal(trained));
  }
}

RANKS_TEST(Masters, InitializeGivesAllRanksRankZeros) {
  for (const PluginOptions& options : {o2(), o2(true), o2(false, true)}) {
    Trained run(rank, options);
    run.train(1);
    const at::Tensor before = run.weight();
    run.plugin.initialize([&] { run.net.weights[0].data().mul_(1.001); });
    EXPECT_LE(relative_error(run.weight(), before * 1.001), 1e-7);
    run.train(2);
    run.plugin.detach();
  }
}

RANKS_TEST(Masters, ASmallWriteOnOneRankIsFound, .sizes = {2}) {
  Trained run(rank, o2());
  run.train(1);
  if (rank.number == 1) run.net.biases[1].data().mul_(1.000001);
  EXPECT_THAT(thrown<DivergenceError>([&] { run.plugin.save(rank.folder); }), mentions("'b1'"));
}

RANKS_TEST(Masters, EqualOnesInDifferentMemoryAreSaved, .sizes = {2}) {
  Trained run(rank, o2());
  run.train(1);
  const at::Tensor weight = run.net.weights[0].data();
  if (rank.number == 0) weight.zero_();
  // A view of another type writes to the half values alone, as a pointer would.
  if (rank.number == 1) weight.view(c10::kShort).zero_();
  const auto saved = run.plugin.save(rank.folder);
  EXPECT_FALSE(read_safetensors(saved / "model.safetensors").tensors.at("w0").any().item<bool>());
}

RANKS_TEST(Masters, CollectivesAndFilesCarryThem, .sizes = {2}) {
  Trained run(rank, o2());
  const at::Tensor weight = run.net.weights[0].data();
  const at::Tensor expected = weight * 1.001;
  if (rank.number == 1) weight.mul_(1.001);
  EXPECT_TRUE(rank.world().all_gather(weight)[1].equal(expected));
  rank.world().broadcast(weight, 1);
  rank.world().all_reduce(weight, ReduceOp::mean);
  const auto file = rank.folder / c10::str(rank.number, ".safetensors");
  write_safetensors(file, {{{"w", weight}}});
  EXPECT_TRUE(read_safetensors(file).tensors.at("w").equal(expected.cpu()));
}

RANKS_TEST(Masters, ShardedOnesTakeOnlyWritesThatLoseNothing) {
  for (const bool compact : {false, true}) {
    Trained run(rank, o2(true, compact));
    run.train(2);
    const at::Tensor& weight = run.net.weights[0];
    at::Tensor expected = run.weight();
    const auto remedy = mentions("'w0'", "fp32_weights()", "unshard_masters()");
    EXPECT_THAT(thrown<UsageError>([&] { weight.data().mul_(0.999); }), remedy);
    EXPECT_THAT(thrown<UsageError>([&] { weight.data().copy_(weight.data() * 0.999); }), remedy);
    EXPECT_THAT(thrown<UsageError>([&] { at::zeros_like(weight).lerp_(weight.data(), 0.1); }),
                mentions("'w0'", "unshard_masters()"));
    std::stringstream file;
    EXPECT_THAT(thrown<UsageError>([&] { torch::save(weight, file); }),
                mentions("'w0'", "fp32_weights()"));
    weight.set_data(weight.data() * 0.999);
    EXPECT_THAT(thrown<UsageError>([&] { run.plugin.forward([] {}); }), remedy);

    weight.data().clamp_(-0.1, 0.1);
    {
      const Scope precise = run.plugin.fp32_weights();
      weight.data().mul_(0.999);
    }
    run.plugin.unshard_masters();
    weight.data().mul_(0.999);
    EXPECT_LE(relative_error(run.weight(), expected.clamp(-0.1, 0.1) * 0.999 * 0.999), 1e-7);
    run.train(2);
    run.plugin.detach();
  }
}

RANKS_TEST(Sums, OfManyHalfGradientsKeepThemAll, .sizes = {2}) {
  enum class Way : std::uint8_t { option, no_sync, every_time, plain };
  constexpr int kParts = 300;
  const auto loss = [](const Net& net, int number, int part) {
    return (net.weights[0] * (1 + number + part % 2)).sum();
  };
  for (const Way way : {Way::option, Way::no_sync, Way::every_time, Way::plain}) {
    SCOPED_TRACE(static_cast<int>(way));
    PluginOptions options = o2();
    options.accumulation_steps = way == Way::option ? kParts : 1;
    Trained run(rank, options);
    // Only one rank has a second backward in the first step.
    for (int k = 0; k <= rank.number && way != Way::option; ++k)
      run.plugin.backward(loss(run.net, 0, 0), {.sync = false});
    run.plugin.flush();
    for (int part = 0; part < kParts; ++part) {
      const at::Tensor one = loss(run.net, rank.number, part);
      way == Way::plain ? one.backward() : run.plugin.backward(one, {.sync = way != Way::no_sync});
      if (way == Way::option && part + 1 < kParts) run.plugin.step();
    }
    ASSERT_TRUE(run.plugin.finalize_gradients());
    EXPECT_TRUE(
        run.net.weights[0].grad().eq(way == Way::option ? 2 : 2 * kParts).all().item<bool>());
  }
}

RANKS_TEST(Sums, InsideOneBackwardKeepThemAllToo, .sizes = {1, 2}) {
  for (const bool sync : {true, false}) {
    Trained run(rank, o2());
    const auto again_and_again = [](const at::Tensor& loss) {
      for (int part = 0; part < 1024; ++part) loss.backward({}, true);
    };
    for (int step = 0; step < 2; ++step) {
      run.plugin.scale_loss(run.net.weights[0].sum() * (1 + 2 * rank.number), again_and_again,
                            {.sync = sync});
      ASSERT_TRUE(run.plugin.finalize_gradients());
      const at::Tensor gradient = run.net.weights[0].grad();
      EXPECT_LE(relative_error(gradient, at::full_like(gradient, 1024 * rank.size)), 0.004);
      EXPECT_TRUE(run.plugin.step().applied());
    }
  }
}

RANKS_TEST(Sums, KeepThemAllWithoutMixedPrecisionToo, .sizes = {2}) {
  Net net(1);
  net.to(c10::kBFloat16);
  torch::optim::SGD optimizer(net.parameters(), 1e-3);
  ddp::DistributedDataParallel ddp(rank.world(), net, optimizer);
  for (int part = 0; part < 512; ++part)
    ddp.backward(net.weights[0].sum() * (1 + 2 * rank.number), {.sync = false});
  ASSERT_TRUE(ddp.finalize_gradients());
  EXPECT_EQ(net.weights[0].grad().scalar_type(), c10::kBFloat16);
  EXPECT_TRUE(net.weights[0].grad().eq(1024).all().item<bool>());
  const StepResult result = ddp.step();
  EXPECT_TRUE(result.applied());
  EXPECT_THAT(thrown<UsageError>([&] { result.grad_norm(); }), mentions("use a Plugin"));
}

RANKS_TEST(Sums, AResumedRunMakesThemAsItDidBefore, .sizes = {2}) {
  const auto finish = [&](bool resumes) {
    Trained run(rank, o2());
    if (resumes) {
      run.plugin.resume(rank.folder);
    } else {
      run.plugin.backward(run.net.loss(share(rank.world(), 9)));
      run.train(1);
      run.plugin.save(rank.folder);
    }
    run.train(2);
    return run.weight();
  };
  const at::Tensor expected = finish(false);
  EXPECT_TRUE(finish(true).equal(expected));
}

}  // namespace
}  // namespace lockstep::test
