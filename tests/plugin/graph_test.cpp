// Odd graphs give the one-process result.

#include <torch/nn/functional/embedding.h>
#include <torch/optim/rmsprop.h>

#include "plugin/scenario.h"
#include "support/strict_transport.h"

namespace lockstep::test {
namespace {

namespace optim = torch::optim;

void ordinary(const Turn& t) {
  t.backward(t.net.loss(t.data()));
}

RANKS_TEST(Graph, OrdinaryLoop, .sizes = {1, 2, 3}) {
  expect_equal_to_oracle(rank.world(), {.work = ordinary});
}

RANKS_TEST(Graph, ParametersThatNoRankUses) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           t.backward(t.net.loss({0, 2}, t.data()));
                         }});
}

RANKS_TEST(Graph, BranchThatOneRankTakes) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        t.backward(t.rank == 1 ? t.net.loss({0, 1, 2}, t.data()) : t.net.loss({0, 2}, t.data()));
      }});
}

RANKS_TEST(Graph, BranchesOfOneSizeOnDifferentRanks) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           t.backward(t.net.loss({0, 1 + t.rank % 2}, t.data()));
                         }});
}

RANKS_TEST(Graph, UsedSetChangesFromStepToStep) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        t.backward(t.net.loss({t.step % 3, t.step == 3 ? t.rank % 3 : 0}, t.data()));
      }});
}

std::shared_ptr<Net> tied_net() {
  auto net = std::make_shared<Net>();
  net->register_parameter("tied", net->weights[0]);
  return net;
}

RANKS_TEST(Graph, TiedWeightsReusedModulesAndTwoForwards) {
  const auto work = [](const Turn& t) {
    t.backward(t.net.loss({0, 1, 0}, t.data()) + t.net.loss({2, 2, 0}, t.data(1)));
  };
  expect_equal_to_oracle(rank.world(),
                         {.net = tied_net,
                          .optimizer = [](Net& net) { return make_adam(unique_parameters(net)); },
                          .work = work});
  EXPECT_EQ(rank.log(), "");
  // parameters() lists it twice, and then torch::optim updates it twice.
  expect_equal_to_oracle(rank.world(), {.net = tied_net, .work = work});
  EXPECT_THAT(rank.log(), mentions("'w0' is listed 2 times", "unique_parameters"));
}

RANKS_TEST(Graph, BackwardCountsDifferBetweenRanks) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           const at::Tensor hidden = t.net.layer(0, t.data());
                           for (int pass = 0; pass <= (t.rank + t.step) % 3; ++pass) {
                             t.backward(t.net.loss({pass}, hidden), {.retain_graph = true});
                           }
                         }});
}

RANKS_TEST(Graph, NestedBackwardWithASharedWeight) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        at::Tensor x = t.net.layer(1, t.data());
        for (int piece = 0; piece <= (t.rank + t.step / 2) % 2; ++piece) {
          x = recomputed([&](const at::Tensor& y) { return t.net.layer(1, t.net.layer(0, y)); }, x);
        }
        t.backward(t.net.loss({1, 2}, x));
      }});
}

RANKS_TEST(Graph, ParametersFrozenAndUnfrozenInMidRun) {
  expect_equal_to_oracle(rank.world(), {.net =
                                            [] {
                                              auto net = std::make_shared<Net>();
                                              net->weights[1].requires_grad_(false);
                                              return net;
                                            },
                                        .prepare =
                                            [](Net& net, optim::Optimizer&, int step) {
                                              net.weights[1].requires_grad_(step >= 2);
                                              net.biases[0].requires_grad_(step != 1 && step != 3);
                                            },
                                        .work =
                                            [](const Turn& t) {
                                              const at::Tensor loss = t.net.loss(t.data());
                                              t.step % 3 == 2 ? loss.backward() : t.backward(loss);
                                            }});
}

RANKS_TEST(Graph, PlainBackwardThatOnlyReachesANewlyUnfrozenParameter) {
  expect_equal_to_oracle(rank.world(),
                         {.net =
                              [] {
                                auto net = std::make_shared<Net>();
                                net->weights[1].requires_grad_(false);
                                net->biases[1].requires_grad_(false);
                                return net;
                              },
                          .prepare = [](Net& net, optim::Optimizer&,
                                        int step) { net.weights[1].requires_grad_(step >= 1); },
                          .work =
                              [](const Turn& t) {
                                t.optimizer.zero_grad();
                                t.net.loss({t.step}, t.data()).backward();
                              },
                          .steps = 2,
                          .accumulation_steps = 2});
}

RANKS_TEST(Graph, GroupAddedInMidRun) {
  expect_equal_to_oracle(
      rank.world(),
      {.optimizer =
           [](Net& net) {
             return make_adam({net.weights[0], net.weights[2]});
           },
       .prepare =
           [](Net& net, optim::Optimizer& optimizer, int step) {
             if (step != 2) return;
             optimizer.add_param_group({{net.weights[1], net.biases[1]},
                                        std::make_unique<optim::AdamOptions>(
                                            optim::AdamOptions(3e-2).eps(1e-4).amsgrad(true))});
           },
       .work = ordinary});
}

