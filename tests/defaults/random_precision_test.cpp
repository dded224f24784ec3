// Seeded random programs in mixed precision, against stock autocast with masters made by hand.
// LOCKSTEP_TEST_PROGRAMS and LOCKSTEP_TEST_SEED mean what they do in tests/plugin.
//
// One master that rounds the other way would set two runs apart for good, and only a loose bound
// would then hold. So the oracle takes over the weights after it has checked each step.

#include <lockstep/core/detail/libtorch.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>

#include "defaults/twins.h"
#include "support/dice.h"

namespace lockstep::test {
namespace {

constexpr int kSteps = 6;
constexpr double kDecay = 0.75;
constexpr double kClamp = 0.05;

struct Program {
  Program(int of_seed, int of_ranks) : seed(of_seed), ranks(of_ranks) {
    Dice dice{seed};
    options.opt_level =
        std::array{OptLevel::O0, OptLevel::O1, OptLevel::O2, OptLevel::O2}.at(dice.below(4));
    if (options.opt_level != OptLevel::O0)
      options.half_dtype = dice.one_in(2) ? c10::kHalf : c10::kBFloat16;
    const bool scales = options.half_dtype == c10::kHalf || dice.one_in(4);
    options.loss_scale = !scales          ? LossScale::fixed(1)
                         : dice.one_in(3) ? LossScale::fixed(512)
                                          : LossScale{.initial = 512, .growth_interval = 2};
    options.fp32_gradients = options.opt_level == OptLevel::O2 && dice.one_in(2);
    if (dice.one_in(3)) options.max_grad_norm = 0.2;
    options.accumulation_steps = dice.one_in(3) ? 2 + dice.below(2) : 1;
    options.distributed.bucket_bytes = dice.one_in(2) ? 100 : 1 << 20;
    options.distributed.overlap = !dice.one_in(6);
    rule = dice.below(4);
    counts_samples = dice.one_in(4);
    clamps = dice.one_in(4);
    averages = dice.one_in(3);
    writes = dice.one_in(2);
    overflow_at = dice.below(2 * kSteps);
    resume_at = dice.below(4 * kSteps);
  }

  std::unique_ptr<torch::optim::Optimizer> optimizer(const Net& net) const {
    namespace optim = torch::optim;
    const auto all = net.parameters();
    const auto sgd = optim::SGDOptions(0.2).momentum(0.5).weight_decay(0.01);
    // With a small eps, these would blow the rounding of a tiny gradient up to a whole update.
    if (rule == 0) return std::make_unique<optim::AdamW>(all, optim::AdamWOptions(0.05).eps(0.1));
    if (rule == 1)
      return std::make_unique<optim::Adagrad>(
          all, optim::AdagradOptions(0.1).initial_accumulator_value(0.1));
    if (rule == 2) return std::make_unique<optim::SGD>(all, sgd);
    return std::make_unique<Unfused<optim::SGD>>(all, sgd);
  }

  at::Tensor data(int rank, int step, int micro) const {
    Dice dice{seed, rank, step, micro};
    const at::Tensor x =
        batch(rank, step, micro + 4 * (seed % 200), counts_samples ? 1 + dice.below(5) : 4);
    return step == overflow_at && rank == seed % ranks && micro == 0 ? x * NAN : x;
  }

  /// All are too small for a half weight.
  void write(const Net& net, int step) const {
    const c10::AutoGradMode no_grad(false);
    Dice dice{seed, step, -1};
    const at::Tensor weight = net.parameters().at(dice.below(6));
    const int kind = writes ? dice.below(5) : -1;
    if (kind == 0) weight.mul_(0.999);
    if (kind == 1) weight.data().add_(seeded(weight.sizes(), step), 1e-4);
    if (kind == 2) weight.select(0, 1).sub_(1e-4);
    if (kind == 3) weight.set_data(weight.detach() * 1.001);
  }

  /// How far a gradient may be off, relative to the sum of its terms' sizes.
  double tolerance() const {
    const bool half_sums = !options.fp32_gradients && options.accumulation_steps == 1;
    const bool rounds =
        counts_samples || (options.opt_level == OptLevel::O2 && (half_sums || clamps));
    return !options.half_dtype || !rounds ? 0 : options.half_dtype == c10::kHalf ? 0x1p-9 : 0x1p-6;
  }

  int seed, ranks;
  PluginOptions options;
  int rule;
  bool counts_samples, clamps, averages, writes;
  int overflow_at, resume_at;
};

class Oracle {
 public:
  explicit Oracle(const Program& program)
      : masters(3, program.seed),
        scale(program.options.loss_scale->initial),
        program_(program),
        optimizer_(program.optimizer(masters)) {}

  /// Returns whether it was applied.
  bool step(int step) {
    const auto parameters = masters.parameters();
    masters.zero_grad();
    double count = 0, sizes = 0;
    for (int share = 0; share < program_.ranks * program_.options.accumulation_steps; ++share) {
      const at::Tensor x = program_.data(share % program_.ranks, step, share / program_.ranks);
      const auto gradients = gradients_on(x);
      const auto weight = static_cast<double>(x.size(0));
      for (std::size_t k = 0; k < parameters.size(); ++k) {
        at::Tensor& sum = parameters[k].mutable_grad();
        sum = sum.defined() ? sum + weight * gradients[k] : weight * gradients[k];
      }
      count += weight;
      sizes += weight * joined(gradients).norm().item<double>();
    }
    const auto norm = joined(grads_of(parameters)).norm().item<double>() / count;
    const bool applies = std::isfinite(norm);
    if (program_.options.loss_scale->dynamic) {
      clean_steps_ = applies ? (clean_steps_ + 1) % 2 : 0;
      scale *= !applies ? 0.5 : clean_steps_ == 0 ? 2 : 1;
    }
    if (!applies) return false;
    const double clip =
        std::min(1.0, program_.options.max_grad_norm.value_or(INFINITY) / (norm + 1e-6));
    for (const at::Tensor& parameter : parameters) parameter.grad().mul_(clip / count);
    cancellation = std::max(cancellation, sizes / count / norm);
    optimizer_->step();
    return true;
  }

