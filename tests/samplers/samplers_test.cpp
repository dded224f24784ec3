#include <gmock/gmock.h>
#include <lockstep/samplers/distributed_sampler.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/serialize/archive.h>

#include <cstdio>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

namespace lockstep::samplers {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// An item and its random crop.
using Drawn = std::pair<size_t, int64_t>;
using Rows = std::vector<std::vector<Drawn>>;

struct Crops : torch::data::datasets::Dataset<Crops, Drawn> {
  explicit Crops(DistributedSampler given, std::optional<size_t> bad = {})
      : sampler(std::move(given)), unreadable(bad) {}
  Drawn get(size_t item) override {
    if (item == unreadable) throw std::runtime_error("unreadable");
    return {item, sampler.random(item).below(1'000'000)};
  }
  std::optional<size_t> size() const override { return sampler.options().dataset_size; }

  DistributedSampler sampler;
  std::optional<size_t> unreadable;
};

auto loader_for(const DistributedSampler& sampler, size_t workers) {
  return torch::data::make_data_loader(Crops(sampler), sampler,
                                       torch::data::DataLoaderOptions().workers(workers));
}

// The next `count` global batches, put together from every rank's share. Updates `state`.
Rows joined(SamplerOptions options, int ranks, size_t workers, size_t count, std::string& state) {
  Rows rows(count);
  std::set<std::string> states;
  options.world_size = ranks;
  for (options.rank = 0; options.rank < ranks; ++options.rank) {
    DistributedSampler sampler(options);
    const auto loader = loader_for(sampler, workers);
    if (!state.empty()) sampler.load_state(state);
    for (size_t step = 0; step < count;) {
      for (auto& batch : sampler.batches(*loader)) {
        rows[step].resize(batch.global_samples, {SIZE_MAX, 0});
        EXPECT_EQ(batch.data.has_value(), batch.samples > 0);
        EXPECT_EQ(batch.data ? std::ssize(*batch.data) : 0, batch.samples);
        for (int64_t i = 0; i < batch.samples; ++i) {
          rows[step].at(options.rank + i * ranks) = batch.data->at(i);
        }
        if (++step == count) {
          states.insert(sampler.state());
          break;
        }
      }
    }
  }
  EXPECT_EQ(states.size(), 1);
  state = *states.begin();
  return rows;
}

Rows joined(const SamplerOptions& options, int ranks, size_t workers, size_t count) {
  std::string state;
  return joined(options, ranks, workers, count, state);
}

std::vector<size_t> epoch_order(const DistributedSampler& sampler, int64_t epoch) {
  std::vector<size_t> order;
  for (int64_t index = 0; index < sampler.batches_per_epoch(); ++index) {
    for (const size_t item : sampler.global_batch(epoch, index)) order.push_back(item);
  }
  return order;
}

std::vector<int64_t> random_lengths(int64_t size) {
  std::vector<int64_t> lengths(size);
  RandomStream random(1);
  for (int64_t& length : lengths) length = 1 + random.below(1000);
  return lengths;
}

TEST(Samplers, S1EachEpochHasANewOrderAndShardsPartitionIt) {
  for (const bool call_set_epoch : {false, true}) {
    for (const int ranks : {2, 3}) {
      std::map<int, std::vector<size_t>> epochs;
      for (int rank = 0; rank < ranks; ++rank) {
        DistributedSampler sampler(
            {.dataset_size = 50, .global_batch_size = 7, .rank = rank, .world_size = ranks});
        const auto loader = loader_for(sampler, 2);
        for (int epoch = 0; epoch < 3; ++epoch) {
          if (call_set_epoch) sampler.set_epoch(epoch);
          for (const auto& batch : *loader) {
            for (const auto& [item, crop] : batch) {
              epochs[epoch].push_back(item);
              EXPECT_EQ(crop, sampler.random(item, epoch).below(1'000'000));
            }
          }
        }
      }
      EXPECT_EQ(std::set({epochs[0], epochs[1], epochs[2]}).size(), 3);
      std::vector<size_t> all(50);
      std::iota(all.begin(), all.end(), 0);
      for (const auto& [epoch, items] : epochs) {
        EXPECT_THAT(items, ::testing::UnorderedElementsAreArray(all));
      }
    }
  }
}

TEST(Samplers, S2FiveItemsCountOnceAndEveryRankSeesEveryBatch) {
  for (const int ranks : {2, 3, 8}) {
    for (const Remainder remainder : {Remainder::exact, Remainder::pad}) {
      std::multiset<size_t> counted;
      for (int rank = 0; rank < ranks; ++rank) {
        DistributedSampler sampler({5, 4, rank, ranks, 0, false, remainder});
        const auto loader = loader_for(sampler, 1);
        int64_t batches = 0;
        for (auto& batch : sampler.batches(*loader)) {
          EXPECT_EQ(batch.index, batches++);
          for (int64_t i = 0; i < batch.samples - batch.padding; ++i) {
            counted.insert(batch.data->at(i).first);
          }
        }
        EXPECT_EQ(batches, 2);
      }
      EXPECT_THAT(counted, ElementsAre(0, 1, 2, 3, 4));
    }
  }
}

TEST(Samplers, S3BatchesAndCropsDependOnNeitherRanksNorWorkers) {
  for (const Remainder remainder : {Remainder::exact, Remainder::pad, Remainder::drop}) {
    for (const bool buckets : {false, true}) {
      SamplerOptions options{
          .dataset_size = 21, .global_batch_size = 4, .seed = 3, .remainder = remainder};
      if (buckets) options.lengths = random_lengths(21);
      options.batches_per_bucket = 3;
      const Rows expected = joined(options, 1, 0, 14);
      for (const int ranks : {1, 2, 3}) {
        for (const size_t workers : {0, 1, 4}) {
          EXPECT_EQ(joined(options, ranks, workers, 14), expected);
        }
      }
    }
  }
}

TEST(Samplers, ResumesAfterAnyConsumedBatchOnAnotherNumberOfRanks) {
  const SamplerOptions options{.dataset_size = 21, .global_batch_size = 4, .seed = 9};
  const Rows expected = joined(options, 1, 0, 15);
  for (size_t stop = 1; stop < 15; ++stop) {
    std::string state;
    Rows rows = joined(options, 3, 4, stop, state);
    for (const auto& row : joined(options, 2, 1, 15 - stop, state)) rows.push_back(row);
    EXPECT_EQ(rows, expected) << stop;
  }
}

TEST(Samplers, ABreakOrAnErrorLosesNoBatch) {
  for (const size_t workers : {0, 3}) {
    DistributedSampler sampler({.dataset_size = 40, .global_batch_size = 2, .shuffle = false});
    const auto loader = torch::data::make_data_loader(
        Crops(sampler, 10), sampler, torch::data::DataLoaderOptions().workers(workers));
    const auto take_one = [&] {
      auto batches = sampler.batches(*loader);
      return (*batches.begin()).data->front().first;
    };
    for (size_t first = 0; first < 10; first += 2) EXPECT_EQ(take_one(), first);
    const std::string before = sampler.state();
    EXPECT_THAT(take_one, ThrowsMessage<std::exception>(HasSubstr("unreadable")));
    EXPECT_THAT(take_one, ThrowsMessage<std::exception>(HasSubstr("unreadable")));
    EXPECT_EQ(sampler.state(), before);
    sampler.set_epoch(0);
    EXPECT_EQ(take_one(), 0);
  }
}

TEST(Samplers, LoadingEndsARunningLoopAndSurvivesSetEpoch) {
  DistributedSampler sampler({.dataset_size = 10, .global_batch_size = 2});
  const auto loader = loader_for(sampler, 2);
  std::stringstream file;
  std::vector<int64_t> seen;
  for (auto& batch : sampler.batches(*loader)) {
    seen.push_back(batch.index);
    if (batch.index == 1) {
      torch::serialize::OutputArchive archive;
      sampler.save(archive);
      archive.save_to(file);
    } else if (batch.index == 3) {
      torch::serialize::InputArchive archive;
      archive.load_from(file);
      sampler.load(archive);
    }
  }
  sampler.set_epoch(0);
  for (auto& batch : sampler.batches(*loader)) seen.push_back(batch.index);
  EXPECT_THAT(seen, ElementsAre(0, 1, 2, 3, 2, 3, 4));
  EXPECT_EQ(sampler.epoch(), 1);
}

TEST(Samplers, TheShuffleIsAUniformPermutation) {
  for (const int64_t size : {1, 2, 255, 256, 257, 1024, 1025}) {
    const auto order = epoch_order(DistributedSampler({size, 100}), 2);
    EXPECT_EQ(std::ssize(std::set(order.begin(), order.end())), size);
    EXPECT_EQ(*std::max_element(order.begin(), order.end()), size - 1);
  }
  std::map<std::vector<size_t>, int> counts;
  const DistributedSampler four({4, 4});
  for (int epoch = 0; epoch < 24'000; ++epoch) ++counts[four.global_batch(epoch, 0)];
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 1000) * (count - 1000) / 1000.0;
  EXPECT_EQ(counts.size(), 24);
  EXPECT_LT(chi_squared, 49.7);  // The 99.9th percentile at 23 degrees of freedom.
}

// Checkpoints hold only a position, so these values must never change.
TEST(Samplers, OrderStreamsAndStateAreFrozen) {
  EXPECT_EQ(RandomStream(0)(), 0xe220a8397b1dcdaf);  // SplitMix64's published first value.
  const DistributedSampler sampler({.dataset_size = 10, .global_batch_size = 5, .seed = 7});
  EXPECT_THAT(epoch_order(sampler, 1), ElementsAre(8, 3, 7, 5, 2, 1, 4, 0, 9, 6));
  EXPECT_EQ(sampler.random(3, 1).below(1000), 403);
  EXPECT_EQ(sampler.state(),
            "version=1 size=10 global_batch_size=5 seed=7 shuffle=on remainder=exact "
            "match_python=off lengths=none batches_per_bucket=none epoch=0 batch=0");
}

TEST(Samplers, ATrillionItemsNeedNoTable) {
  constexpr int64_t kSize = 1'000'000'000'000;
  const DistributedSampler sampler({kSize, 1000});
  const auto last = sampler.global_batch(5, sampler.batches_per_epoch() - 1);
  EXPECT_EQ(std::set(last.begin(), last.end()).size(), 1000);
  EXPECT_LT(*std::max_element(last.begin(), last.end()), kSize);
  EXPECT_NEAR(std::accumulate(last.begin(), last.end(), 0.0) / 1000 / kSize, 0.5, 0.04);
}

TEST(Samplers, DropLeavesOutOtherItemsEachEpochAndPadRepeatsTheFirst) {
  SamplerOptions options{.dataset_size = 10, .global_batch_size = 4, .remainder = Remainder::drop};
  options.lengths = random_lengths(10);
  std::set<size_t> ever_dropped;
  for (int epoch = 0; epoch < 50; ++epoch) {
    const auto order = epoch_order(DistributedSampler(options), epoch);
    ASSERT_EQ(std::set(order.begin(), order.end()).size(), 8);
    for (size_t item = 0; item < 10; ++item) {
      if (std::count(order.begin(), order.end(), item) == 0) ever_dropped.insert(item);
    }
  }
  EXPECT_EQ(ever_dropped.size(), 10);
  EXPECT_THAT(epoch_order(DistributedSampler({2, 5, 0, 1, 0, false, Remainder::pad}), 0),
              ElementsAre(0, 1, 0, 1, 0));
}

TEST(Samplers, BucketsCutPaddingAndKeepEveryItem) {
  const auto lengths = random_lengths(2003);
  const DistributedSampler sampler(
      {.dataset_size = 2003, .global_batch_size = 8, .lengths = lengths});
  std::vector<int64_t> longest(sampler.batches_per_epoch());
  for (size_t index = 0; index < longest.size(); ++index) {
    for (const size_t item : sampler.global_batch(0, std::ssize(longest) - 1 - index)) {
      longest[index] = std::max(longest[index], lengths[item]);
    }
  }
  // Without buckets, the longest of 8 is about 1.78 times the mean.
  EXPECT_LT(8 * std::accumulate(longest.begin(), longest.end(), 0.0),
            1.06 * std::accumulate(lengths.begin(), lengths.end(), 0.0));
  EXPECT_FALSE(std::is_sorted(longest.rbegin(), longest.rbegin() + 32));
  const auto order = epoch_order(sampler, 0);
  EXPECT_EQ(std::set(order.begin(), order.end()).size(), 2003);
  EXPECT_EQ(order.size(), 2003);
}

TEST(Samplers, MatchesPythonsDistributedSampler) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  FILE* peer = ::popen("\"$LOCKSTEP_PYTHON\" '" SAMPLERS_TEST_DIR "/sampler_peer.py'", "r");
  ASSERT_NE(peer, nullptr);
  int cases = 0;
  for (char line[4096]; std::fgets(line, sizeof line, peer); ++cases) {
    std::istringstream words(line);
    SamplerOptions options{.match_python = true};
    int64_t epoch = 0;
    bool drop = false;
    words >> options.dataset_size >> options.world_size >> options.rank >> options.seed >> epoch >>
        options.shuffle >> drop;
    options.remainder = drop ? Remainder::drop : Remainder::pad;
    options.global_batch_size = int64_t{3} * options.world_size;
    DistributedSampler sampler(options);
    sampler.set_epoch(epoch);
    sampler.reset();
    std::vector<size_t> ours;
    while (const auto batch = sampler.next(3))
      ours.insert(ours.end(), batch->begin(), batch->end());
    EXPECT_EQ(ours, std::vector<size_t>(std::istream_iterator<size_t>(words), {})) << line;
  }
  EXPECT_EQ(::pclose(peer), 0);
  EXPECT_GT(cases, 700);
}

