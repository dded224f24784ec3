#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

using Tensors = std::vector<at::Tensor>;

struct Captured {
  explicit Captured(Rank& rank, const PluginOptions& options = {})
      : number(rank.number), plugin(rank.world(), net, *optimizer, options) {}

  Capture plain(const CaptureOptions& options = {}) {
    return plugin.capture([this](const Tensors& x) { return Tensors{net.loss(x[0])}; }, options);
  }

  void train(Capture& pass, int steps, std::int64_t rows = 4) {
    for (int i = 0; i < steps; ++i) {
      pass({batch(number, static_cast<int>(plugin.steps()), 0, rows)});
      plugin.step();
    }
  }

  int number;
  Net net;
  OptimizerPtr optimizer = make_adam(net.parameters());
  Plugin plugin;
};

/// Uses a layer twice, once in a nested backward, and leaves one out if the batch is short.
at::Tensor odd_loss(const Net& net, const at::Tensor& x) {
  const auto inner =
      recomputed([&net](const at::Tensor& y) { return net.layer(0, y); }, net.layer(0, x));
  return x.size(0) > 2 ? net.loss({1, 2}, inner) : net.loss({2}, inner);
}

RANKS_TEST(Capture, GivesTheOneDeviceResult) {
  constexpr int kSteps = 12;
  const auto rows_of = [](int of_rank, int step, int part) {
    return 1 + (of_rank + step / 2 + part) % 3;
  };
  const auto parts_of = [](int step) { return step % 3 == 0 ? 1 : 2; };
  Captured run(rank, {.loss_scale = LossScale{}, .distributed = {.bucket_bytes = 200}});
  Capture pass = run.plugin.capture(
      [&](const Tensors& x) {
        return Tensors{odd_loss(run.net, x[0]), x[0]};
      },
      {.check_every = 2});
  Net reference;
  const OptimizerPtr stock = make_adam(reference.parameters());
  const at::Tensor start = joined(reference.parameters());
  std::vector<at::Tensor> given, returned;
  for (int step = 0; step < kSteps; ++step) {
    double samples = 0;
    for (int part = 0; part < parts_of(step); ++part) {
      const int rows = rows_of(rank.number, step, part);
      const BackwardOptions options{.samples = rows, .sync = part + 1 == parts_of(step)};
      const auto x = batch(rank.number, step, part, rows);
      // Ranks need not agree on whether they replay.
      if (rank.number == 2) {
        run.plugin.backward(odd_loss(run.net, x), options);
      } else {
        given.push_back(x);
        returned.push_back(pass({x}, options)[1]);
      }
      for (int r = 0; r < rank.size; ++r) {
        const int count = rows_of(r, step, part);
        (odd_loss(reference, batch(r, step, part, count)) * count).backward();
        samples += count;
      }
    }
    run.plugin.finalize_gradients();
    for (const at::Tensor& grad : grads_of(reference.parameters())) {
      if (grad.defined()) grad.div_(samples);
    }
    EXPECT_LE(relative_error(joined(grads_of(run.net.parameters())),
                             joined(grads_of(reference.parameters()))),
              1e-5)
        << step;
    run.plugin.step();
    stock->step();
    stock->zero_grad();
  }
  EXPECT_LE(
      relative_error(joined(run.net.parameters()) - start, joined(reference.parameters()) - start),
      1e-4);
  expect_replicas_equal(rank.world(), run.net.parameters());
  EXPECT_TRUE(joined(returned).equal(joined(given))) << "a later call overwrote a result";
  EXPECT_EQ(pass.refusal(), "");
  if (rank.number != 2) EXPECT_GE(pass.replays(), 6);
}

RANKS_TEST(Capture, GivesTheEagerBitsThroughOverflowsAndHooks, .sizes = {1, 2}) {
  const auto train = [&](bool captures) {
    Captured run(rank,
                 {.opt_level = OptLevel::O2, .half_dtype = at::kHalf, .accumulation_steps = 2});
    std::string trace;
    run.plugin.before_forward([&] { trace += "b"; });
    run.plugin.after_forward([&] { trace += "a"; });
    run.plugin.on_update([&](const StepResult&) { run.net.weights[0].detach().clamp_(-0.3, 0.3); });
    Capture pass = run.plain();
    std::vector<at::Tensor> losses;
    for (int call = 0; call < 20; ++call) {
      run.optimizer->zero_grad();
      const auto x = batch(rank.number, call) * (call == 11 && rank.number == 0 ? NAN : 1);
      losses.push_back(captures ? pass({x})[0]
                                : run.plugin.forward([&] { return run.net.loss(x); }));
      if (!captures) run.plugin.backward(losses.back());
      trace += run.plugin.step().overflowed() ? "o" : "";
    }
    EXPECT_EQ(pass.replays(), captures ? 17 : 0);
    EXPECT_THAT(trace, mentions("o"));
    return std::pair{trace,
                     at::cat({joined(losses).nan_to_num(), joined(run.plugin.master_params())})};
  };
  const auto [trace, values] = train(true);
  const auto [eager_trace, eager_values] = train(false);
  EXPECT_EQ(trace, eager_trace);
  EXPECT_TRUE(values.equal(eager_values));
}