RANKS_TEST(Graph, ParameterUnfrozenWhileAnotherRankHasJoined) {
  expect_equal_to_oracle(rank.world(),
                         {.net =
                              [] {
                                auto net = std::make_shared<Net>();
                                net->weights[1].requires_grad_(false);
                                return net;
                              },
                          .prepare = [](Net& net, optim::Optimizer&,
                                        int step) { net.weights[1].requires_grad_(step >= 3); },
                          .work = ordinary,
                          .steps_of = [](int r) { return r == 0 ? 2 : 5; }});
}

RANKS_TEST(Graph, TrainingThroughAnyMethodAndType) {
  struct Output {
    std::map<std::string, at::Tensor> losses;
  };
  const auto evaluate = [](const Net& net, const at::Tensor& x) {
    return Output{{{"a", net.loss({0}, x)}, {"b", net.loss({1, 2}, x)}}};
  };
  expect_equal_to_oracle(rank.world(), {.work = [&](const Turn& t) {
                           const Output output = evaluate(t.net, t.data());
                           t.backward(output.losses.at("a") + output.losses.at("b"));
                         }});
}

RANKS_TEST(Graph, GradientPenalty) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        const at::Tensor x = t.data().requires_grad_();
        const at::Tensor loss = t.net.loss(x);
        const auto grads = torch::autograd::grad({loss}, {x, t.net.weights[1]}, {}, true, true);
        t.backward(loss + 10 * grads[0].square().sum() + grads[1].square().sum());
      }});
}

RANKS_TEST(Graph, PlainBackwardThatKeepsItsGraph) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           t.net.loss(t.data()).backward({}, true, true);
                           if (t.rank == 0) t.backward(t.net.loss({0, 1}, t.data(1)));
                         }});
}

RANKS_TEST(Graph, GradientsThatTheHostAssigns) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           const auto parameters = t.net.parameters();
                           const auto grads =
                               torch::autograd::grad({t.net.loss(t.data())}, parameters);
                           for (std::size_t i = 0; i < grads.size(); ++i)
                             parameters[i].mutable_grad() = grads[i];
                         }});
}

RANKS_TEST(Graph, OddParameters) {
  const auto make = [] {
    auto net = std::make_shared<Net>(1);
    const auto add = [&](const char* name, const at::Tensor& value) {
      net->weights.push_back(net->register_parameter(name, value));
    };
    add("empty", seeded({0, 3}, 1));
    add("scalar", seeded({}, 2));
    add("wide", seeded({kWidth, kWidth}, 3).to(c10::kDouble));
    add("transposed", seeded({kWidth, kWidth}, 4).t());
    add("gappy", seeded({kWidth, 2}, 5).select(1, 1));
    add("table", seeded({50, kWidth}, 6));
    net->register_parameter("index", at::arange(3).to(test_device()), false);
    return net;
  };
  expect_equal_to_oracle(
      rank.world(),
      {.net = make, .work = [](const Turn& t) {
         const auto& w = t.net.weights;
         const at::Tensor rows = at::tensor({t.rank, t.step, 7, 7}, c10::kLong).to(test_device());
         at::Tensor x = t.data() + at::embedding(w[6], rows, -1, false, /*sparse=*/true);
         x = (x.to(c10::kDouble).matmul(w[3]).tanh().to(c10::kFloat) * w[2]).matmul(w[4]) + w[5];
         t.backward(t.net.loss({0}, x) + w[1].sum());
       }});
}

RANKS_TEST(Graph, AccumulationWithoutSync) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        t.backward(t.net.loss({0, 1}, t.data(0)), {.sync = false});
        t.net.loss({1}, t.data(1)).backward();
        t.backward(t.net.loss({0, 2}, t.data(2)), {.sync = (t.step + t.rank) % 2 == 0});
      }});
}

RANKS_TEST(Graph, AccumulationCountSurvivesZeroGradAtTheTopOfTheLoop) {
  expect_equal_to_oracle(rank.world(), {.work =
                                            [](const Turn& t) {
                                              t.optimizer.zero_grad(t.step % 2 == 0);
                                              t.backward(t.net.loss({t.micro_batch, 2}, t.data()));
                                            },
                                        .accumulation_steps = 3});
}

RANKS_TEST(Graph, ZeroGradAtAnyPoint) {
  for (const bool to_none : {true, false}) {
    expect_equal_to_oracle(rank.world(), {.work = [&](const Turn& t) {
                             t.optimizer.zero_grad(to_none);
                             t.backward(t.net.loss(t.data(0)), {.sync = t.step % 2 == 0});
                             const at::Tensor loss = t.net.loss({0, 1}, t.data(1));
                             t.net.zero_grad(to_none);
                             // At step 3 nothing is left, and the step is skipped.
                             if (t.step != 3) t.step == 4 ? loss.backward() : t.backward(loss);
                           }});
  }
}

RANKS_TEST(Graph, RankThatOnlyServedFollowsADiscard) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           if (t.rank != 0) t.backward(t.net.loss(t.data(0)));
                           t.optimizer.zero_grad();
                           if (t.rank != 0) t.backward(t.net.loss({1, 2}, t.data(1)));
                         }});
}

