// What a loop with shares computes, and what it is refused.

#include <ATen/Parallel.h>
#include <torch/optim/lbfgs.h>

#include "shares/noisy.h"

namespace lockstep::test {
namespace {

using samplers::DistributedSampler;

RANKS_TEST(ShareLoops, HaveTheBitsOfStockAccumulation, .sizes = {1, 2, 3}) {
  constexpr int kShares = 8;
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, {.shares = kShares});
  for (int step = 0; step < 3; ++step) {
    run.plain.zero_grad();
    for (int v = 0; v < kShares; ++v) (run.stock.loss(batch(v, step)) / kShares).backward();
    while (plugin.steps() == step) {
      if (const auto v = plugin.share())
        plugin.backward(run.net.loss(batch(static_cast<int>(*v), step)));
      if (plugin.finalize_gradients()) {
        EXPECT_TRUE(
            joined(grads_of(run.net.parameters())).equal(joined(grads_of(run.stock.parameters()))));
      }
      plugin.step();
    }
    for (std::size_t k = 0; k < run.net.parameters().size(); ++k)
      run.stock.parameters()[k].detach().copy_(run.net.parameters()[k].detach());
  }
}

struct Dealt : Twins {
  explicit Dealt(Rank& rank, bool adds_sampler = true)
      : plugin(rank.world(), net, sgd, {.shares = 5}),
        sampler({.dataset_size = 17,
                 .global_batch_size = 7,
                 .rank = rank.number,
                 .world_size = rank.size}),
        loader(torch::data::make_data_loader(Numbers(), sampler,
                                             torch::data::DataLoaderOptions().workers(2))) {
    if (adds_sampler) plugin.add_sampler(sampler);
  }

  template <typename Item>
  static at::Tensor rows(const std::vector<Item>& items) {
    std::vector<at::Tensor> all;
    all.reserve(items.size());
    for (const Item item : items) all.push_back(seeded({kWidth}, item));
    return at::stack(all);
  }

  Plugin plugin;
  DistributedSampler sampler;
  std::unique_ptr<torch::data::StatelessDataLoader<Numbers, DistributedSampler>> loader;
};

RANKS_TEST(ShareLoops, CountEachItemOnceAndDropABatchThatFailedOrOnlyInitialised,
           .sizes = {1, 2, 3}) {
  Dealt run(rank);
  for (auto& batch : run.sampler.batches(*run.loader)) {
    run.plugin.initialize([&] { run.net.loss(Dealt::rows(*batch.data)); });
    break;
  }
  const auto bad_item = static_cast<int>(run.sampler.global_batch(1, 0)[1]);
  int failures = 0;
  while (run.sampler.epoch() < 2) {
    for (auto& batch : run.sampler.batches(*run.loader)) {
      try {
        if (batch.data) {
          const bool fails = batch.epoch == 1 && batch.data->front() == bad_item;
          run.plugin.backward(during_backward(run.net.loss(Dealt::rows(*batch.data)), [fails] {
            if (fails) throw Error("a bad item");
          }));
        }
        run.plugin.step();
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), mentions("a bad item"));
        ++failures;
      }
    }
  }
  EXPECT_EQ(failures, 1);
  for (const auto& [epoch, index] : {std::pair{0, 1}, {0, 2}, {1, 1}, {1, 2}})
    run.step_stock(run.stock.loss(Dealt::rows(run.sampler.global_batch(epoch, index))));
  EXPECT_LE(run.error(), 1e-4);
}

RANKS_TEST(ShareLoops, EachShareOfEachStepHasOtherNoise, .sizes = {2}) {
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, {.shares = 4});
  std::vector<at::Tensor> drawn;
  while (plugin.steps() < 2) {
    for (int forward = 0; forward < 2; ++forward)
      drawn.push_back(plugin.forward(
          [] { return at::rand({1}, at::dtype(c10::kDouble).device(test_device())); }));
    plugin.step();
  }
  const at::Tensor all = at::cat(rank.world().all_gather(at::cat(drawn))).cpu();
  EXPECT_EQ(std::get<0>(at::_unique(all)).numel(), 16);
}

RANKS_TEST(ShareLoops, AGanInTurnsAndWhatRunsBetweenSharesLeaveTheBitsAlone, .sizes = {2, 3}) {
  const auto train = [](const World& world, bool disturbed) {
    at::manual_seed(1);
    Noisy maker;
    Net critic(2);
    torch::optim::SGD first(maker.parameters(), 0.1), second(critic.parameters(), 0.1);
    Plugin making(world, maker, first, {.shares = 3}),
        judging(world, critic, second, {.shares = 3});
    const auto noise = [] { return at::randn({2, kWidth}, test_device()); };
    EXPECT_FALSE(making.forward(noise).equal(judging.forward(noise)));
    while (making.steps() < 3) {
      do {
        if (judging.share()) judging.backward(critic.loss(noise()));
      } while (judging.step().accumulating());
      for (bool goes_on = true; goes_on;) {
        if (const auto v = making.share())
          making.backward(maker.forward({static_cast<int>(*v)}) * critic.loss(noise()).detach());
        goes_on = making.step().accumulating();
        if (disturbed && goes_on) maker.norm->running_mean.add_(1);
      }
      if (disturbed) making.forward(noise);
    }
    return joined(
        {joined(maker.parameters()), joined(maker.buffers()), joined(critic.parameters())});
  };
  EXPECT_TRUE(train(rank.world(), true).equal(train(alone(rank.world()), false)));
}

