// A survivor saves the last completed step. LOCKSTEP_SOAK_KILLS sets the length of the soak.

#include <lockstep/checkpoint/detail/checkpoint_files.h>
#include <lockstep/plugin/safetensors.h>
#include <lockstep/plugin/saved.h>
#include <torch/cuda.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/schedulers/step_lr.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "plugin/trained.h"
#include "support/gpu.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

struct Items : torch::data::datasets::Dataset<Items, std::size_t> {
  std::size_t get(std::size_t item) override { return item; }
  std::optional<std::size_t> size() const override { return 47; }
};

struct Model : Net {
  Model() : Net(2) { to(test_device()); }
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(kWidth));
};

/// Has every kind of state that moves: buffers, a scale that overflows, schedules, an average, a
/// position, sample counts, and a number of the host's own.
struct Job {
  Job(const World& of, fs::path folder, bool sharded = false)
      : world(of),
        root(std::move(folder)),
        plugin(world, net, *optimizer,
               {.opt_level = OptLevel::O2,
                .half_dtype = at::kHalf,
                .loss_scale = LossScale{.initial = 4096, .growth_factor = 8, .growth_interval = 3},
                .shard_optimizer = sharded}) {
    plugin.add_scheduler(decay);
    plugin.add_sampler(sampler);
    plugin.add_state(
        "host", {.save =
                     [this] {
                       return StateDict{{{"loops", loops}}};
                     },
                 .load = [this](const StateDict& state) { loops.copy_(state.tensors.at("loops")); },
                 .rescue = Rescue::noted});
    plugin.resume(root);
    plugin.rescue_to(root);
  }

  void train(std::int64_t last, const std::function<void()>& after_forward = {}) {
    while (plugin.steps() < last) {
      for (auto& batch : sampler.batches(*loader)) {
        std::vector<at::Tensor> rows;
        for (const std::size_t item : batch.data.value()) rows.push_back(seeded({kWidth}, item));
        const at::Tensor loss = plugin.forward([&] {
          return (net.layer(1, net.norm(net.layer(0, at::stack(rows)))).to(at::kFloat) - 1)
              .square()
              .mean();
        });
        loops += 100;
        if (after_forward) after_forward();
        plugin.backward(loss, {.samples = batch.samples});
        metrics.record("loss", loss);
        plugin.step();
        completed = plugin.steps();
        if (completed % 7 == 0) plugin.save(root, {.background = completed % 2 == 0});
        if (completed == last) break;
      }
    }
  }

  World world;
  fs::path root;
  Model net;
  OptimizerPtr optimizer = make_adam(net.parameters());
  torch::optim::StepLR decay{*optimizer, 2, 0.999};
  samplers::DistributedSampler sampler{{.dataset_size = 47,
                                        .global_batch_size = 10,
                                        .rank = world.rank(),
                                        .world_size = world.size()}};
  std::unique_ptr<torch::data::StatelessDataLoader<Items, samplers::DistributedSampler>> loader =
      torch::data::make_data_loader(Items(), sampler, torch::data::DataLoaderOptions());
  Plugin plugin;
  hooks::LrSchedule warm_up{plugin, [](std::int64_t n) { return (1.0 + n) / (9.0 + n); }};
  hooks::WeightAverage average{plugin, 0.9};
  hooks::MetricsLog metrics{plugin, {"loss"}, [](const std::string&) {}, Timing::late};
  at::Tensor loops = at::zeros({});
  std::int64_t completed = 0;
};

std::int64_t newest_step(const fs::path& root) {
  const auto saved = list_saved(root);
  return saved.empty() ? 0
                       : detail::read_checkpoint(saved[0]).tensors.at("steps").item<std::int64_t>();
}

/// All but the generators, which these processes do not seed.
void expect_same_state(const fs::path& one, const fs::path& other) {
  StateDict state = detail::read_checkpoint(one);
  const StateDict expected = detail::read_checkpoint(other);
  state.values.erase(detail::kRescuer);
  EXPECT_EQ(state.values, expected.values);
  for (const auto& [name, tensor] : expected.tensors) {
    if (!name.starts_with("random/")) EXPECT_TRUE(state.tensors.at(name).equal(tensor)) << name;
  }
}