RANKS_TEST(Capture, NamesWhatRulesItOutAndStillTrains, .sizes = {2}) {
  using Term = std::function<at::Tensor(Captured&, const at::Tensor& x)>;
  const auto expect_refusal = [&](const Term& term, const auto& reason) {
    Captured run(rank);
    Captured eager(rank);
    Capture pass = run.plugin.capture([&](const Tensors& x) { return Tensors{term(run, x[0])}; });
    run.train(pass, 5);
    for (int step = 0; step < 5; ++step) {
      eager.plugin.backward(term(eager, batch(rank.number, step)));
      eager.plugin.step();
    }
    EXPECT_EQ(pass.replays(), 0);
    EXPECT_THAT(pass.refusal(), reason);
    EXPECT_THAT(rank.log(), mentions("runs eagerly", pass.refusal()));
    EXPECT_LE(relative_error(joined(run.net.parameters()), joined(eager.net.parameters())), 1e-6);
  };
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        return c.net.loss(x) * (x.max().item<float>() > 9 ? 2 : 1);
      },
      mentions("aten::_local_scalar_dense reads a value"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) { return c.net.layer(0, x).index({x > 0}).sum(); },
      mentions("aten::index reads a value"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        return during_backward(c.net.loss(x), [x] { x.nonzero(); });
      },
      mentions("aten::nonzero"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) { return c.net.loss(x) * (0.5 * c.plugin.steps()); },
      mentions("aten::mul", "was 0.5 and is now 1", "as an input"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        return c.net.loss(c.plugin.steps() % 2 == 0 ? x.sin() : x.cos());
      },
      mentions("was aten::cos and is now aten::sin"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        const Tensors both{x.sin(), x.cos()};
        return c.net.loss(both[0] - both[c.plugin.steps() % 2]);
      },
      mentions("aten::sub", "the body's result"));
  const Tensors labels = seeded({5, 4, kWidth}, 5).unbind();
  expect_refusal(
      [&](Captured& c, const at::Tensor& x) { return c.net.loss(x - labels[c.plugin.steps()]); },
      mentions("argument 'other'", "from outside the body"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        c.plugin.world().barrier();
        return c.net.loss(x);
      },
      mentions("collective"));
  const at::Tensor stray = seeded({kWidth}, 9).requires_grad_();
  expect_refusal([&](Captured& c, const at::Tensor& x) { return c.net.loss(x + stray); },
                 mentions("shape [6]", "does not train"));
  expect_refusal(
      [](Captured& c, const at::Tensor& x) {
        if (c.plugin.steps() == 2) c.net.biases[1].register_hook([](const at::Tensor&) {});
        return c.net.loss(x);
      },
      mentions("'b1' has an autograd hook"));
}

RANKS_TEST(Capture, LooksAtMoreThanOneStepsMicroBatches, .sizes = {1}) {
  Captured run(rank, {.accumulation_steps = 5});
  Capture pass = run.plugin.capture(
      [&](const Tensors& x) { return Tensors{run.net.loss(x[0] + run.plugin.steps())}; });
  run.train(pass, 10);
  EXPECT_EQ(pass.replays(), 0);
  EXPECT_THAT(pass.refusal(), mentions("was 0 and is now 1"));
}

RANKS_TEST(Capture, NeverRepeatsWhatOnlyTheRecordedRunDid, .sizes = {1}) {
  Captured run(rank);
  Capture pass = run.plugin.capture([&](const Tensors& x) {
    return Tensors{run.net.loss(x[0]) * (run.plugin.steps() == 3 ? 2 : 1)};
  });
  run.train(pass, 8);
  EXPECT_LE(pass.replays(), 1);
  EXPECT_THAT(pass.refusal(), mentions("was 1 and is now 2"));
}

