// Several writers of the learning rate.

#include <torch/optim/schedulers/step_lr.h>

#include "plugin/trained.h"

namespace lockstep::test {
namespace {

using Plateau = hooks::PlateauSchedule::Scheduler;

double ramp(std::int64_t updates) {
  return std::min(1.0, static_cast<double>(updates) / 7);
}

double rate_of(torch::optim::Optimizer& optimizer) {
  return optimizer.param_groups()[0].options().get_lr();
}

struct Scheduled : Trained {
  using Trained::Trained;
  double rate() {
    plugin.synchronize();
    return rate_of(*optimizer);
  }
};

/// Sets rates without looking at the present ones.
struct Inverse : torch::optim::LRScheduler {
  using LRScheduler::LRScheduler;
  std::vector<double> get_lrs() override { return {0.01 / (1 + step_count_)}; }
};

RANKS_TEST(Schedules, ComposeWithASchedulerInAnyOrderAndAcrossAResume) {
  for (const int way : {0, 1, 2, 3}) {
    SCOPED_TRACE(way);
    const auto make =
        [&](torch::optim::Optimizer& optimizer) -> std::unique_ptr<torch::optim::LRScheduler> {
      if (way == 2) return std::make_unique<Inverse>(optimizer);
      return std::make_unique<torch::optim::StepLR>(optimizer, 3, 0.3);
    };
    const auto plain = make_adam(Net().parameters());
    const auto stock = make(*plain);
    const auto root = rank.folder / std::to_string(way);
    for (int start = 0; start < 3; ++start) {
      Scheduled run(rank);
      const auto decay = make(way == 3 ? run.plugin.as_optimizer() : *run.optimizer);
      if (way != 1) run.plugin.add_scheduler(*decay);
      const hooks::LrSchedule warm_up(run.plugin, ramp);
      const hooks::LrSchedule other(
          run.plugin, [](std::int64_t n) { return n % 2 == 0 ? 1 : 0.5; }, "other");
      if (way == 1) run.plugin.add_scheduler(*decay);
      run.plugin.resume(root);
      for (int step = 0; step < 4; ++step) {
        run.train();
        stock->step();
        const std::int64_t n = run.plugin.updates();
        EXPECT_DOUBLE_EQ(run.rate(), rate_of(*plain) * ramp(n) * (n % 2 == 0 ? 1 : 0.5)) << n;
      }
      run.plugin.save(root);
    }
  }
}

RANKS_TEST(Schedules, ARateThatTheHostSetsHolds) {
  const auto attach = [](Scheduled& run) { return hooks::LrSchedule(run.plugin, ramp); };
  Scheduled run(rank), resumed(rank);
  const auto schedule = attach(run);
  const auto again = attach(resumed);
  run.train(2);
  run.rate();
  run.optimizer->param_groups()[0].options().set_lr(0.002);
  resumed.plugin.load(run.plugin.save(rank.folder));
  for (Scheduled* one : {&run, &resumed}) {
    EXPECT_EQ(one->rate(), 0.002);
    one->train(6);
    EXPECT_DOUBLE_EQ(one->rate(), 0.007);
  }
  EXPECT_TRUE(resumed.weights().equal(run.weights()));
  run.optimizer->param_groups()[0].options().set_lr(0.003);
  run.train(2);
  EXPECT_EQ(run.rate(), 0.003);
}

RANKS_TEST(Schedules, AJoinedRankComesToTheSameRate) {
  Scheduled run(rank);
  const hooks::LrSchedule schedule(run.plugin, [](std::int64_t n) { return 1 / (3.0 + n); });
  for (int step = 0; step < (rank.number == 1 ? 1 : 9); ++step) {
    if (step > 1) run.optimizer->param_groups()[0].options().set_lr(0.0123 / step);
    run.train();
  }
  run.plugin.join();
  run.train(2);
  expect_replicas_equal(rank.world(), {at::tensor(run.rate(), c10::kDouble), run.weights()});
}

RANKS_TEST(Schedules, AResumedRunMayChangeItsFactor, .sizes = {1}) {
  for (const double factor : {0.5, 0.125}) {
    Scheduled run(rank);
    const double initial = run.rate();
    const hooks::LrSchedule schedule(run.plugin, [=](std::int64_t) { return factor; });
    run.plugin.resume(rank.folder);
    EXPECT_EQ(run.rate(), initial * factor);
    run.plugin.save(rank.folder);
  }
  // Format 1 has only the initial rates.
  Scheduled earlier(rank), run(rank);
  earlier.plugin.add_state("lr_schedule",
                           {[] {
                              return StateDict{{{"0", at::tensor(0.25, c10::kDouble)}}};
                            },
                            {},
                            [](const StateDict&) {}});
  const hooks::LrSchedule schedule(run.plugin, [](std::int64_t) { return 0.5; });
  run.plugin.load(earlier.plugin.save(rank.folder / "earlier"));
  EXPECT_EQ(run.rate(), 0.125);
}

RANKS_TEST(Schedules, APlateauIsAgreedAndResumes) {
  const std::vector<double> metrics{5, 4, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3};
  const auto plateau_of = [](torch::optim::Optimizer& optimizer) {
    return Plateau(optimizer, Plateau::min, 0.5, 1, 1e-4, Plateau::rel, 1, {1e-3F});
  };
  const auto plain = make_adam(Net().parameters());
  Plateau stock = plateau_of(*plain);
  const double initial = rate_of(*plain);
  for (std::size_t k = 0; k < metrics.size(); ++k) {
    Scheduled run(rank);
    const hooks::LrSchedule warm_up(run.plugin, ramp);
    hooks::PlateauSchedule plateau(
        run.plugin, plateau_of(k % 2 == 0 ? *run.optimizer : run.plugin.as_optimizer()));
    run.plugin.resume(rank.folder);
    run.train();
    // Rank 0's own metric keeps falling, and rank 2 has none.
    const double offset = rank.number == 0 ? -3.0 * k : k;
    EXPECT_EQ(plateau.step(rank.number == 2 ? NAN : metrics[k] + offset,
                           std::array{1, 3, 0}.at(rank.number)),
              metrics[k]);
    stock.step(static_cast<float>(metrics[k]));
    EXPECT_DOUBLE_EQ(run.rate(), rate_of(*plain) * ramp(run.plugin.updates())) << k;
    EXPECT_THAT(thrown<UsageError>([&] { plateau.step(1, 0); }), mentions("no rank"));
    run.plugin.save(rank.folder);
  }
  EXPECT_LT(rate_of(*plain), initial / 3);
}

RANKS_TEST(Schedules, AWarmUpNeverLiftsASetRateAboveTheFullOne, .sizes = {1}) {
  Scheduled run(rank);
  const double full = run.rate();
  const hooks::LrSchedule schedule(run.plugin,
                                   [](std::int64_t n) { return n < 8 ? ramp(n) : 0.5; });
  run.train();
  run.rate();
  run.optimizer->param_groups()[0].options().set_lr(full);
  run.train(6);
  EXPECT_EQ(run.rate(), full);
  run.train();
  EXPECT_DOUBLE_EQ(run.rate(), full / 2);
}

RANKS_TEST(Schedules, GoOnAfterOneThrowsOrEnds) {
  Scheduled run(rank);
  const double full = run.rate();
  std::optional<hooks::LrSchedule> warm_up(std::in_place, run.plugin, [&](std::int64_t n) {
    if (n == 2 && rank.number == 1) throw UsageError("once");
    return ramp(n);
  });
  const hooks::LrSchedule cut(
      run.plugin, [](std::int64_t n) { return n < 9 ? 1 : 0.25; }, "cut");
  int errors = 0;
  while (run.plugin.steps() < 8) {
    try {
      run.train();
    } catch (const Error&) {
      ASSERT_EQ(++errors, 1);
    }
  }
  EXPECT_EQ(run.rate(), full);
  warm_up.reset();
  run.train();
  EXPECT_EQ(run.rate(), full / 4);
}

}  // namespace
}  // namespace lockstep::test