RANKS_TEST(ShareLoops, WhatCannotKeepThePromiseIsRefusedAtSetUp, .sizes = {2}) {
  const World& world = rank.world();
  Twins run;
  const auto refusal = [&](PluginOptions options, torch::optim::Optimizer& optimizer) {
    options.shares = 4;
    return thrown<UsageError>([&] { Plugin(world, run.net, optimizer, options); });
  };
  EXPECT_THAT(refusal({.accumulation_steps = 2}, run.sgd), mentions("accumulation_steps"));
  EXPECT_THAT(refusal({.distributed = {.wire_dtype = c10::kBFloat16}}, run.sgd),
              mentions("wire_dtype"));
  EXPECT_THAT(refusal({.distributed = {.broadcast_buffers = false}}, run.sgd),
              mentions("broadcast_buffers"));
  torch::optim::LBFGS lbfgs(run.net.parameters());
  EXPECT_THAT(refusal({}, lbfgs), mentions("LBFGS", "shares"));
  {
    Plugin plugin(world, run.net, run.sgd, {.shares = 4});
    const DistributedSampler python({.dataset_size = 8,
                                     .global_batch_size = 4,
                                     .rank = rank.number,
                                     .world_size = rank.size,
                                     .match_python = true});
    EXPECT_THAT(thrown<UsageError>([&] { plugin.add_sampler(python); }), mentions("match_python"));
  }
  run.net.register_module("norm", ddp::SyncBatchNorm(world, kWidth))->to(test_device());
  EXPECT_THAT(refusal({}, run.sgd), mentions("SyncBatchNorm"));
}

RANKS_TEST(ShareLoops, SoIsALoopThatCannot, .sizes = {1, 2}) {
  const World& world = rank.world();
  const auto loss = [&](const Dealt& run) { return run.net.loss(batch(rank.number, 0)); };
  const std::vector<std::pair<const char*, std::function<void(Dealt&)>>> bodies{
      {"add_sampler()",
       [&](Dealt& run) {
         for (auto& batch : run.sampler.batches(*run.loader)) {
           run.plugin.backward(run.net.loss(Dealt::rows(*batch.data)));
           run.plugin.step();
         }
       }},
      {"all_gather_with_grad()",
       [&](Dealt& run) { run.plugin.backward(world.all_gather_with_grad(loss(run)).sum()); }},
      {"wrote to a weight",
       [&](Dealt& run) { run.plugin.forward([&] { run.net.biases[0].detach().add_(1); }); }},
      {"random numbers were drawn", [&](Dealt& /*run*/) { at::rand({1}, test_device()); }},
      {"changed between the shares", [&](Dealt& run) { run.net.biases[0].detach().mul_(0.9); }},
      {"changed between the shares",
       [&](Dealt& run) {
         auto& options = run.sgd.param_groups()[0].options();
         options.set_lr(options.get_lr() / 2);
       }},
      {"another plugin",
       [&](Dealt& run) {
         Twins critic;
         Plugin other(world, critic.net, critic.sgd, {.shares = 5});
         run.plugin.share();
         while (other.steps() < 1) other.step();
       }},
      {"all of its shares", [&](Dealt& run) {
         run.plugin.backward(loss(run));
         run.plugin.flush();
       }}};
  for (const auto& row : bodies) {
    Dealt run(rank, false);
    const auto loop = [&] {
      while (run.plugin.steps() < 1) {
        row.second(run);
        run.plugin.step();
      }
    };
    EXPECT_THAT(thrown<UsageError>(loop), mentions(row.first));
    EXPECT_EQ(run.plugin.updates(), 0);
  }
  if (rank.size == 1) return;
  Dealt run(rank);
  EXPECT_THAT(
      thrown<UsageError>([&] { rank.number == 0 ? run.plugin.join() : void(run.plugin.step()); }),
      mentions("same micro-batch", "join()"));
}

RANKS_TEST(ShareLoops, WhatElseDecidesTheBitsIsPinnedAndNamedWhenItDiffers, .sizes = {2}) {
  const int threads = at::get_num_threads();
  at::set_num_threads(2 + rank.number);
  Twins run;
  {
    Plugin plugin(rank.world(), run.net, run.sgd, {.shares = 2});
    EXPECT_TRUE(at::globalContext().deterministicAlgorithms());
    plugin.step();
    plugin.save(rank.folder);
    at::globalContext().setDeterministicAlgorithms(rank.number == 0, false);
    EXPECT_THAT(thrown<DivergenceError>([&] { plugin.step(); }), mentions("choice of kernels"));
  }
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
  EXPECT_EQ(at::get_num_threads(), 2 + rank.number);

  Plugin plugin(rank.world(), run.net, run.sgd, {.shares = 3});
  at::set_num_threads(2);
  plugin.resume(rank.folder);
  if (rank.number == 0) EXPECT_THAT(rank.log(), mentions(R"(shares was "2" and is now "3")"));
  if (rank.number == 0 && test_device().is_cpu())
    EXPECT_THAT(rank.log(), mentions(R"(threads was "1" and is now "2")"));
  plugin.detach();
  at::set_num_threads(threads);
}

}  // namespace
}  // namespace lockstep::test
