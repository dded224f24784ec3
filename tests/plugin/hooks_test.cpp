#include <torch/optim/schedulers/step_lr.h>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

struct Hooked {
  explicit Hooked(Rank& rank, const PluginOptions& options = {})
      : number(rank.number), plugin(rank.world(), net, optimizer, options) {}

  /// Rank 0 makes the step overflow if asked to.
  StepResult step(bool overflow = false) {
    loss =
        plugin.forward([&] { return net.loss(batch(number, static_cast<int>(plugin.steps()))); });
    plugin.backward(overflow && number == 0 ? loss * NAN : loss);
    if (before_step) before_step();
    const StepResult result = plugin.step();
    plugin.synchronize();
    return result;
  }
  double lr() const { return optimizer.param_groups()[0].options().get_lr(); }

  int number;
  Net net;
  torch::optim::SGD optimizer{net.parameters(), 1};
  Plugin plugin;
  at::Tensor loss;
  std::function<void()> before_step;
};

RANKS_TEST(Hooks, RunInTheStatedOrderUntilRemoved, .sizes = {2}) {
  Hooked run(rank);
  std::string trace;
  const auto note = [&](const char* word) { return [&, word](const auto&...) { trace += word; }; };
  const std::vector<HookHandle> handles{
      run.plugin.on_step(note("step ")),         run.plugin.on_overflow(note("overflow ")),
      run.plugin.on_update(note("update ")),     run.plugin.on_gradients(note("first ")),
      run.plugin.on_gradients(note("second ")),  run.plugin.after_forward(note("after ")),
      run.plugin.before_forward(note("before "))};
  run.step();
  run.step(true);
  EXPECT_EQ(trace,
            test_device().is_cpu() && std::getenv("LOCKSTEP_TEST_DEFER") == nullptr
                ? "before after first second update step before after first second overflow step "
                : "before after first second step update before after first second step overflow ");

  trace.clear();
  for (const auto& handle : handles) handle.remove();
  HookHandle once;
  once = run.plugin.on_step([&](const StepResult&) {
    trace += "once";
    once.remove();
  });
  run.step();
  run.step();
  EXPECT_EQ(trace, "once");
}

RANKS_TEST(Hooks, OnUpdateWritesReachTheNextForward, .sizes = {2}) {
  Hooked run(rank);
  const at::Tensor& weight = run.net.weights[0];
  run.plugin.on_update([&](const StepResult&) { weight.detach().clamp_(-0.125, 0.125); });
  run.plugin.backward(run.net.loss(batch(rank.number, 0)));
  run.plugin.step();
  EXPECT_EQ(run.plugin.forward([&] { return weight.abs().max().item<double>(); }), 0.125);
}

RANKS_TEST(Hooks, SeeAndEditFinalGradients, .sizes = {2}) {
  Hooked run(rank, {.loss_scale = LossScale{}});
  Net reference;
  reference.loss(at::cat({batch(0, 0), batch(1, 0)})).backward();
  EXPECT_THAT(thrown<UsageError>([&] { run.plugin.grad_norms(); }),
              mentions("finalize_gradients()"));
  run.plugin.on_gradients([&] {
    std::vector<at::Tensor> norms;
    for (const auto& parameter : reference.parameters()) norms.push_back(parameter.grad().norm());
    EXPECT_LE(relative_error(run.plugin.grad_norms(), joined(norms)), 1e-5);
    run.net.weights[0].grad().mul_(3);
    run.net.weights[1].mutable_grad() = at::ones_like(run.net.weights[1]);
    run.net.weights[2].mutable_grad().reset();
  });
  run.step();
  EXPECT_LE(
      relative_error(reference.weights[0] - run.net.weights[0], 3 * reference.weights[0].grad()),
      1e-4);
  EXPECT_TRUE(run.net.weights[1].equal(reference.weights[1] - 1));
  EXPECT_TRUE(run.net.weights[2].equal(reference.weights[2]));
}

