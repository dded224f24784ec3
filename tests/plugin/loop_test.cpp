// What hosts do around the backward pass.

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/rmsprop.h>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

/// Sets its first bias from the first batch that it sees, like ActNorm.
struct SelfInitializing : Net {
  SelfInitializing() : ready(register_buffer("ready", at::zeros({}, test_device()))) {}
  at::Tensor run(const at::Tensor& x) {
    if (!ready.item<bool>()) biases[0].detach().copy_(x.mean(0));
    ready.fill_(1);
    return loss(x);
  }
  at::Tensor ready;
};

at::Tensor joined_batch(int size, int step) {
  std::vector<at::Tensor> shares;
  shares.reserve(size);
  for (int r = 0; r < size; ++r) shares.push_back(batch(r, step));
  return at::cat(shares);
}

void stock_step(torch::optim::Optimizer& optimizer, const at::Tensor& loss) {
  optimizer.zero_grad();
  loss.backward();
  optimizer.step();
}

double change_error(const Net& net, const Net& reference, const at::Tensor& start) {
  return relative_error(joined(net.parameters()) - start, joined(reference.parameters()) - start);
}

RANKS_TEST(Loop, DataDependentInitialization) {
  for (const Front front : kFronts) {
    SelfInitializing net;
    SelfInitializing reference;
    const auto optimizer = make_adam(net.parameters());
    const auto stock = make_adam(reference.parameters());
    Attachment attachment(front, rank.world(), net, *optimizer);
    attachment.initialize([&] { net.run(joined_batch(rank.size, 0)); });
    const at::Tensor start = joined(net.parameters());
    for (int step = 0; step < 5; ++step) {
      attachment.backward(net.run(batch(rank.number, step)));
      EXPECT_TRUE(attachment.step());
      stock_step(*stock, reference.run(joined_batch(rank.size, step)));
    }
    EXPECT_LE(change_error(net, reference, start), 1e-4);
  }
  EXPECT_EQ(rank.log(), "");
}

RANKS_TEST(Loop, UndeclaredInitializationTakesRankZerosValues) {
  for (const Front front : kFronts) {
    SelfInitializing net;
    const auto optimizer = make_adam(net.parameters());
    Attachment attachment(front, rank.world(), net, *optimizer);
    for (int step = 0; step < 3; ++step) {
      attachment.backward(net.run(batch(rank.number, step)));
      EXPECT_EQ(attachment.step(), step > 0);
      if (step == 0) EXPECT_TRUE(net.biases[0].equal(batch(0, 0).mean(0)));
      expect_replicas_equal(rank.world(), net.parameters());
    }
  }
  const std::string log = rank.log();
  EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), rank.number == 0 ? kFronts.size() : 0);
  if (rank.number == 0) EXPECT_THAT(log, mentions("'b0'", "skipped", "initialize()"));
}

RANKS_TEST(Loop, UndeclaredInitializationReachesTheMasters) {
  SelfInitializing net;
  torch::optim::SGD optimizer(net.parameters(), 1e-6);
  Plugin plugin(rank.world(), net, optimizer, {.opt_level = OptLevel::O2});
  for (int step = 0; step < 2; ++step) {
    plugin.backward(plugin.forward([&] { return net.run(batch(rank.number, step)); }));
    plugin.step();
  }
  expect_replicas_equal(rank.world(), plugin.master_params());
  EXPECT_LE(relative_error(plugin.master_params()[1], batch(0, 0).mean(0)), 1.0 / 256);
}

RANKS_TEST(Loop, OneRankValidatesAModelWithBuffers) {
  for (const Front front : kFronts) {
    Net net;
    auto norm = net.register_module("norm", torch::nn::BatchNorm1d(kWidth));
    net.to(test_device());
    const auto optimizer = make_adam(net.parameters());
    Attachment attachment(front, rank.world(), net, *optimizer);
    for (int step = 0; step < 3; ++step) {
      // Rank 0 has no batch at the last step, so rank 1's statistics count.
      if (rank.number != 0 || step < 2)
        attachment.backward(net.loss(norm->forward(batch(rank.number, step))));
      const at::Tensor expected = norm->running_mean.clone();
      rank.world().broadcast(expected, step < 2 ? 0 : 1);
      attachment.step();
      EXPECT_TRUE(norm->running_mean.equal(expected));
      expect_replicas_equal(rank.world(), net.buffers());
      if (rank.number != 0) continue;
      const c10::AutoGradMode mode(step == 0);
      net.eval();
      EXPECT_TRUE(net.loss(norm->forward(batch(0, 99))).isfinite().item<bool>());
      net.train();
    }
  }
}

