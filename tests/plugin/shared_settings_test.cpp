// What ranks must share of the things that are added to a plugin.

#include "plugin/trained.h"

namespace lockstep::test {
namespace {

samplers::SamplerOptions sampler_options(const Rank& rank) {
  return {
      .dataset_size = 24, .global_batch_size = 12, .rank = rank.number, .world_size = rank.size};
}

RANKS_TEST(SharedSettings, ASamplersOptionIsNamed) {
  using Options = samplers::SamplerOptions;
  const std::vector<std::pair<const char*, std::function<void(Options&)>>> changes{
      {"seed of sampler 'data' = 43", [](Options& o) { o.seed = 43; }},
      {"size of sampler 'data' = 25", [](Options& o) { o.dataset_size = 25; }},
      {"global_batch_size", [](Options& o) { o.global_batch_size = 6; }},
      {"shuffle", [](Options& o) { o.shuffle = false; }},
      {"remainder", [](Options& o) { o.remainder = samplers::Remainder::drop; }}};
  Trained run(rank);
  for (const auto& [name, change] : changes) {
    Options options = sampler_options(rank);
    if (rank.number == 1) change(options);
    const HookHandle handle = run.plugin.add_sampler(samplers::DistributedSampler(options), "data");
    for (int again = 0; again < 2; ++again) {
      EXPECT_THAT(thrown<DivergenceError>([&] { run.train(); }), mentions("rank 1 has", name));
    }
    handle.remove();
    run.train();
  }
  EXPECT_EQ(run.plugin.updates(), changes.size());
}

RANKS_TEST(SharedSettings, SamplersStartInOneEpoch) {
  Trained run(rank);
  samplers::DistributedSampler sampler(sampler_options(rank));
  run.plugin.add_sampler(sampler);
  sampler.set_epoch(rank.number == 1 ? 5 : 0);
  EXPECT_THAT(thrown<DivergenceError>([&] { run.train(); }),
              mentions("epoch of sampler 'sampler' = 5"));
  sampler.set_epoch(0);
  run.train();
  sampler.set_epoch(rank.number);
  run.train();
  EXPECT_EQ(run.plugin.updates(), 2);
}

RANKS_TEST(SharedSettings, RanksMayAddASamplerAtDifferentTimes) {
  for (const int seed : {0, 7}) {
    Trained run(rank);
    samplers::SamplerOptions options = sampler_options(rank);
    if (rank.number == 0) run.plugin.add_sampler(samplers::DistributedSampler(options));
    run.train(2);
    options.seed = seed;
    if (rank.number != 0) run.plugin.add_sampler(samplers::DistributedSampler(options));
    if (seed == 0) {
      run.train();
    } else {
      EXPECT_THAT(thrown<DivergenceError>([&] { run.train(); }), mentions("at step 3", "seed"));
    }
  }
}

RANKS_TEST(SharedSettings, OfTheReadyMadeHooks) {
  const bool odd = rank.number == 1;
  Trained run(rank);
  {
    const hooks::WeightAverage average(run.plugin, odd ? 0.5 : 0.75);
    EXPECT_THAT(thrown<DivergenceError>([&] { run.train(); }),
                mentions("rank 1 has decay of 'weight_average' = 0.5"));
  }
  const hooks::MetricsLog log(run.plugin, {odd ? "b" : "a", odd ? "a" : "b"}, [](const auto&) {});
  EXPECT_THAT(thrown<DivergenceError>([&] { run.train(); }),
              mentions("rank 1 has MetricsLog = {b, a}"));
}

}  // namespace
}  // namespace lockstep::test
