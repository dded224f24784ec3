// No gradient is dropped, doubled or overwritten.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/schedulers/step_lr.h>

#include "defaults/twins.h"

namespace lockstep::test {
namespace {

RANKS_TEST(LostGradients, ALossOnACollectiveWithoutGradientsIsRefused) {
  const World& world = rank.world();
  Twins run;
  Plugin plugin(world, run.net, run.sgd);
  const auto features = [&] { return run.net.layer(0, batch(rank.number, 0)); };
  const auto expect_refused = [&](const at::Tensor& loss, const char* call) {
    EXPECT_THAT(thrown<UsageError>([&] { plugin.backward(loss); }),
                mentions(call, "lost_gradients_test.cpp", "all_gather_with_grad"));
  };
  at::Tensor own = features();
  expect_refused(own.matmul(at::cat(world.all_gather(own)).t()).logsumexp(1).mean(),
                 "all_gather()");
  own = features().sum();
  world.all_reduce(own);
  expect_refused(own.square(), "all_reduce()");
  own = (features() * 1).t();
  world.broadcast(own);
  expect_refused(own.sum(), "broadcast()");

  // For a log, all of them are fine.
  own = features();
  const at::Tensor part = run.net.loss({1, 2}, own), loss = part * 1;
  EXPECT_EQ(std::ssize(world.all_gather(own)), rank.size);
  world.all_reduce(part);
  world.all_reduce(loss);
  plugin.backward(loss);
  plugin.step();
  run.step_stock(run.stock.loss(whole_batch(rank.size, 0)));
  EXPECT_LE(run.error(), 1e-4);
}

RANKS_TEST(LostGradients, AnotherPluginsGradientIsWasteOrIsRefused, .sizes = {1, 2}) {
  // Capitals are the head's plugin, whose loss also reaches the trunk: backward, step, zero_grad.
  const std::map<std::string, bool> orders{{"bsBS", true},  {"BSbs", true},  {"BzbsS", true},
                                           {"BfbSs", true}, {"bBsS", false}, {"bBSs", false},
                                           {"BbsS", false}, {"BbSs", false}, {"BSs", false}};
  for (const auto& [order, is_waste] : orders) {
    SCOPED_TRACE(order);
    Twins trunk(1), head(2);
    Plugin first(rank.world(), trunk.net, trunk.sgd), second(rank.world(), head.net, head.sgd);
    const auto train = [&, &calls = order] {
      for (int step = 0; step < 3; ++step) {
        const at::Tensor x = batch(rank.number, step);
        for (const char call : calls) {
          if (call == 'b') first.backward(trunk.net.loss(x));
          if (call == 'B') second.backward(head.net.loss(trunk.net.layer(0, x)));
          if (call == 'z' || call == 'f') trunk.sgd.zero_grad(call == 'z');
          if (call == 's') first.step();
          if (call == 'S') second.step();
        }
        trunk.step_stock(trunk.stock.loss(whole_batch(rank.size, step)));
      }
    };
    if (is_waste) {
      train();
      EXPECT_LE(trunk.error(), 1e-4);
    } else {
      EXPECT_THAT(thrown<UsageError>(train), mentions("another plugin's backward", "one plugin"));
      EXPECT_TRUE(joined(trunk.net.parameters()).equal(trunk.start));
    }
  }
}

RANKS_TEST(LostGradients, AGeneratorMayClipAllAndLeaveItsStepOut, .sizes = {2}) {
  Twins critic(1), generator(2);
  Plugin first(rank.world(), critic.net, critic.sgd),
      second(rank.world(), generator.net, generator.sgd);
  for (int step = 0; step < 3; ++step) {
    first.backward(critic.net.loss(batch(rank.number, step)));
    first.step();
    second.backward(critic.net.loss(generator.net.layer(0, batch(rank.number, step))));
    second.finalize_gradients();
    torch::nn::utils::clip_grad_norm_(critic.net.parameters(), 1);
    generator.sgd.zero_grad();
    critic.step_stock(critic.stock.loss(whole_batch(rank.size, step)));
  }
  EXPECT_LE(critic.error(), 1e-4);
}

RANKS_TEST(LostGradients, ALeftoverStepIsRefusedWhateverTheOptimizer, .sizes = {2}) {
  using Make = std::function<std::unique_ptr<torch::optim::Optimizer>(const Net&)>;
  const std::vector<Make> kinds{
      [](const Net& net) { return std::make_unique<torch::optim::SGD>(net.parameters(), 0.01); },
      [](const Net& net) {
        return std::make_unique<torch::optim::SGD>(
            net.parameters(), torch::optim::SGDOptions(0.01).weight_decay(0.1));
      },
      [](const Net& net) { return std::make_unique<torch::optim::Adagrad>(net.parameters()); },
      [](const Net& net) { return std::make_unique<torch::optim::Adam>(net.parameters()); }};
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
      // Later, the optimizer has its state already, as after a resume.
      for (const int first : {0, 1}) {
        SCOPED_TRACE(c10::str(kind, " at ", to_string(level), " from step ", first));
        Net net;
        const auto optimizer = kinds[kind](net);
        Plugin plugin(rank.world(), net, *optimizer, {.opt_level = level});
        const auto train = [&] {
          for (int step = 0; step <= first; ++step) {
            plugin.backward(plugin.forward([&] { return net.loss(batch(rank.number, step)); }));
            if (step == first) optimizer->step();
            plugin.step();
          }
        };
        EXPECT_THAT(thrown<UsageError>(train), mentions("own step()"));
      }
    }
  }
}