RANKS_TEST(Loop, GeneratorAndDiscriminator) {
  for (const Front front : kFronts) {
    std::array<Net, 2> generators{Net(2, 1), Net(2, 1)};
    std::array<Net, 2> critics{Net(2, 2), Net(2, 2)};
    const auto critic_loss = [&](int side, const at::Tensor& noise, const at::Tensor& real) {
      return critics[side].loss(generators[side].layer(0, noise).detach()) -
             critics[side].loss(real);
    };
    const auto generator_loss = [&](int side, const at::Tensor& noise) {
      return -critics[side].loss(generators[side].layer(0, noise));
    };
    const at::Tensor generator_start = joined(generators[0].parameters());
    const at::Tensor critic_start = joined(critics[0].parameters());
    const std::array optimizers{
        make_adam(generators[0].parameters()), make_adam(critics[0].parameters()),
        make_adam(generators[1].parameters()), make_adam(critics[1].parameters())};
    Attachment generator(front, rank.world(), generators[0], *optimizers[0]);
    Attachment critic(front, rank.world(), critics[0], *optimizers[1]);
    for (int step = 0; step < 5; ++step) {
      // The generator's backward runs while the critic holds gradients of its own.
      critic.backward(critic_loss(0, batch(rank.number, step), batch(rank.number, step + 50)),
                      {.sync = step % 2 == 0});
      generator.backward(generator_loss(0, batch(rank.number, step)));
      generator.step();
      critic.step();

      const at::Tensor later =
          critic_loss(1, joined_batch(rank.size, step), joined_batch(rank.size, step + 50));
      stock_step(*optimizers[2], generator_loss(1, joined_batch(rank.size, step)));
      stock_step(*optimizers[3], later);
    }
    EXPECT_LE(change_error(generators[0], generators[1], generator_start), 1e-4);
    EXPECT_LE(change_error(critics[0], critics[1], critic_start), 1e-4);
  }
  EXPECT_EQ(rank.log(), "");
}

RANKS_TEST(Loop, RanksOpenDifferentPluginsRounds) {
  std::array<Net, 2> nets{Net(1, 1), Net(1, 2)};
  torch::optim::SGD first(nets[0].parameters(), 1);
  torch::optim::SGD second(nets[1].parameters(), 1);
  std::array<Plugin, 2> plugins{Plugin(rank.world(), nets[0], first),
                                Plugin(rank.world(), nets[1], second)};
  const int own = rank.number == 0 ? 1 : 0;
  plugins[own].backward(nets[own].loss(batch(rank.number, 0)));
  for (Plugin& plugin : plugins) EXPECT_TRUE(plugin.step().applied());

  Net reference(1, 2);
  torch::optim::SGD stock(reference.parameters(), 1);
  stock_step(stock, reference.loss(batch(0, 0)));
  EXPECT_LE(relative_error(joined(nets[1].parameters()), joined(reference.parameters())), 1e-6);
}

RANKS_TEST(Loop, OneModelUnderSuccessivePlugins) {
  Net net;
  Net reference;
  const at::Tensor start = joined(net.parameters());
  const auto optimizer = make_adam(net.parameters());
  const auto stock = make_adam(reference.parameters());
  int step = 0;
  for (const Front front : {Front::ddp, Front::plugin, Front::ddp, Front::plugin}) {
    Attachment attachment(front, rank.world(), net, *optimizer);
    for (const int end = step + 2; step < end; ++step) {
      attachment.backward(net.loss(batch(rank.number, step)));
      attachment.step();
      stock_step(*stock, reference.loss(joined_batch(rank.size, step)));
    }
  }
  EXPECT_LE(change_error(net, reference, start), 1e-4);
}