TEST(Samplers, RefusesBadOptions) {
  const std::vector<std::pair<SamplerOptions, std::string>> cases = {
      {{0, 1}, "size is 0"},
      {{5, 0}, "global_batch_size is 0"},
      {{5, 1, 2, 2}, "rank is 2; it must be at most 1"},
      {{5, 1, 0, 0}, "world_size is 0"},
      {{.dataset_size = 3, .global_batch_size = 4, .remainder = Remainder::drop}, "drop all 3"},
      {{.dataset_size = 3, .global_batch_size = 1, .lengths = {1, 2}}, "2 lengths for 3 items"},
      {{.dataset_size = 9, .global_batch_size = 3, .world_size = 2, .match_python = true},
       "multiple of 2"},
  };
  for (const auto& one : cases) {
    EXPECT_THAT([&] { DistributedSampler sampler(one.first); },
                ThrowsMessage<UsageError>(HasSubstr(one.second)));
  }
}

TEST(Samplers, RefusesLoadersThatWouldMiscount) {
  DistributedSampler sampler({20, 4});
  const auto refusal = [&](const DistributedSampler& given, torch::data::DataLoaderOptions options,
                           const std::string& cause) {
    const auto loader = torch::data::make_data_loader(Crops(given), given, options);
    EXPECT_THAT([&] { sampler.batches(*loader).begin(); },
                ThrowsMessage<UsageError>(HasSubstr(cause)));
  };
  refusal(DistributedSampler({20, 4}), {}, "another sampler");
  refusal(sampler, torch::data::DataLoaderOptions().drop_last(true), "Remainder::drop");
  refusal(sampler, torch::data::DataLoaderOptions(7), "batches of 7");
  refusal(sampler, torch::data::DataLoaderOptions().workers(2).enforce_ordering(false), "ordering");
  EXPECT_THAT(sampler.state(), ::testing::EndsWith("epoch=0 batch=0"));

  const auto loader = loader_for(sampler, 2);
  loader->begin();
  EXPECT_THAT([&] { sampler.state(); }, ThrowsMessage<UsageError>(HasSubstr("sampler.batches")));
}

TEST(Samplers, RefusesTheStateOfAnotherOrder) {
  DistributedSampler sampler(
      {.dataset_size = 20, .global_batch_size = 4, .lengths = random_lengths(20)});
  const std::string own = sampler.state();
  SamplerOptions longer = sampler.options();
  ++longer.lengths[7];
  const std::vector<std::pair<std::string, std::string>> cases = {
      {DistributedSampler({21, 4}).state(), "saved with size=21, and now has size=20"},
      {DistributedSampler({20, 4, 0, 1, 5}).state(), "seed=5"},
      {DistributedSampler(longer).state(), "lengths="},
      {"version=2", "newer Lockstep"},
      {"", "malformed"},
      {own + "x", "malformed"},
      {own + " more", "malformed"},
      {own + "5", "at batch 5"},
  };
  for (const auto& one : cases) {
    EXPECT_THAT([&] { sampler.load_state(one.first); },
                ThrowsMessage<CheckpointError>(HasSubstr(one.second)));
  }
  EXPECT_EQ(sampler.state(), own);
}

}  // namespace
}  // namespace lockstep::samplers