RANKS_TEST(LostGradients, ASchedulerThatTheLoopStepsTooIsRefused, .sizes = {2}) {
  Twins run;
  torch::optim::StepLR scheduler(run.sgd, 1, 0.5);
  Plugin plugin(rank.world(), run.net, run.sgd);
  plugin.add_scheduler(scheduler);
  const auto train = [&] {
    for (int step = 0; step < 2; ++step) {
      plugin.backward(run.net.loss(batch(rank.number, step)));
      plugin.step();
      scheduler.step();
    }
  };
  EXPECT_THAT(thrown<UsageError>(train), mentions("add_scheduler()"));
  EXPECT_EQ(plugin.steps(), 1);
}

RANKS_TEST(LostGradients, AKeptViewOfAGradientKeepsItsValues) {
  for (const bool is_final : {false, true}) {
    for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
      Twins run;
      Plugin plugin(rank.world(), run.net, run.sgd, {.opt_level = level});
      std::vector<at::Tensor> kept, copies;
      for (int step = 0; step < 4; ++step) {
        plugin.backward(plugin.forward([&] { return run.net.loss(batch(rank.number, step)); }));
        if (is_final) plugin.finalize_gradients();
        const auto& weights = run.net.weights;
        for (const at::Tensor& view : {weights[0].grad().flatten(), weights[1].grad().detach(),
                                       weights[2].grad().data()[1], run.net.biases[0].grad()}) {
          kept.push_back(view);
          copies.push_back(view.clone());
        }
        step == 2 ? run.sgd.zero_grad() : void(plugin.step());
      }
      EXPECT_TRUE(joined(kept).equal(joined(copies)));
      EXPECT_EQ(kept[0].storage().nbytes(), kept[0].nbytes());
    }
  }
}

RANKS_TEST(LostGradients, GrownRowsStartFromTheirRulesInitialState) {
  const auto pull = [](const at::Tensor& table, const at::Tensor& ids) {
    return (table.index_select(0, ids) - 1).square().mean();
  };
  const auto options = torch::optim::AdagradOptions(0.5).initial_accumulator_value(0.1);
  for (const bool sharded : {false, true}) {
    const at::Tensor start = seeded({12, kWidth}, 1);
    const at::Tensor whole = start.clone().requires_grad_();
    const at::Tensor table = start.narrow(0, 0, 6).clone().requires_grad_();
    torch::optim::Adagrad plain({whole}, options), adagrad({table}, options);
    Plugin plugin(rank.world(), {{"table", table}}, {adagrad}, {.shard_optimizer = sharded});
    for (int step = 0; step < 6; ++step) {
      if (step == 3) plugin.resize(table, {}, start.narrow(0, 6, 6));
      const at::Tensor ids = at::arange(12, test_device()) % (step < 3 ? 6 : 12);
      plugin.backward(pull(table, ids.chunk(rank.size)[rank.number]));
      plugin.step();
      plain.zero_grad();
      pull(whole, ids).backward();
      plain.step();
    }
    EXPECT_LE(relative_error(table - start, whole - start), 1e-4);
  }
}

}  // namespace
}  // namespace lockstep::test