/// Collective. What a regular save of that step holds.
fs::path undisturbed(Rank& rank, std::int64_t step, bool closes_epoch = false) {
  Job job(rank.world(), rank.folder / "whole");
  job.train(step);
  if (closes_epoch) job.sampler.set_epoch(job.sampler.epoch());
  return job.plugin.save(job.root);
}

/// Collective. A GPU would abort the last step if a rank were lost before it had got that far.
void complete_step(const World& world) {
  if (world.device().is_cuda()) torch::cuda::synchronize(world.device().index());
  world.barrier();
}

/// Rank 0 dies in the forward of step 6.
void lose_rank_0(Rank& rank, Job& job, const std::function<void()>& on_survivors = {}) {
  job.train(5);
  complete_step(job.world);
  EXPECT_THROW(job.train(9,
                         [&] {
                           if (rank.number == 0) rank.die(SIGKILL);
                           if (on_survivors) on_survivors();
                         }),
               RankLostError);
}

RANKS_TEST(Rescue, HoldsWhatASaveOfTheLastStepWould) {
  const fs::path expected = undisturbed(rank, 5, /*closes_epoch=*/true);
  Job job(rank.world(), rank.folder / "run");
  lose_rank_0(rank, job);
  ASSERT_EQ(newest_step(job.root), 5) << rank.log();
  expect_same_state(list_saved(job.root)[0], expected);

  WorldOptions alone{.device = test_device()};
  EXPECT_EQ(Job(World(alone), job.root).plugin.steps(), 5);
}

RANKS_TEST(Rescue, KeepsTheMetadata, .sizes = {2}) {
  Job job(rank.world(), rank.folder / "run");
  job.plugin.set_metadata({{"rate", "24000"}});
  lose_rank_0(rank, job);
  EXPECT_EQ(read_safetensors(list_saved(job.root).at(0) / "model.safetensors").values.at("rate"),
            "24000");
}

RANKS_TEST(Rescue, InsideAnAverageStoresTheTrainedWeights, .sizes = {2}) {
  const fs::path expected = undisturbed(rank, 5);
  Job job(rank.world(), rank.folder / "run");
  job.train(5);
  const Scope averaged = job.average.swap_in();
  complete_step(job.world);
  if (rank.number == 0) rank.die(SIGKILL);
  EXPECT_THROW(job.world.barrier(), RankLostError);
  expect_same_state(list_saved(job.root).at(0), expected);
}

RANKS_TEST(Rescue, FollowsAnotherRanksExceptionAndDisplacesNoRegularSave, .sizes = {3}) {
  Job job(rank.world(), rank.folder);
  for (const int step : {8, 10}) {
    job.train(step);
    const auto fail = [] { throw UsageError("out of tea"); };
    const at::Tensor loss = job.plugin.forward([&] { return job.net.loss(batch(0, 0)); });
    EXPECT_THROW(job.plugin.backward(rank.number == 0 ? during_backward(loss, fail) : loss), Error);
    job.world.barrier();
    EXPECT_THAT(list_saved(job.root), testing::ElementsAre(detail::checkpoint_path(job.root, step),
                                                           job.root / "step-00000007"));
    job.world.barrier();
  }
  job.train(11);
  job.plugin.save(job.root, {.keep_last = 2});
  EXPECT_THAT(list_saved(job.root),
              testing::ElementsAre(job.root / "step-00000011", job.root / "step-00000007"));
}

