// An epoch's closing work is done exactly once, wherever a run is cut off.

#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>

#include "checkpoints/learner.h"

namespace lockstep::test {
namespace {

struct Items : torch::data::datasets::Dataset<Items, std::size_t> {
  std::size_t get(std::size_t item) override { return item; }
  std::optional<std::size_t> size() const override { return 12; }
};

/// In the second of three epochs, but for the last.
enum class Cut : std::uint8_t {
  none,
  save_on_last_batch,
  stop_on_last_batch,
  before_closing,
  amid_closing,
  save_after_closing,
  in_next_step
};
struct Stop {};

/// Returns the weights, the last rate, and how often each part of the closing work was done.
at::Tensor train(const World& world, const fs::path& root, std::int64_t accumulation, Cut cut) {
  Learner run(world, {.accumulation_steps = accumulation});
  Plugin& plugin = run.plugin;
  samplers::DistributedSampler sampler({.dataset_size = 12,
                                        .global_batch_size = 4,
                                        .rank = world.rank(),
                                        .world_size = world.size()});
  const auto loader =
      torch::data::make_data_loader(Items(), sampler, torch::data::DataLoaderOptions());
  using Plateau = hooks::PlateauSchedule::Scheduler;
  hooks::PlateauSchedule plateau(plugin, Plateau(run.adam, Plateau::min, 0.5, 0));
  const hooks::LrSchedule schedule(plugin, [](std::int64_t n) { return 1.0 / (1 + n); });
  at::Tensor closed = at::zeros({1});
  plugin.add_state("closed", {[&] {
                                return StateDict{{{"count", closed}}};
                              },
                              {},
                              [&](const StateDict& state) { closed = state.tensors.at("count"); },
                              Rescue::noted});
  plugin.add_sampler(sampler);
  plugin.resume(root);
  plugin.rescue_to(root);
  while (sampler.epoch() < 3) {
    const std::int64_t epoch = sampler.epoch();
    const auto reach = [&](Cut place) {
      if (place != cut || epoch != (cut == Cut::in_next_step ? 2 : 1)) return;
      if (cut == Cut::save_on_last_batch || cut == Cut::stop_on_last_batch ||
          cut == Cut::save_after_closing) {
        plugin.save(root);
        throw Stop();
      }
      world.on_main([] { throw UsageError("the data is on fire"); });
    };
    for (const auto& one : sampler.batches(*loader)) {
      const at::Tensor x = batch(world.rank(), static_cast<int>(3 * epoch + one.index));
      plugin.backward(plugin.forward([&] { return run.net.loss(x); }));
      reach(Cut::in_next_step);
      plugin.step();
      if (one.index == 2) reach(Cut::save_on_last_batch);
      if (one.index == 2 && epoch == 1 && cut == Cut::stop_on_last_batch) break;
    }
    reach(Cut::stop_on_last_batch);
    if (accumulation > 1 && plugin.steps() % 2 == 1) plugin.flush();
    plugin.forward([] {});
    reach(Cut::before_closing);
    plateau.step(1);
    closed += 1;
    reach(Cut::amid_closing);
    reach(Cut::save_after_closing);
  }
  return at::cat({weights_of(plugin),
                  joined({closed, at::tensor(run.adam.param_groups()[0].options().get_lr())})});
}

RANKS_TEST(EpochEnd, ClosingWorkIsDoneOnce, .sizes = {2}) {
  for (const std::int64_t accumulation : {1, 2}) {
    const at::Tensor whole =
        train(rank.world(), rank.folder / c10::str(accumulation), accumulation, Cut::none);
    for (int way = accumulation == 1 ? 1 : 3; way <= 6; ++way) {
      SCOPED_TRACE(c10::str("accumulation ", accumulation, ", cut ", way));
      const fs::path root = rank.folder / c10::str(accumulation, '-', way);
      EXPECT_ANY_THROW(train(rank.world(), root, accumulation, static_cast<Cut>(way)));
      rank.world().barrier();
      ASSERT_EQ(list_saved(root).at(0), root / c10::str("step-0000000", accumulation == 1 ? 6 : 4));
      EXPECT_TRUE(train(rank.world(), root, accumulation, Cut::none).equal(whole));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