RANKS_TEST(Loop, BackwardThrowsHalfWay) {
  struct Broken : std::runtime_error {
    using std::runtime_error::runtime_error;
  };
  for (const Front front : kFronts) {
    Net net;
    Net reference;
    const at::Tensor start = joined(net.parameters());
    const auto optimizer = make_adam(net.parameters());
    const auto stock = make_adam(reference.parameters());
    Attachment attachment(front, rank.world(), net, *optimizer, {.bucket_bytes = 1});
    for (int step = 0; step < 4; ++step) {
      // On one rank, on all, in a micro-batch, and while another rank waits in step().
      const bool breaks = step == 1 || rank.number == 1;
      const auto attempt = [&] {
        const at::Tensor x = during_backward(net.layer(0, batch(rank.number, 70)), [&] {
          if (breaks) throw Broken("out of memory");
        });
        if (step != 3 || breaks) attachment.backward(net.loss({1, 2}, x), {.sync = step != 2});
        attachment.step();
      };
      if (breaks) {
        EXPECT_EQ(thrown<Broken>(attempt), "out of memory");
      } else {
        EXPECT_THAT(thrown<PeerError>(attempt), mentions("rank 1", "discarded", "out of memory"));
      }
      attachment.backward(net.loss(batch(rank.number, step)));
      attachment.step();
      stock_step(*stock, reference.loss(joined_batch(rank.size, step)));
    }
    EXPECT_LE(change_error(net, reference, start), 1e-4);
    expect_replicas_equal(rank.world(), net.parameters());
  }
}

RANKS_TEST(Loop, StockClippingOnFinalGradients) {
  for (const Front front : kFronts) {
    Net net;
    Net reference;
    const at::Tensor start = joined(net.parameters());
    torch::optim::SGD optimizer(net.parameters(), 10);
    torch::optim::SGD stock(reference.parameters(), 10);
    Attachment attachment(front, rank.world(), net, optimizer);
    for (int step = 0; step < 6; ++step) {
      // After a plain averaged backward they are final already.
      attachment.backward(net.loss(batch(rank.number, step)), {.sync = step % 2 == 0});
      if (step % 2 == 1) attachment.finalize_gradients();
      const double norm = torch::nn::utils::clip_grad_norm_(net.parameters(), 0.01);
      attachment.step();

      stock.zero_grad();
      reference.loss(joined_batch(rank.size, step)).backward();
      EXPECT_NEAR(norm / torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.01), 1, 1e-5);
      stock.step();
    }
    EXPECT_LE(change_error(net, reference, start), 1e-4);
  }
}

RANKS_TEST(Loop, JoinedRanksGetEditedGradientsAndRunHooks) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 1);
  Plugin plugin(rank.world(), net, optimizer, {.opt_level = OptLevel::O2});
  const hooks::LrSchedule schedule(plugin,
                                   [](std::int64_t n) { return 1.0 / static_cast<double>(1 + n); });
  const at::Tensor untouched = net.biases[2].clone();
  for (int step = 0; step < (rank.number == 0 ? 1 : 4); ++step) {
    plugin.backward(plugin.forward([&] { return net.loss(batch(rank.number, step)); }));
    plugin.finalize_gradients();
    torch::nn::utils::clip_grad_norm_(plugin.master_params(), 0.01);
    net.biases[2].mutable_grad().reset();
    plugin.step();
  }
  plugin.join();
  EXPECT_EQ(plugin.updates(), 4);
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.2);
  EXPECT_TRUE(net.biases[2].equal(untouched));
  expect_replicas_equal(rank.world(), plugin.master_params());
}

