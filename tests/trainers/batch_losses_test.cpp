// Losses that are no mean over each rank's own rows.

#include <torch/csrc/autograd/autograd.h>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

struct Summed : Loop {
  Summed() { optimizer = momentum(net.parameters()); }
  Models models() override { return {{"", net}}; }
  std::vector<at::Tensor> tensors() override { return net.parameters(); }
  at::Tensor loss(const at::Tensor& rows) override {
    return (net.layer(1, net.layer(0, rows)).to(c10::kFloat) - rows).square().sum() / 50;
  }

  Net net{2};
};

RANKS_TEST(SummedLoss, AddsUpOverRanks) {
  for (const bool uneven : {false, true}) {
    expect_like_one_process(
        rank, {.make = making<Summed>(), .options = {.summed_loss = true}, .uneven = uneven});
  }
}

RANKS_TEST(SummedLoss, AddsUpOverMicroBatchesOnEachFront, .sizes = {2}) {
  const World& world = rank.world();
  std::array<Summed, 4> loops;
  auto amp = amp::initialize(loops[1].net, *loops[1].optimizer,
                             {.accumulation_steps = 2, .summed_loss = true});
  ddp::DistributedDataParallel ddp(world, loops[2].net, *loops[2].optimizer,
                                   {.accumulation_steps = 2, .summed_loss = true});
  Plugin plugin(world, loops[3].net, *loops[3].optimizer,
                {.accumulation_steps = 2, .summed_loss = true});
  for (const int part : {0, 1}) {
    loops[0].loss(batch(0, part, 0, 12)).backward();
    amp.backward(loops[1].loss(batch(0, part, 0, 12)));
    amp.step();
    ddp.backward(loops[2].loss(share(world, part)));
    ddp.step();
    // As in a trainer that knows only the stand-in.
    loops[3].loss(share(world, part)).backward();
    plugin.as_optimizer().step();
  }
  loops[0].optimizer->step();
  for (Summed& loop : loops) {
    EXPECT_LE(relative_error(joined(loop.tensors()), joined(loops[0].tensors())), 1e-6);
  }
}

/// Each row must find its own partner among all rows of the batch.
struct Contrastive : Loop {
  explicit Contrastive(bool only_own_rows) : local(only_own_rows) {
    optimizer = momentum(Contrastive::tensors());
  }
  Models models() override { return {{"", net}, {"temperature", temperature}}; }
  std::vector<at::Tensor> tensors() override {
    auto all = net.parameters();
    all.push_back(temperature);
    return all;
  }
  at::Tensor loss(const at::Tensor& rows) override {
    const auto gather = [&](const at::Tensor& own) {
      return plugin != nullptr ? plugin->world().all_gather_with_grad(own) : own;
    };
    at::Tensor queries = net.layer(0, rows);
    at::Tensor partners = net.layer(1, rows);
    const at::Tensor keys = gather(partners);
    if (!local) {
      queries = gather(queries);
      partners = keys;
    }
    const at::Tensor scores = at::linear(queries, keys).to(c10::kFloat) * temperature;
    return (scores.logsumexp(1) - (queries * partners).to(c10::kFloat).sum(1) * temperature).mean();
  }

  bool local;
  Net net{2};
  at::Tensor temperature = at::ones({1}, test_device()).requires_grad_();
};

RANKS_TEST(Gather, CarriesGradients) {
  for (const bool local : {false, true}) {
    SCOPED_TRACE(local ? "each rank scores its own rows" : "each rank scores all rows");
    expect_like_one_process(rank, {making<Contrastive>(local)});
    expect_like_one_process(rank, {.make = making<Contrastive>(local), .uneven = true});
  }
}

RANKS_TEST(Gather, ServesARankWithoutAGradientAndASecondDerivative, .sizes = {1, 3}) {
  const World& world = rank.world();
  const at::Tensor own =
      at::full({2}, rank.number + 1.0, test_device()).requires_grad_(rank.number != 1);
  const at::Tensor loss = world.all_gather_with_grad(own).pow(3).sum();
  loss.backward({}, true);
  if (rank.number != 1) EXPECT_TRUE(own.grad().equal(3 * rank.size * own.square()));

  const at::Tensor x = own.detach().requires_grad_();
  const at::Tensor slope =
      torch::autograd::grad({world.all_gather_with_grad(x).pow(3).sum()}, {x}, {}, true, true)[0];
  slope.sum().backward();
  EXPECT_TRUE(x.grad().equal(6 * rank.size * x));
}

}  // namespace
}  // namespace lockstep::test
