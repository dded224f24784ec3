// Seeded random programs with shares, each on the test's ranks and on one. LOCKSTEP_TEST_PROGRAMS
// and LOCKSTEP_TEST_SEED mean what they do in tests/plugin.

#include <lockstep/plugin/saved.h>

#include "shares/noisy.h"
#include "support/dice.h"

namespace lockstep::test {
namespace {

constexpr int kSteps = 5;

struct Program {
  Program(int of_seed, int shares) : seed(of_seed) {
    Dice dice{seed};
    options.shares = shares;
    options.opt_level = static_cast<OptLevel>(dice.below(4));
    const bool fp16 = dice.one_in(2) && options.opt_level != OptLevel::O3;
    options.half_dtype = fp16 ? c10::kHalf : c10::kBFloat16;
    if (fp16) options.loss_scale = {.initial = 1 << 14, .growth_factor = 8, .growth_interval = 2};
    if (dice.one_in(2)) options.max_grad_norm = 0.1;
    options.summed_loss = dice.one_in(8);
    options.compact_masters = options.opt_level == OptLevel::O2 && !fp16 && dice.one_in(2);
    options.distributed.report_unused_at = 0;
    rule = dice.below(options.compact_masters ? 3 : 4);
    options.compact_moments = rule != 3 && dice.one_in(4);
    batch_size = 1 + dice.below(3 * shares);
    items = batch_size + 1 + dice.below(2 * batch_size);
    counts_samples = dice.one_in(3);
    has_scopes = options.opt_level != OptLevel::O0 || dice.one_in(2);
    finalizes = dice.one_in(5);
    resume_at = 1 + dice.below(3 * kSteps);
  }

  std::unique_ptr<torch::optim::Optimizer> optimizer(const Net& net) const {
    const auto sgd = torch::optim::SGDOptions(0.1).momentum(0.9);
    if (rule == 0) return std::make_unique<torch::optim::AdamW>(net.parameters(), 0.01);
    if (rule == 1) return std::make_unique<optim::Lamb>(net.parameters(), 0.01);
    if (rule == 2) return std::make_unique<torch::optim::SGD>(net.parameters(), sgd);
    return std::make_unique<Unfused<torch::optim::SGD>>(net.parameters(), sgd);
  }