RANKS_TEST(Graph, OneRankSkipsBackward) {
  expect_equal_to_oracle(rank.world(), {.work = [](const Turn& t) {
                           const bool bad = t.rank == t.step % t.size;
                           if (!bad) t.backward(t.net.loss(t.data()));
                           if (t.world != nullptr && t.step > 1) {
                             EXPECT_EQ(t.world->mean(bad ? NAN : 2.0, bad ? 0 : 1), 2.0);
                           }
                           if (bad) t.optimizer.zero_grad();
                         }});
}

RANKS_TEST(Graph, SampleCounts) {
  expect_equal_to_oracle(
      rank.world(), {.work = [](const Turn& t) {
        for (int part = 0; part <= t.step % 2; ++part) {
          const std::int64_t rows = t.step == 2 ? 0 : (3 * t.rank + part + t.step) % 5;
          t.backward(t.net.loss(t.data(part, rows)), {.samples = rows, .sync = part == t.step % 2});
        }
      }});
}

RANKS_TEST(Graph, SampleCountsGiveTheLossOfTheJoinedBatch) {
  Net net;
  Net reference;
  optim::SGD optimizer(net.parameters(), 0.1);
  Plugin plugin(rank.world(), net, optimizer);
  std::vector<at::Tensor> shares;
  shares.reserve(rank.size);
  for (int r = 0; r < rank.size; ++r) shares.push_back(batch(r, 0, 0, 1 + 4 * r));
  reference.loss(at::cat(shares)).backward();
  plugin.backward(net.loss(shares[rank.number]), {.samples = shares[rank.number].size(0)});
  EXPECT_LE(
      relative_error(joined(grads_of(net.parameters())), joined(grads_of(reference.parameters()))),
      1e-5);
}

RANKS_TEST(Graph, UnevenBatchCountsWithJoin) {
  expect_equal_to_oracle(
      rank.world(),
      {.prepare = [](Net&, optim::Optimizer& optimizer,
                     int step) { optimizer.param_groups()[0].options().set_lr(0.02 / (1 + step)); },
       .work =
           [](const Turn& t) {
             ordinary(t);
             if (t.world != nullptr) EXPECT_EQ(t.world->mean(t.step, 1 + t.rank), t.step);
           },
       .steps_of = [](int r) { return r == 1 ? 5 : r + 1; }});
}

RANKS_TEST(Graph, OtherOptimizers) {
  const Scenario scenario{
      .optimizer =
          [](Net& net) {
            return std::make_unique<Unfused<optim::RMSprop>>(
                net.parameters(), optim::RMSpropOptions(1e-2).eps(1e-3).momentum(0.5));
          },
      .work = [](const Turn& t) { t.backward(t.net.loss({t.rank % 2}, t.data())); }};
  expect_equal_to_oracle(rank.world(), scenario, {.front = Front::plugin});
  expect_equal_to_oracle(rank.world(), scenario, {.front = Front::ddp, .inspect = true});
}

RANKS_TEST(Graph, ReducingOnlyAfterBackward) {
  expect_equal_to_oracle(
      rank.world(),
      {.work =
           [](const Turn& t) {
             const auto meet = [&] {
               if (t.world != nullptr) t.world->barrier();
             };
             t.backward(t.net.loss({1, 2}, during_backward(t.net.layer(0, t.data()), meet)));
           }},
      {.strict = true, .inspect = true, .options = {.bucket_bytes = 1, .overlap = false}});
}

RANKS_TEST(Graph, BranchThatOnlyAnEmptyBatchTakes) {
  const auto work = [](const Turn& t) {
    const std::int64_t rows = t.rank == 0 ? 0 : 3;
    t.backward(t.net.loss({0, t.rank == 0 ? 1 : 2}, t.data(0, rows)), {.samples = rows});
  };
  expect_equal_to_oracle(rank.world(), {.work = work},
                         {.inspect = true, .options = {.overlap = false}});
}

RANKS_TEST(Graph, BucketsLeaveDuringBackwardAndOnlyOnce, .sizes = {2}) {
  const StrictScope strict(rank.world());
  Net net(4);
  optim::SGD optimizer(net.parameters(), 0.1);
  Plugin plugin(rank.world(), net, optimizer, {.distributed = {.bucket_bytes = 1}});
  constexpr std::int64_t kLayerBytes = 4 * (kWidth * kWidth + kWidth);
  std::int64_t& sent = strict.transport().reduced_bytes;
  std::int64_t early = 0;
  for (int step = 0; step < 3; ++step) {
    sent = 0;
    // The last layer's gradient comes last, layer 1's from a nested backward, and layer 2's never.
    at::Tensor x = during_backward(net.layer(3, batch(rank.number, step)), [&] { early = sent; });
    x = recomputed([&](const at::Tensor& y) { return net.layer(1, y); }, x);
    plugin.backward(net.loss({0}, x));
    plugin.step();
  }
  EXPECT_EQ(early, 3 * kLayerBytes);
  EXPECT_EQ(sent, 4 * kLayerBytes);
}

}  // namespace
}  // namespace lockstep::test