RANKS_TEST(Loop, UnlikeMachinesStayBitwiseEqual, .sizes = {3},
           .environment = {"", "ATEN_CPU_CAPABILITY=default", "ATEN_CPU_CAPABILITY=avx2"}) {
  at::set_num_threads(1 + rank.number);
  if (rank.number == 1)
    EXPECT_THAT(at::get_cpu_capability(), testing::Not(testing::HasSubstr("AVX2")));
  const auto make = [] {
    auto net = std::make_unique<Net>();
    net->weights.push_back(net->register_parameter("large", seeded({100003}, 9)));
    return net;
  };
  const auto loss = [&](const Net& net, int step) {
    return net.loss({0, 1, 2}, batch(rank.number, step)) +
           (net.weights[3] * seeded({100003}, step + 9 * rank.number)).sin().mean();
  };
  for (const Front front : kFronts) {
    const auto net = make();
    const auto optimizer = make_adam(net->parameters());
    Attachment attachment(front, rank.world(), *net, *optimizer);
    for (int step = 0; step < 4; ++step) {
      attachment.backward(loss(*net, step));
      if (step % 2 == 1 && attachment.finalize_gradients()) {
        torch::nn::utils::clip_grad_norm_(net->parameters(), 1e-3);
      }
      attachment.step();
    }
    expect_replicas_equal(rank.world(), net->parameters());
  }
  for (const bool fused : {true, false}) {
    const auto net = make();
    const auto optimizer =
        fused ? make_adam(net->parameters())
              : std::make_unique<Unfused<torch::optim::RMSprop>>(net->parameters());
    Plugin plugin(rank.world(), *net, *optimizer,
                  {.opt_level = OptLevel::O2, .max_grad_norm = 1e-3});
    for (int step = 0; step < 4; ++step) {
      plugin.backward(plugin.forward([&] { return loss(*net, step); }));
      plugin.step();
    }
    expect_replicas_equal(rank.world(), plugin.master_params());
  }
}

RANKS_TEST(Loop, AShortLastStepIsClippedToo, .sizes = {2}) {
  for (const Front front : kFronts) {
    for (const int micro_batches : {1, 2}) {
      Net net;
      const at::Tensor start = joined(net.parameters());
      torch::optim::SGD optimizer(net.parameters(), 1);
      Attachment attachment(front, rank.world(), net, optimizer, {}, 3);
      for (int micro = 0; micro < micro_batches; ++micro) {
        attachment.backward(net.loss(batch(rank.number, micro)));
        EXPECT_FALSE(attachment.finalize_gradients());
        EXPECT_FALSE(attachment.step());
      }
      EXPECT_THAT(thrown<UsageError>([&] { attachment.flush(); }), mentions("end_accumulation()"));
      attachment.end_accumulation();
      EXPECT_TRUE(attachment.finalize_gradients());
      torch::nn::utils::clip_grad_norm_(net.parameters(), 0.01);
      EXPECT_TRUE(attachment.step());
      EXPECT_NEAR((joined(net.parameters()) - start).norm().item<double>(), 0.01, 1e-5);
      // The next step is a whole one again.
      EXPECT_FALSE(attachment.finalize_gradients());
    }
  }
}

RANKS_TEST(Loop, DataParallelSaysWhatEachCallDid, .sizes = {2}) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 1);
  ddp::DistributedDataParallel parallel(rank.world(), net, optimizer, {.accumulation_steps = 2});
  parallel.backward(net.loss(batch(rank.number, 0)));
  const auto first = parallel.step();
  EXPECT_TRUE(first.accumulating() && !first.skipped() && first.step() == 1);
  const auto second = parallel.step();
  EXPECT_TRUE(second.applied() && second.step() == 1);
  const auto third = parallel.flush();
  EXPECT_TRUE(third.skipped() && !third.applied() && third.step() == 2);
  EXPECT_EQ(parallel.steps(), 2);
}

RANKS_TEST(Loop, FlushAndStopRespectMicroBatches, .sizes = {2}) {
  Net net;
  Net reference;
  torch::optim::SGD optimizer(net.parameters(), 1);
  torch::optim::SGD stock(reference.parameters(), 1);
  Plugin plugin(rank.world(), net, optimizer, {.accumulation_steps = 3});
  plugin.backward(net.loss(batch(rank.number, 0)));
  const StepResult result = plugin.step();
  EXPECT_TRUE(result.accumulating() && !result.skipped() && !result.applied());
  if (rank.number == 1) rank.world().request_stop();
  rank.world().barrier();
  EXPECT_FALSE(plugin.stop_requested());
  EXPECT_THAT(thrown<UsageError>([&] { plugin.save(rank.folder); }), mentions("flush()"));

  EXPECT_TRUE(plugin.flush().applied());
  EXPECT_TRUE(plugin.stop_requested());
  stock_step(stock, reference.loss(joined_batch(2, 0)));
  EXPECT_LE(relative_error(joined(net.parameters()), joined(reference.parameters())), 1e-6);
}

}  // namespace
}  // namespace lockstep::test