  /// What may differ between two runs without changing a bit.
  PluginOptions options_for(const World& world, int life) const {
    Dice dice{seed, world.size(), life};
    PluginOptions own = options;
    own.shard_optimizer = rule != 3 && dice.one_in(2);
    own.shard_gradients = own.shard_optimizer && !finalizes && dice.one_in(2);
    own.distributed.bucket_bytes = std::array{200, 30'000, 1 << 20}.at(dice.below(3));
    return own;
  }

  /// A share's items decide what it does.
  void work(Plugin& plugin, Noisy& net, const std::vector<int>& share,
            hooks::MetricsLog& log) const {
    Dice dice{seed, share[0], static_cast<int>(plugin.steps())};
    if (dice.one_in(12)) return;
    const auto samples = counts_samples ? std::optional(std::ssize(share)) : std::nullopt;
    const at::Tensor gain = 1 + at::rand({}, test_device());
    for (int pass = dice.one_in(4) ? 0 : 1; pass < 2; ++pass) {
      const auto forward = [&, short_cut = dice.one_in(3)] {
        return net.forward(share, short_cut);
      };
      const auto whole = [&] { return dice.one_in(4) ? recompute(forward) : forward(); };
      at::Tensor loss = (has_scopes ? plugin.forward(whole) : whole()) * gain;
      if (dice.one_in(60)) loss = loss * NAN;
      plugin.backward(loss, {.samples = samples});
      log.record("loss", loss.detach(), std::ssize(share));
    }
    if (dice.one_in(20)) net.zero_grad();
  }

  int seed;
  PluginOptions options;
  int rule, batch_size, items, resume_at;
  bool counts_samples, has_scopes, finalizes;
};

struct Result {
  std::vector<std::string> lines;
  /// Weights, buffers, the optimizer's state, the loss scale and the host's next random number.
  at::Tensor values;
};

/// Trains to step `end`, from a checkpoint if there is one.
void train(const World& world, const Program& program, int life, int end,
           const std::filesystem::path& root, Result& result) {
  torch::manual_seed(program.seed + life);
  Noisy net;
  const auto optimizer = program.optimizer(net);
  Plugin plugin(world, net, *optimizer, program.options_for(world, life));
  net.input_type = plugin.cast_input(batch(0, 0)).scalar_type();
  samplers::DistributedSampler sampler({.dataset_size = program.items,
                                        .global_batch_size = program.batch_size,
                                        .rank = world.rank(),
                                        .world_size = world.size()});
  const auto loader = torch::data::make_data_loader(
      Numbers(), sampler, torch::data::DataLoaderOptions().workers(program.seed % 2));
  plugin.add_sampler(sampler);
  hooks::MetricsLog log(plugin, {"loss"},
                        [&](const std::string& line) { result.lines.push_back(line); });
  if (life > 0) plugin.load(root);
  while (plugin.steps() < end) {
    for (auto& batch : sampler.batches(*loader)) {
      if (batch.data) program.work(plugin, net, *batch.data, log);
      if (program.finalizes && plugin.finalize_gradients() && net.table.grad().defined())
        net.table.grad().mul_(3);
      if (!plugin.step().accumulating() && plugin.steps() == end) break;
    }
  }
  log.flush();
  if (end < kSteps) return void(plugin.save(root));

  std::vector<at::Tensor> values{at::scalar_tensor(plugin.loss_scale()),
                                 at::rand({1}, test_device())};
  plugin.detach();
  for (const at::Tensor& buffer : net.buffers()) values.push_back(buffer);
  // One more step shows the optimizer's state.
  for (const at::Tensor& parameter : net.parameters()) {
    values.push_back(parameter.clone());
    parameter.mutable_grad() = at::ones_like(parameter);
  }
  optimizer->step();
  for (const at::Tensor& parameter : net.parameters()) values.push_back(parameter);
  result.values = joined(values).view(c10::kLong);
}

/// A resume goes from one rank to all.
void expect_same_bits(Rank& rank, const Program& program) {
  SCOPED_TRACE(c10::str("seed ", program.seed));
  const World& world = rank.world();
  const auto root = rank.folder / std::to_string(program.seed);
  const bool resumes = program.resume_at < kSteps;
  Result one, all;
  world.on_main([&] {
    train(alone(world), program, 0, kSteps, root, one);
    if (resumes) train(alone(world), program, 0, program.resume_at, root, all);
  });
  train(world, program, resumes ? 1 : 0, kSteps, root, all);
  expect_replicas_equal(world, {all.values.view(c10::kDouble)});
  if (!world.is_main()) return;
  EXPECT_EQ(all.lines, one.lines);
  EXPECT_EQ(all.lines.size(), kSteps);
  EXPECT_TRUE(all.values.equal(one.values));
}

RANKS_TEST(SameBits, EightSharesOnUpToEightRanks, .sizes = {2, 3, 4, 5, 6, 7, 8}) {
  for (int seed = 0; seed < 4; ++seed) expect_same_bits(rank, Program(seed, 8));
}

RANKS_TEST(SameBits, RandomPrograms, .sizes = {2, 3, 4},
           .deadline_seconds = 180 + 4.0 * setting("LOCKSTEP_TEST_PROGRAMS", 0)) {
  const int count = setting("LOCKSTEP_TEST_PROGRAMS", test_device().is_cpu() ? 25 : 4);
  const int first = setting("LOCKSTEP_TEST_SEED", 10) + (rank.size - 2) * count;
  for (int seed = first; seed < first + count; ++seed)
    expect_same_bits(rank, Program(seed, 1 + seed % 8));
}

}  // namespace
}  // namespace lockstep::test