RANKS_TEST(Hooks, SchedulersFollowAppliedUpdatesAndResume, .sizes = {2}) {
  {
    Hooked run(rank);
    torch::optim::StepLR scheduler(run.optimizer, 2, 0.5);
    run.plugin.add_scheduler(scheduler);
    for (const bool overflow : {true, false, true, true, false, false}) run.step(overflow);
    EXPECT_EQ(run.lr(), 0.5);
    run.plugin.save(rank.folder);
  }
  Hooked run(rank);
  torch::optim::StepLR scheduler(run.optimizer, 2, 0.5);
  const HookHandle handle = run.plugin.add_scheduler(scheduler);
  run.plugin.load(rank.folder);
  run.step();
  EXPECT_EQ(run.lr(), 0.5);
  run.step();
  EXPECT_EQ(run.lr(), 0.25);
  handle.remove();
  run.step();
  run.step();
  EXPECT_EQ(run.lr(), 0.25);
}

RANKS_TEST(Hooks, WarmUpIgnoresSkippedSteps, .sizes = {2}) {
  const auto warm_up = [](std::int64_t updates) { return static_cast<double>(updates + 1) / 8; };
  Hooked run(rank);
  const hooks::LrSchedule schedule(run.plugin, warm_up);
  EXPECT_EQ(run.lr(), 0.125);
  for (const bool overflow : {true, true, false, true, false}) run.step(overflow);
  EXPECT_EQ(run.lr(), 0.375);
  run.plugin.save(rank.folder);

  Hooked resumed(rank);
  const hooks::LrSchedule again(resumed.plugin, warm_up);
  resumed.plugin.load(rank.folder);
  resumed.step();
  EXPECT_EQ(resumed.lr(), 0.5);
}

RANKS_TEST(Hooks, WeightAverage, .sizes = {2}) {
  const PluginOptions options{.opt_level = OptLevel::O2, .distributed = {.checksum_every = 1}};
  Hooked run(rank, options);
  Hooked plain(rank, options);
  hooks::WeightAverage average(run.plugin, 0.75);
  at::Tensor expected;
  for (const bool overflow : {false, false, true, false}) {
    run.step(overflow);
    plain.step(overflow);
    const at::Tensor weight = run.net.weights[0].detach().to(c10::kFloat);
    if (!overflow) expected = expected.defined() ? 0.75 * expected + 0.25 * weight : weight;
    if (rank.number != 0) continue;
    const Scope swapped = average.swap_in();
    EXPECT_LE(relative_error(run.net.weights[0], expected), 1.0 / 256);
  }
  EXPECT_LE(relative_error(average.weights().tensors.at("w0"), expected), 1e-6);
  EXPECT_TRUE(joined(run.plugin.master_params()).equal(joined(plain.plugin.master_params())));

  run.plugin.save(rank.folder);
  hooks::WeightAverage loaded(plain.plugin, 0.75);
  plain.plugin.load(rank.folder);
  EXPECT_TRUE(loaded.weights().tensors.at("w0").equal(average.weights().tensors.at("w0")));
  EXPECT_THAT(thrown<UsageError>([&] { const hooks::WeightAverage bad(run.plugin, 1); }),
              mentions("below 1"));
  EXPECT_THAT(thrown<UsageError>([&] { const hooks::WeightAverage twice(run.plugin, 0.5); }),
              mentions("already added"));
}

RANKS_TEST(Hooks, MetricsLog, .sizes = {2}) {
  Hooked run(rank);
  std::vector<std::string> lines;
  hooks::MetricsLog metrics(run.plugin, {"loss", "rare"},
                            [&](const std::string& line) { lines.push_back(line); });
  run.before_step = [&] {
    metrics.record("loss", at::scalar_tensor(4 * rank.number), 1 + 2 * rank.number);
  };
  run.step(true);
  if (rank.number == 1) run.step();
  run.plugin.join();
  EXPECT_THAT(thrown<UsageError>([&] { metrics.record("los", run.loss); }), mentions("loss, rare"));
  if (rank.number != 0) {
    EXPECT_TRUE(lines.empty());
    return;
  }
  ASSERT_EQ(lines.size(), 2);
  EXPECT_EQ(
      lines[0],
      R"({"step":1,"loss":3,"rare":null,"lr":1,"grad_norm":null,"loss_scale":1,"skipped":true})");
  EXPECT_THAT(lines[1], mentions(R"({"step":2,"loss":4,"rare":null,"lr":1,"grad_norm":0.)",
                                 R"("skipped":false})"));
}

