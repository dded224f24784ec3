// Seeded random training programs against the one-process oracle. LOCKSTEP_TEST_PROGRAMS sets how
// many run for each number of ranks, and LOCKSTEP_TEST_SEED the first seed.

#include <thread>

#include "plugin/scenario.h"
#include "support/dice.h"

namespace lockstep::test {
namespace {

struct Program {
  explicit Program(int of_seed) : seed(of_seed) {
    Dice dice{seed};
    layers = 2 + dice.below(5);
    counts_samples = dice.one_in(3);
    rank_dependent = !dice.one_in(4);
    joins = dice.one_in(5);
    rule = dice.below(3);
    front = kFronts[dice.below(3)];
    using Point = Events::Point;
    failure = dice.one_in(2) ? Point::none : static_cast<Point>(1 + dice.below(5));
    // What a failed rank has missed, it takes from one that is sound and has not joined.
    if (failure == Point::optimizer && (joins || front == Front::sharded_plugin))
      failure = Point::none;
    shrinks = front != Front::ddp && !(joins && failure == Point::on_update) && dice.one_in(3);
    if (front != Front::ddp && failure != Point::optimizer && failure != Point::on_gradients &&
        Dice{seed, -7}.one_in(2))
      front = Front::sharded_gradients;
  }

  at::Tensor forward(const Turn& t, Dice& dice, at::Tensor x, int depth) const {
    for (int length = 1 + dice.below(3); length > 0; --length) {
      const int choice = dice.below(8);
      if (choice == 0 && depth < 2) {
        const Dice inner{dice.below(1 << 30)};
        const auto piece = [=, this, &t](const at::Tensor& y) {
          Dice replay = inner;
          return forward(t, replay, y, depth + 1);
        };
        const bool by_lockstep = t.world != nullptr && Dice{seed, depth, -8}.one_in(2);
        x = by_lockstep ? recompute(piece, x) : recomputed(piece, x);
      } else if (choice == 1) {
        const auto delay =
            std::chrono::microseconds(dice.below(1500) * (t.world != nullptr ? 1 : 0));
        x = during_backward(x, [delay] { std::this_thread::sleep_for(delay); });
      }
      const at::Tensor y = t.net.layer(dice.below(layers), x);
      x = choice == 2 ? x + y : y;
    }
    return x;
  }

  void backward_passes(const Turn& t, Dice& dice, int first_part) const {
    // No pass at all is a skipped batch.
    const int passes = dice.one_in(6) ? 0 : 1 + dice.below(5) / 2;
    for (int pass = 0; pass < passes; ++pass) {
      const std::int64_t rows = counts_samples ? dice.below(6) : 4;
      // The first layer's bias is never frozen, so there is always a gradient.
      const at::Tensor x = t.net.layer(0, t.data(first_part + pass, rows));
      const at::Tensor loss = forward(t, dice, x, 0).square().mean();
      const auto samples = counts_samples ? std::optional(rows) : std::nullopt;
      if (dice.one_in(8)) t.backward(t.net.loss(t.data(0, 0)), {.samples = 0});
      if (dice.one_in(5))
        t.backward(loss, {.samples = samples, .retain_graph = true, .sync = dice.one_in(2)});
      if (!counts_samples && dice.one_in(5)) {
        loss.backward();
      } else {
        t.backward(loss, {.samples = samples, .sync = !dice.one_in(4)});
      }
    }
  }

  void work(const Turn& t) const {
    Dice common{seed, t.step, t.micro_batch, -1};
    Dice own{seed, t.step, t.micro_batch, rank_dependent ? t.rank : 0, -2};
    if (common.one_in(3)) t.optimizer.zero_grad(common.one_in(2));
    backward_passes(t, own, 0);
    if (common.one_in(3) && t.world != nullptr) EXPECT_EQ(t.world->mean(3.0, 1 + t.rank), 3.0);
    if (common.one_in(4)) backward_passes(t, own, 8);
  }

  OptimizerPtr optimizer(const Net& net) const {
    if (failure == Events::Point::optimizer) {
      return std::make_unique<Tripped<torch::optim::SGD>>(
          net.parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
    }
    if (rule == 0) return make_adam(net.parameters());
    if (rule == 1) {
      return std::make_unique<torch::optim::AdamW>(
          net.parameters(), torch::optim::AdamWOptions(1e-2).eps(1e-3).amsgrad(true));
    }
    return std::make_unique<torch::optim::SGD>(
        net.parameters(),
        torch::optim::SGDOptions(0.1).momentum(0.9).dampening(0.1).weight_decay(0.01));
  }

  void freeze(const Net& net, int step) const {
    Dice dice{seed, step, -3};
    for (const auto& weight : net.weights) weight.requires_grad_(!dice.one_in(5));
  }

  Scenario scenario() const {
    Dice dice{seed, -4};
    Scenario result{
        .net =
            [this] {
              auto net = std::make_shared<Net>(layers, seed);
              freeze(*net, 0);
              return net;
            },
        .optimizer = [this](Net& net) { return optimizer(net); },
        .prepare = [this](Net& net, torch::optim::Optimizer&, int step) { freeze(net, step); },
        .work = [this](const Turn& t) { work(t); },
        .steps = 3,
        .accumulation_steps = dice.one_in(4) ? 2 + dice.below(2) : 1,
        .shrink = shrinks ? 0.96875 : 1};
    if (joins) result.steps_of = [this](int rank) { return Dice{seed, rank, -5}.below(4); };
    return result;
  }

  Variant variant(const Rank& rank) const {
    Dice dice{seed, -6};
    constexpr std::array<std::int64_t, 5> kBucketBytes{4, 100, 200, 500, 1 << 20};
    return {.front = front,
            .strict = dice.one_in(2),
            .inspect = dice.one_in(2) && front != Front::sharded_gradients,
            .options = {.bucket_bytes = kBucketBytes.at(dice.below(5)),
                        .overlap = !dice.one_in(8),
                        .checksum_every = 2},
            .events = {.deferred = dice.one_in(2),
                       .failure = failure,
                       .failing_rank = dice.below(rank.size),
                       .failing_step = dice.below(3),
                       .saving_step = !joins && dice.one_in(5) ? dice.below(3) : -1,
                       .folder = rank.folder / std::to_string(seed)}};
  }

  int seed;
  int layers;
  int rule;
  bool counts_samples;
  bool rank_dependent;
  bool joins;
  Front front;
  Events::Point failure;
  bool shrinks;
};

// A hook fails while the only sound rank has joined, and has not yet heard of the last update.
RANKS_TEST(RandomPrograms, RecoveryWaitsForAJoinedRanksHooks, .sizes = {2}) {
  Program program(1485);
  if (program.front == Front::sharded_gradients) program.front = Front::sharded_plugin;
  expect_equal_to_oracle(rank.world(), program.scenario(), program.variant(rank));
}

RANKS_TEST(RandomPrograms, EqualTheOracle, .sizes = {2, 3, 4},
           .deadline_seconds = 180 + 2.0 * setting("LOCKSTEP_TEST_PROGRAMS", 0)) {
  const int count = setting("LOCKSTEP_TEST_PROGRAMS", 50);
  const int first = setting("LOCKSTEP_TEST_SEED", 0) + (rank.size - 2) * count;
  for (int seed = first; seed < first + count; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const Program program(seed);
    expect_equal_to_oracle(rank.world(), program.scenario(), program.variant(rank));
  }
}

}  // namespace
}  // namespace lockstep::test
