// Every sample counts once.

#include <torch/csrc/autograd/autograd.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/modules/batchnorm.h>

#include "defaults/twins.h"

namespace lockstep::test {
namespace {

using samplers::DistributedSampler;

struct Items : torch::data::datasets::Dataset<Items, std::int64_t> {
  explicit Items(std::size_t of_count) : count(of_count) {}
  std::int64_t get(std::size_t item) override { return static_cast<std::int64_t>(item); }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
};

template <typename Index>
at::Tensor rows(const std::vector<Index>& items) {
  std::vector<at::Tensor> all;
  all.reserve(items.size());
  for (const Index item : items) all.push_back(seeded({kWidth}, 500 + item));
  return at::stack(all);
}

struct Epochs : Twins {
  Epochs(const Rank& rank, std::int64_t items, std::int64_t batch_size, std::size_t workers = 0,
         std::uint64_t seed = 0)
      : sampler({.dataset_size = items,
                 .global_batch_size = batch_size,
                 .rank = rank.number,
                 .world_size = rank.size,
                 .seed = seed}),
        loader(torch::data::make_data_loader(Items(items), sampler,
                                             torch::data::DataLoaderOptions().workers(workers))) {}

  /// Each step takes the `mean`, or else the sum, of so many batches' losses.
  double error_after(int steps, int batches = 1, bool mean = true) {
    for (int step = 0; step < steps; ++step) {
      at::Tensor loss = at::zeros({}, test_device());
      for (int k = step * batches; k < (step + 1) * batches; ++k) {
        const std::int64_t count = sampler.batches_per_epoch();
        loss = loss + stock.loss(rows(sampler.global_batch(k / count, k % count)));
      }
      step_stock(mean ? loss / batches : loss);
    }
    return error();
  }