RANKS_TEST(Hooks, LateOnesGiveWhatPromptOnesDo) {
  const auto train = [&](Timing timing) {
    Hooked run(rank, {.opt_level = OptLevel::O2});
    std::vector<std::string> lines;
    const hooks::LrSchedule schedule(run.plugin, [](std::int64_t n) { return 1.0 / (2.0 + n); });
    hooks::WeightAverage average(run.plugin, 0.5);
    hooks::MetricsLog metrics(
        run.plugin, {"loss", "lr"}, [&](const std::string& line) { lines.push_back(line); },
        timing);
    run.plugin.before_step([&] { metrics.record("lr", at::scalar_tensor(run.lr())); });
    run.plugin.on_update([](const StepResult&) {}, timing);
    // A forward that writes to a weight must not reach the average of the step before.
    run.plugin.before_forward([&] {
      if (run.plugin.steps() < 6) run.net.biases[0].detach().mul_(0.5);
    });
    for (int step = 0; step < 8; ++step) {
      if (rank.number == 0 && step == 6) break;
      const auto loss = run.plugin.forward([&] { return run.net.loss(batch(rank.number, step)); });
      run.plugin.backward(step % 3 == 0 && rank.number == 1 ? loss * NAN : loss);
      metrics.record("loss", loss, 1 + rank.number);
      // The log has taken its copy.
      loss.detach().zero_();
      run.plugin.step();
    }
    run.plugin.world().join();
    metrics.flush();
    metrics.flush();
    EXPECT_EQ(lines.size(), rank.number == 0 ? 8 : 0);
    return std::pair{lines, average.weights().tensors.at("b0")};
  };
  const auto [lines, average] = train(Timing::late);
  const auto [prompt_lines, prompt_average] = train(Timing::prompt);
  EXPECT_EQ(lines, prompt_lines);
  EXPECT_TRUE(average.equal(prompt_average));
  if (rank.number == 0) EXPECT_THAT(lines.at(4), mentions(R"("step":5,)", R"("lr":0.25,)"));
}

RANKS_TEST(Hooks, StateIsCheckedOnAllRanksBeforeAnythingIsLoaded, .sizes = {2}) {
  Hooked run(rank);
  std::string note = "a \"quoted\"\nline";
  bool refuse = true;
  run.plugin.add_state("notes",
                       {.save =
                            [&] {
                              return StateDict{.values = {{"note", note}}};
                            },
                        .check =
                            [&](const StateDict&) {
                              if (refuse && rank.number == 1) throw std::runtime_error("not mine");
                            },
                        .load = [&](const StateDict& state) { note = state.values.at("note"); }});
  run.plugin.save(rank.folder);
  run.step();
  note.clear();
  const at::Tensor before = joined(run.net.parameters());
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.load(rank.folder); }), mentions("not mine"));
  EXPECT_TRUE(note.empty() && joined(run.net.parameters()).equal(before));

  refuse = false;
  run.plugin.load(rank.folder);
  EXPECT_EQ(note, "a \"quoted\"\nline");
  EXPECT_EQ(run.plugin.steps(), 0);
}

RANKS_TEST(Hooks, AnAverageOfAnotherShapeIsRefused, .sizes = {1}) {
  Hooked other(rank), run(rank);
  other.plugin.add_state("weight_average", {[] {
                                              return StateDict{{{"w0", at::ones({2})}}};
                                            },
                                            {},
                                            [](const StateDict&) {}});
  const hooks::WeightAverage average(run.plugin, 0.5);
  const auto checkpoint = other.plugin.save(rank.folder);
  EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.load(checkpoint); }),
              mentions("its average of 'w0' has another shape"));
}

}  // namespace
}  // namespace lockstep::test