  Net masters;
  double scale;
  double cancellation = 1;

 private:
  std::vector<at::Tensor> gradients_on(const at::Tensor& x) const {
    const PluginOptions& options = program_.options;
    Net net;
    const auto own = net.parameters();
    for (std::size_t k = 0; k < own.size(); ++k)
      own[k].detach().copy_(masters.parameters()[k].detach());
    if (options.opt_level == OptLevel::O2) net.to(*options.half_dtype);
    const auto device = test_device().type();
    at::autocast::set_autocast_dtype(device, options.half_dtype.value_or(c10::kHalf));
    at::autocast::set_autocast_enabled(device, options.half_dtype.has_value());
    const at::Tensor loss = net.loss(x);
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::clear_cache();
    (loss * scale).backward();
    std::vector<at::Tensor> gradients = grads_of(own);
    for (at::Tensor& gradient : gradients) gradient = gradient.to(c10::kFloat) / scale;
    if (program_.clamps) gradients[2] = gradients[2].clamp(-kClamp, kClamp);
    return gradients;
  }

  const Program& program_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  int clean_steps_ = 0;
};

struct Trainer {
  Trainer(const World& world, const Program& program, int life)
      : net(3, program.seed + life), optimizer(program.optimizer(net)) {
    PluginOptions options = program.options;
    options.shard_optimizer = program.rule != 3 && Dice{program.seed, life, -2}.one_in(2);
    options.shard_gradients = options.shard_optimizer && Dice{program.seed, life, -3}.one_in(2);
    plugin.emplace(world, net, *optimizer, options);
    if (program.writes) plugin->unshard_masters();
    if (program.averages) average.emplace(*plugin, kDecay);
    if (program.clamps)
      net.weights[1].register_hook(
          [](const at::Tensor& grad) { return grad.clamp(-kClamp, kClamp); });
  }

  Net net;
  std::unique_ptr<torch::optim::Optimizer> optimizer;
  std::optional<Plugin> plugin;
  std::optional<hooks::WeightAverage> average;
};

std::vector<at::Tensor> in_order(const StateDict& weights, const Net& like) {
  std::vector<at::Tensor> all;
  for (const auto& named : like.named_parameters()) all.push_back(weights.tensors.at(named.key()));
  return all;
}

void run(Rank& rank, const Program& program) {
  Oracle oracle(program);
  std::optional<Trainer> trainer(std::in_place, rank.world(), program, 0);
  at::Tensor average;
  for (int step = 0; step < kSteps; ++step) {
    SCOPED_TRACE(c10::str("step ", step));
    if (step == program.resume_at) {
      const auto saved = trainer->plugin->save(rank.folder / std::to_string(program.seed));
      trainer.emplace(rank.world(), program, 1);
      trainer->plugin->load(saved);
    }
    Plugin& plugin = *trainer->plugin;
    program.write(trainer->net, step);
    program.write(oracle.masters, step);
    const at::Tensor before = joined(oracle.masters.parameters());
    ASSERT_TRUE(joined(in_order(plugin.weights(), oracle.masters)).equal(before));

    const auto loss = [&](const at::Tensor& x) { return trainer->net.loss(x); };
    bool applied = false;
    for (int micro = 0; micro < program.options.accumulation_steps; ++micro) {
      const at::Tensor x = program.data(rank.number, step, micro);
      plugin.backward(
          plugin.forward([&] { return program.seed % 3 == 0 ? recompute(loss, x) : loss(x); }),
          {.samples = program.counts_samples ? std::optional(x.size(0)) : std::nullopt});
      applied = plugin.step().applied();
    }
    ASSERT_EQ(applied, oracle.step(step));
    ASSERT_EQ(plugin.loss_scale(), oracle.scale);
    const auto weights = in_order(plugin.weights(), oracle.masters);
    const at::Tensor after = joined(weights);
    ASSERT_LE(relative_error(after - before, joined(oracle.masters.parameters()) - before),
              1e-4 + program.tolerance() * oracle.cancellation);
    for (std::size_t k = 0; k < weights.size(); ++k)
      oracle.masters.parameters()[k].detach().copy_(weights[k]);
    if (applied) average = average.defined() ? average.lerp(after, 1 - kDecay) : after;
  }
  if (program.averages) {
    EXPECT_LE(
        relative_error(joined(in_order(trainer->average->weights(), oracle.masters)), average),
        1e-6);
  }
  expect_replicas_equal(rank.world(), oracle.masters.parameters());
}

RANKS_TEST(RandomPrecision, EqualsStockAutocastWithMasters, .sizes = {2, 3},
           .deadline_seconds = 180 + 2.0 * setting("LOCKSTEP_TEST_PROGRAMS", 0)) {
  const int count = setting("LOCKSTEP_TEST_PROGRAMS", 60);
  const int first = setting("LOCKSTEP_TEST_SEED", 0) + (rank.size - 2) * count;
  for (int seed = first; seed < first + count; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    run(rank, Program(seed, rank.size));
  }
}

}  // namespace
}  // namespace lockstep::test