RANKS_TEST(Rescue, PassesOverAWriterThatFreezes, .sizes = {3}, .deadline_seconds = 60) {
  Job job(rank.world(), rank.folder / "run");
  bool is_lost = false;
  const auto save = [&] {
    if (rank.number != 1 || !is_lost) return StateDict();
    std::ofstream(rank.folder / "frozen").flush();
    rank.die(SIGSTOP);
  };
  job.plugin.add_state("late", {save, {}, [](const StateDict&) {}, Rescue::live});
  lose_rank_0(rank, job, [&] {
    is_lost = true;
    while (rank.number == 2 && !fs::exists(rank.folder / "frozen"))
      std::this_thread::sleep_for(Seconds(0.01));
  });
  EXPECT_EQ(newest_step(job.root), 5) << rank.log();
}

void expect_nothing_written(const Rank& rank, const fs::path& root, const char* reason) {
  EXPECT_EQ(newest_step(root), 0);
  EXPECT_THAT(rank.log(), mentions("the last periodic save serves", reason));
}

RANKS_TEST(Rescue, SaysThatShardedStateCannotBe, .sizes = {2}) {
  Job job(rank.world(), rank.folder, true);
  lose_rank_0(rank, job);
  expect_nothing_written(rank, job.root, "sharded");
}

RANKS_TEST(Rescue, SaysThatItDoesNotSeeTheFolder, .sizes = {2}) {
  Job job(rank.world(), rank.folder / std::to_string(rank.number));
  lose_rank_0(rank, job);
  expect_nothing_written(rank, job.root, "does not see");
}

RANKS_TEST(Rescue, DistrustsAnInterruptedHook, .sizes = {2}) {
  Job job(rank.world(), rank.folder);
  job.plugin.on_step([&](const StepResult& result) {
    job.world.barrier();
    if (result.step() == 3 && rank.number == 0) rank.die(SIGKILL);
    job.world.barrier();
  });
  EXPECT_THROW(job.train(5), RankLostError);
  expect_nothing_written(rank, job.root, "a hook was interrupted");
}

RANKS_TEST(Rescue, DistrustsWeightsThatTheHostHasMoved, .sizes = {2}) {
  Trained run(rank);
  run.plugin.rescue_to(rank.folder);
  run.train(2);
  run.plugin.backward(run.loss());
  // As a sharpness-aware method does, before its second backward.
  run.net.weights[0].detach().add_(0.1);
  complete_step(rank.world());
  if (rank.number == 0) rank.die(SIGKILL);
  EXPECT_THROW(run.plugin.backward(run.loss()), RankLostError);
  expect_nothing_written(rank, rank.folder, "has written to the weights");
}

RANKS_TEST(Rescue, DistrustsNoiseThatTheHostWillTakeOutAgain, .sizes = {2}) {
  Trained run(rank);
  run.plugin.rescue_to(rank.folder);
  const auto step = [&](bool dies) {
    run.net.weights[0].detach().add_(0.1);
    if (dies) rank.die(SIGKILL);
    run.plugin.backward(run.loss());
    run.net.weights[0].detach().sub_(0.1);
    run.plugin.step();
  };
  step(false);
  complete_step(rank.world());
  EXPECT_THROW(step(rank.number == 0), RankLostError);
  expect_nothing_written(rank, rank.folder, "has written to the weights");
}

/// Rank 0 dies in the third round of a critic and a generator.
void lose_in_a_pair(Rank& rank, bool critic_is_ahead) {
  Trained generator(rank), critic(rank);
  generator.plugin.add_plugin(critic.plugin, "critic");
  generator.plugin.rescue_to(rank.folder);
  for (int round = 0; round < 2; ++round) {
    critic.train();
    generator.train();
  }
  critic.train(critic_is_ahead ? 1 : 0);
  complete_step(rank.world());
  if (rank.number == 0) rank.die(SIGKILL);
  EXPECT_THROW(critic.train(), RankLostError);
}

RANKS_TEST(Rescue, HoldsTwoPluginsOfOneMoment, .sizes = {2}) {
  lose_in_a_pair(rank, false);
  EXPECT_EQ(
      read_saved_state(list_saved(rank.folder).at(0), "critic").tensors.at("steps").item<int>(), 2);
}