  DistributedSampler sampler;
  std::unique_ptr<torch::data::StatelessDataLoader<Items, DistributedSampler>> loader;
};

RANKS_TEST(Samples, TheReadmesLoopIsRightForAnySize, .sizes = {1, 2, 3, 4}) {
  for (const std::int64_t batch_size : {3, 8}) {
    for (std::int64_t items = 1; items <= 17; ++items) {
      Epochs run(rank, items, batch_size, items % 2 * 2);
      Plugin plugin(rank.world(), run.net, run.sgd, {.distributed = {.report_unused_at = 0}});
      while (run.sampler.epoch() < 2) {
        for (auto& batch : run.sampler.batches(*run.loader)) {
          if (batch.data)
            plugin.backward(plugin.forward([&] { return run.net.loss(rows(*batch.data)); }));
          plugin.step();
        }
      }
      EXPECT_LE(run.error_after(2 * run.sampler.batches_per_epoch()), 1e-4)
          << items << " items in batches of " << batch_size;
    }
  }
}

RANKS_TEST(Samples, SharesAreWeighedHoweverTheGradientsCome) {
  for (const std::string way : {"plain", "assigned", "accumulated", "summed", "captured"}) {
    for (const std::int64_t items : {9, 11, 13}) {
      Epochs run(rank, items, 4);
      const int batches = way == "accumulated" || way == "summed" ? 2 : 1;
      Plugin plugin(rank.world(), run.net, run.sgd,
                    {.accumulation_steps = way == "accumulated" ? 2 : 1});
      auto pass = plugin.capture([&](const auto& in) { return std::vector{run.net.loss(in[0])}; });
      const auto backward = [&](const at::Tensor& x) {
        if (way == "captured") return void(pass({x}));
        const at::Tensor loss = run.net.loss(x);
        if (way == "plain") return loss.backward();
        if (way != "assigned") return plugin.backward(loss);
        const auto parameters = run.net.parameters();
        const auto gradients = torch::autograd::grad({loss}, parameters);
        for (std::size_t k = 0; k < parameters.size(); ++k)
          parameters[k].mutable_grad() = gradients[k];
      };
      for (int taken = 0; run.sampler.epoch() < 4;) {
        for (auto& batch : run.sampler.batches(*run.loader)) {
          if (batch.data) backward(rows(*batch.data));
          if (++taken % 2 == 0 || way != "summed") plugin.step();
        }
      }
      EXPECT_LE(run.error_after(static_cast<int>(plugin.steps()), batches, way != "summed"), 1e-4)
          << way << " with " << items;
    }
  }
}

RANKS_TEST(Samples, ALoaderThatIsIteratedDirectlyIsRightOrRefused, .sizes = {2}) {
  const auto train = [&](Epochs& run, bool joins, bool forgets_no_grad = false) {
    Plugin plugin(rank.world(), run.net, run.sgd);
    Epochs held_out(rank, 7, 4);
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (auto& items : *run.loader) {
        const c10::AutoGradMode mode(forgets_no_grad);
        for (auto& others : *held_out.loader) run.net.loss(rows(others));
        c10::GradMode::set_enabled(true);
        plugin.backward(run.net.loss(rows(items)));
        plugin.step();
      }
      if (joins) plugin.join();
    }
  };
  for (const auto& [items, batch_size, workers, joins] :
       {std::tuple(11, 8, 0, false), {9, 8, 0, true}, {9, 8, 2, true}, {30, 5, 1, false}}) {
    Epochs run(rank, items, batch_size, workers);
    train(run, joins, workers == 0);
    EXPECT_LE(run.error_after(3 * run.sampler.batches_per_epoch()), 1e-4) << items;
  }
  {
    Epochs ahead(rank, 11, 8, 2);
    EXPECT_THAT(thrown<UsageError>([&] { train(ahead, false); }), mentions("sampler.batches"));
    EXPECT_TRUE(joined(ahead.net.parameters()).equal(ahead.start));
  }
  Epochs slipping(rank, 9, 8);
  EXPECT_THAT(thrown<DivergenceError>([&] { train(slipping, false); }),
              mentions("at step 2", "no item in the last batch", "sampler.batches"));
  EXPECT_LE(slipping.error_after(1), 1e-4);
}

RANKS_TEST(Samples, OtherWaysToFetchAreRightOrRefused, .sizes = {2}) {
  const auto step_on = [](Epochs& run, Plugin& plugin, const std::vector<std::int64_t>& items) {
    if (!items.empty()) plugin.backward(run.net.loss(rows(items)));
    plugin.step();
  };
  for (const std::int64_t size : {9, 11}) {
    for (const int at_once : {1, 2, 100}) {
      Epochs run(rank, size, 4), held_out(rank, 7, 3);
      const auto first_of_others = *held_out.loader->begin();
      Plugin plugin(rank.world(), run.net, run.sgd);
      const auto train = [&] {
        while (run.sampler.epoch() < 2) {
          std::vector<std::vector<std::int64_t>> fetched;
          for (auto& batch : run.sampler.batches(*run.loader)) {
            fetched.push_back(batch.data.value_or(std::vector<std::int64_t>()));
            if (std::ssize(fetched) == at_once) break;
          }
          for (const auto& items : fetched) step_on(run, plugin, items);
        }
      };
      if (at_once > 1) {
        EXPECT_THAT(thrown<UsageError>(train), mentions("fetched ahead", "{.samples = n}"));
        continue;
      }
      train();
      EXPECT_LE(run.error_after(6), 1e-4);
    }
  }
}

RANKS_TEST(Samples, ALoopThatCountsKeepsItsOtherLossesUnweighted, .sizes = {2}) {
  Epochs critic(rank, 9, 8);
  Twins generator;
  Plugin first(rank.world(), critic.net, critic.sgd),
      second(rank.world(), generator.net, generator.sgd);
  for (auto& share : critic.sampler.batches(*critic.loader)) {
    if (share.data) first.backward(critic.net.loss(rows(*share.data)), {.samples = share.samples});
    first.step();
    second.backward(generator.net.loss(batch(rank.number, 0)));
    second.step();
    generator.step_stock(generator.stock.loss(whole_batch(rank.size, 0)));
  }
  EXPECT_LE(generator.error(), 1e-4);
}

RANKS_TEST(Samples, SamplersAreComparedWithoutBeingAdded) {
  const auto refusal = [&](Epochs&& run) {
    Plugin plugin(rank.world(), run.net, run.sgd);
    std::string message = thrown<DivergenceError>([&] {
      for (auto& batch : run.sampler.batches(*run.loader)) {
        plugin.backward(run.net.loss(rows(*batch.data)));
        plugin.step();
      }
    });
    EXPECT_TRUE(joined(run.net.parameters()).equal(run.start));
    return message;
  };
  EXPECT_THAT(refusal({rank, 24, 6, 0, 42U + rank.number}), mentions("seed=42", "seed=43"));
  EXPECT_THAT(refusal({rank, 24 + 6 * rank.number, 6}), mentions("size=24"));
}

RANKS_TEST(Samples, RanksMayTakeTurnsAtSeveralSamplers, .sizes = {2}) {
  Epochs first(rank, 8, 4), second(rank, 12, 4);
  Plugin plugin(rank.world(), first.net, first.sgd);
  for (int step = 0; step < 4; ++step) {
    Epochs& task = (step + rank.number) % 2 == 0 ? first : second;
    auto batches = task.sampler.batches(*task.loader);
    plugin.backward(first.net.loss(rows((*batches.begin()).data.value())));
    EXPECT_TRUE(plugin.step().applied());
  }
}

RANKS_TEST(Samples, ARankWithoutLabelsAddsExactZeros) {
  const auto masked = [](const Net& net, const auto& norm, const at::Tensor& x,
                         const at::Tensor& mask) {
    const at::Tensor y = net.layer(2, norm(net.layer(1, norm(net.layer(0, x)))));
    return (y.square().mean(1) * mask).sum() / mask.sum();
  };
  const at::Tensor mask = at::ones({4 * rank.size}, test_device());
  mask.chunk(rank.size).back().zero_();
  const at::Tensor own = mask.chunk(rank.size)[rank.number];
  for (const std::string way : {"overlap", "no overlap", "SyncBatchNorm"}) {
    Twins run;
    const auto options =
        torch::nn::BatchNormOptions(kWidth).affine(false).track_running_stats(false);
    ddp::SyncBatchNorm synced(rank.world(), options);
    torch::nn::BatchNorm1d whole(options);
    const auto through = [&](auto& norm) {
      return [&](const at::Tensor& x) { return way == "SyncBatchNorm" ? norm(x) : x; };
    };
    Plugin plugin(rank.world(), run.net, run.sgd,
                  {.distributed = {.overlap = way != "no overlap"}});
    for (int step = 0; step < 4; ++step) {
      plugin.backward(masked(run.net, through(synced), batch(rank.number, step), own),
                      {.samples = own.sum().item<std::int64_t>()});
      EXPECT_TRUE(plugin.step().applied());
      run.step_stock(masked(run.stock, through(whole), whole_batch(rank.size, step), mask));
    }
    EXPECT_LE(run.error(), 1e-4) << way;
  }
}

}  // namespace
}  // namespace lockstep::test