RANKS_TEST(Capture, CatchesABodyThatStartsToChange) {
  Captured run(rank);
  double beta = 1;
  Capture pass = run.plugin.capture(
      [&](const Tensors& x) { return Tensors{run.net.loss(x[0]) * beta}; }, {.check_every = 4});
  run.train(pass, 10);
  if (rank.number == 1) beta = 2;
  run.train(pass, 2);
  const at::Tensor before = joined(run.net.parameters());
  const auto checked_step = [&] { run.train(pass, 1); };
  EXPECT_THAT(rank.number == 1 ? thrown<UsageError>(checked_step) : thrown<PeerError>(checked_step),
              mentions("steps 9 to 12 are in doubt", "was 1 and is now 2"));
  EXPECT_TRUE(joined(run.net.parameters()).equal(before));
  run.train(pass, 3);
  if (rank.number == 1) EXPECT_EQ(pass.replays(), 8);
  expect_replicas_equal(rank.world(), run.net.parameters());
}

RANKS_TEST(Capture, StartsAgainWhenWhatItReadsIsReplaced, .sizes = {2}) {
  Captured run(rank);
  at::Tensor offset = seeded({kWidth}, 1);
  Capture pass =
      run.plugin.capture([&](const Tensors& x) { return Tensors{run.net.loss(x[0] + offset)}; });
  run.train(pass, 4);
  const auto replays_after = [&](const std::function<void()>& change) {
    change();
    const std::int64_t before = pass.replays();
    run.train(pass, 4);
    return pass.replays() - before;
  };
  EXPECT_EQ(replays_after([&] { offset.mul_(2); }), 4);
  EXPECT_EQ(replays_after([&] { run.plugin.save(rank.folder); }), 4);
  EXPECT_EQ(replays_after([&] { offset = offset * 2; }), 1);
  EXPECT_EQ(replays_after([&] { run.net.eval(); }), 1);
  EXPECT_EQ(replays_after([&] { run.plugin.load(rank.folder); }), 1);
  const at::Tensor old = run.net.weights[0].detach();
  EXPECT_EQ(replays_after([&] { run.net.weights[0].set_data(old.clone()); }), 1);
  EXPECT_EQ(replays_after([&] { run.net.biases[0].set_requires_grad(false); }), 1);
  // The layout grows inside the first of these calls, which then runs the body after all.
  run.optimizer->add_param_group(Tensors{seeded({3}, 2).requires_grad_()});
  EXPECT_EQ(replays_after([] {}), 1);
  EXPECT_EQ(replays_after([] {}), 4);
  EXPECT_EQ(pass.refusal(), "");

  for (int i = 0; i < 10; ++i) {
    run.net.train(i % 2 == 0);
    run.train(pass, 1);
  }
  EXPECT_THAT(pass.refusal(), mentions("keeps changing"));
}

RANKS_TEST(Capture, RunsShapesPastItsLimitEagerly, .sizes = {1}) {
  Captured run(rank);
  Capture pass = run.plain({.max_graphs = 2});
  for (const std::int64_t rows : {1, 2, 3}) run.train(pass, 5, rows);
  EXPECT_EQ(pass.replays(), 4);
  EXPECT_THAT(rank.log(), mentions("max_graphs = 2"));
}

RANKS_TEST(Capture, RefusesBadCalls, .sizes = {1}) {
  Captured run(rank);
  Capture pass = run.plain();
  const auto x = batch(0, 0);
  EXPECT_THAT(thrown<UsageError>([&] { run.plain({.check_every = 0}); }), mentions("check_every"));
  EXPECT_THAT(thrown<UsageError>([&] { pass({x, at::Tensor()}); }), mentions("input 1"));
  EXPECT_THAT(thrown<UsageError>([&] { pass({x.clone().requires_grad_()}); }),
              mentions("detach()"));
  EXPECT_THAT(thrown<UsageError>([&] { pass({x}, {.retain_graph = true}); }),
              mentions("keep its graph"));
  EXPECT_THAT(
      thrown<UsageError>([&] { run.plugin.capture([](const Tensors&) { return Tensors{}; })({}); }),
      mentions("return the loss"));
  run.train(pass, 4);
  run.plugin.detach();
  EXPECT_THAT(thrown<UsageError>([&] { pass({x}); }), mentions("detached"));
}

}  // namespace
}  // namespace lockstep::test