RANKS_TEST(Rescue, DistrustsACriticThatIsAhead, .sizes = {2}) {
  lose_in_a_pair(rank, true);
  expect_nothing_written(rank, rank.folder, "no step has been completed since");
}

RANKS_TEST(Rescue, RefusesStateThatHasNotDeclaredItself, .sizes = {2}) {
  Trained run(rank);
  const StateHooks hooks{[] { return StateDict(); }, {}, [](const StateDict&) {}};
  const HookHandle handle = run.plugin.add_state("mine", hooks);
  EXPECT_THAT(thrown<UsageError>([&] { run.plugin.rescue_to(rank.folder); }),
              mentions("'mine'", "Rescue::noted"));
  handle.remove();
  run.plugin.rescue_to(rank.folder);
  EXPECT_THROW(run.plugin.add_state("mine", hooks), UsageError);
}

// The soak. Each start of the ranks is one job for them, and a file says what it is to do.

fs::path soak_folder(pid_t test) {
  return fs::temp_directory_path() / ("lockstep-soak-" + std::to_string(test));
}

void train_until_a_fault(Rank& rank) {
  const fs::path folder = soak_folder(getppid());
  int victim = 0, signal = 0, steps = 0;
  double share = 0;
  std::ifstream(folder / "plan") >> victim >> signal >> steps >> share;
  // The survivors of rank 0 notice one after the other.
  if (signal == SIGSTOP) rank.options.limits.heartbeat = Seconds(3 + 0.3 * rank.number);
  Job job(rank.world(), folder / "run");
  const std::int64_t first = job.completed = job.plugin.steps();
  try {
    const auto start = std::chrono::steady_clock::now();
    job.train(first + steps);
    const Seconds delay = (std::chrono::steady_clock::now() - start) * share;
    if (rank.number == victim) {
      std::thread([&rank, delay, signal] {
        std::this_thread::sleep_for(delay);
        rank.die(signal);
      }).detach();
    }
    // On a GPU the victim's device is behind its host, so that transfers are left pending.
    job.train(INT64_MAX,
              [&] { occupy_stream(rank.number == victim ? delay / steps : Seconds(0)); });
  } catch (const RankLostError&) {
    // A GPU may have aborted the last step after it returned. The victim may have completed one
    // more.
    EXPECT_GE(job.plugin.steps(), job.completed - (test_device().is_cuda() ? 1 : 0));
    EXPECT_GE(newest_step(job.root), std::min(job.completed, job.plugin.steps())) << rank.log();
  }
}

void finish_and_compare(Rank& rank) {
  Job job(rank.world(), soak_folder(getppid()) / "run");
  const std::int64_t last = job.plugin.steps() + 3;
  job.train(last);
  const fs::path disturbed = job.plugin.save(job.root);
  expect_same_state(disturbed, undisturbed(rank, last));
}

[[maybe_unused]] const bool kRegistered =
    register_body("soak", train_until_a_fault) && register_body("compare", finish_and_compare);

TEST(Rescue, KillsAndFreezesAtRandomMomentsLoseAtMostAStep) {
  const char* wanted = std::getenv("LOCKSTEP_SOAK_KILLS");
  const int kills = wanted != nullptr ? std::stoi(wanted) : 6;
  const int freezes = std::max(kills / 10, 1);
  const fs::path folder = soak_folder(getpid());
  fs::create_directory(folder);
  std::mt19937 random(kills);
  for (int fault = 0; fault < kills + freezes && !HasFailure(); ++fault) {
    SCOPED_TRACE(fault);
    std::ofstream(folder / "plan")
        << random() % 3 << ' ' << (fault < kills ? SIGKILL : SIGSTOP) << ' ' << 1 + random() % 3
        << ' ' << std::uniform_real_distribution(0.0, 1.5)(random);
    run_on_ranks("soak", {.sizes = {3}});
  }
  run_on_ranks("compare", {.sizes = {3}, .deadline_seconds = 180.0 + 2 * kills});
  fs::remove_all(folder);
}

}  // namespace
}  // namespace lockstep::test
