// The Step's sequence, over peers and an updater that only note what they are asked.

#include <lockstep/training/detail/step/step.h>

#include "training/fixture.h"

namespace lockstep::test {
namespace {

using detail::HostCode;
using detail::Occasion;

/// Stands for two ranks that do the same.
struct Script final : detail::Peers, detail::Updater, detail::StepHooks {
  using Peers::Peers;

  void admit(detail::Participant& of) override { member = &of; }
  detail::Verdict meet(Occasion occasion, const std::function<detail::Report()>& report,
                       const CallSite& site) override {
    trace += std::array{"round ", "finalize ", "step "}.at(static_cast<int>(occasion));
    detail::Verdict verdict = Peers::meet(occasion, report, site);
    verdict.sum.tally.units *= 2;
    verdict.sum.tally.shares *= 2;
    verdict.sum.tally.samples *= 2;
    verdict.sum.opening_samples *= 2;
    verdict.host_failed = occasion != Occasion::round && member->host_code().failed();
    return verdict;
  }
  void average(const std::function<void(detail::BackwardListener*)>& backward) override {
    trace += "average ";
    Peers::average(backward);
    work.gradients.end_round(std::vector<std::int64_t>(4, 1));
  }
  bool any_failed(const HostCode& host, const std::string&, const CallSite&) override {
    trace += "conclude ";
    return host.failed();
  }

  at::Tensor status() const override { return flags; }
  void finalize(double factor) override {
    trace += c10::str("final*", factor, ' ');
    work.gradients.show_final(false);
  }
  void discard() override { trace += "discard "; }
  Update update(Peers&, double factor, bool, std::int64_t number) override {
    trace += c10::str("update*", factor, ' ');
    return {std::make_shared<detail::Outcome>(detail::Outcome::Kind::attempted, number, flags)};
  }

  void describe(Occasion, detail::Report& report) override {
    report.summary.gradient_hooks = report.summary.later_hooks = hooked;
  }
  void hook(HostCode& host, const std::string& name) {
    if (hooked) trace += name + " ";
    if (name == failing) host.run([&] { throw std::runtime_error(std::exchange(failing, "")); });
  }
  void begin_step(HostCode& host) override { hook(host, "begin"); }
  void gradients_final(HostCode& host) override { hook(host, "gradients"); }
  void result_known(HostCode& host, const StepResult&) override { hook(host, "result"); }
  void end_step(HostCode& host, const StepResult&) override { hook(host, "end"); }

  detail::Participant* member = nullptr;
  at::Tensor flags = at::zeros({sizeof(kernels::Status) / sizeof(double)}, c10::kDouble);
  std::string trace;
  bool hooked = false;
  std::string failing;
};

struct Scripted : Bench {
  explicit Scripted(detail::Config config = {}) : Bench((config.ranks = 2, config)) {}

  void backward(const BackwardOptions& options = {}) { step.backward({loss(), options}, {}); }
  StepResult train() {
    backward();
    return step.step({});
  }
  std::string trace() { return std::exchange(script.trace, ""); }

  Script script{work};
  detail::Step step{work, script, script, &script};
};

TEST(Step, APlainOneTakesTwoMeetings) {
  Scripted run;
  EXPECT_TRUE(run.train().applied());
  EXPECT_EQ(run.trace(), "round average step update*1 ");
  EXPECT_FALSE(run.net.weights[0].grad().defined());

  EXPECT_TRUE(run.step.step({}).skipped());
  EXPECT_EQ(run.trace(), "step ");
  EXPECT_EQ(run.step.progress().steps, 2);
  EXPECT_EQ(run.step.progress().updates, 1);
}

TEST(Step, RanksMeetAfterTheirHooks) {
  Scripted run;
  run.script.hooked = true;
  run.train();
  EXPECT_EQ(run.trace(),
            "round average begin step final*1 gradients step update*1 result end conclude ");

  run.backward();
  EXPECT_TRUE(run.step.finalize({}) && run.step.finalize({}));
  run.step.step({});
  EXPECT_EQ(
      run.trace(),
      "round average finalize final*1 gradients conclude begin step update*1 result end conclude ");
}

TEST(Step, MicroBatchesStayLocalAndShareADivisor) {
  Scripted run({{.accumulation_steps = 4}});
  for (int micro = 0; micro < 3; ++micro) EXPECT_TRUE(run.train().accumulating());
  EXPECT_EQ(run.trace(), "");
  EXPECT_EQ(run.train().step(), 1);
  EXPECT_EQ(run.trace(), "round average step update*0.25 ");

  run.train();
  run.train();
  EXPECT_TRUE(run.step.flush({}).applied());
  EXPECT_EQ(run.trace(), "step average update*0.5 ");

  EXPECT_FALSE(run.step.finalize({}));
  EXPECT_THAT(thrown<UsageError>([&] { run.step.flush({}); }), mentions("end_accumulation()"));
}

TEST(Step, SampleCountsSetTheDivisorAndAnEmptyBatchDoesNot) {
  Scripted run;
  run.backward({.samples = 2});
  run.backward({.samples = 6});
  run.step.step({});
  EXPECT_THAT(run.trace(), testing::EndsWith("update*0.25 "));
  EXPECT_EQ(run.step.progress().reference, 8);

  run.backward({.samples = 0});
  run.train();
  EXPECT_THAT(run.trace(), testing::EndsWith("update*1 "));
}

TEST(Step, GivingUpFinalGradientsTellsTheUpdater) {
  Scripted run;
  run.backward();
  run.step.finalize({});
  run.trace();
  run.optimizer.zero_grad();
  EXPECT_FALSE(run.step.has_final_gradients());
  EXPECT_EQ(run.trace(), "discard ");
  EXPECT_EQ(run.step.progress().steps, 0);
}

TEST(Step, AFailureCountsTheStepOnlyAfterItsUpdate) {
  for (const auto& [hook, steps] :
       {std::pair{"begin", 0}, {"gradients", 0}, {"result", 1}, {"end", 1}}) {
    Scripted run;
    run.script.hooked = true;
    run.script.failing = hook;
    EXPECT_EQ(thrown<std::runtime_error>([&] { run.train(); }), hook);
    EXPECT_EQ(run.step.progress().steps, steps) << hook;
    EXPECT_EQ(run.step.why_unfinished("save()"), std::nullopt);
    EXPECT_EQ(run.train().step(), steps + 1);
  }
}

TEST(Step, TheGateDeliversALateResultOnce) {
  Scripted run({.deferred = true});
  run.script.hooked = true;
  run.train();
  EXPECT_THAT(run.trace(), testing::EndsWith("update*1 end conclude "));
  EXPECT_EQ(run.step.progress().updates, 0);
  run.step.meet_between_steps("save()", {});
  run.step.synchronize();
  EXPECT_EQ(run.trace(), "result conclude ");
  EXPECT_EQ(run.step.progress().updates, 1);

  run.train();
  run.script.failing = "result";
  run.step.read_result();
  EXPECT_EQ(thrown<std::runtime_error>([&] { run.step.meet_between_steps("save()", {}); }),
            "result");
}

TEST(Step, IsUnfinishedWhileItHasGradients) {
  Scripted run({{.accumulation_steps = 2}});
  const auto reason = [&] { return run.step.why_unfinished("save()").value_or(""); };
  run.loss().backward();
  EXPECT_THAT(reason(), mentions("save() was called between a backward and its step"));
  run.optimizer.zero_grad();
  EXPECT_EQ(reason(), "");
  run.step.step({});
  EXPECT_THAT(reason(), mentions("micro-batches", "flush()"));
}

TEST(Step, OverflowsInARowReachTheirLimit) {
  Scripted run({.options = {.max_consecutive_skips = 3}, .deferred = true});
  const auto train = [&](bool overflow) {
    run.script.flags = run.script.flags.clone();
    run.script.flags[offsetof(kernels::Status, overflow) / sizeof(double)] = overflow ? 1 : 0;
    run.train();
  };
  for (const bool overflow : {true, true, false, true, true}) train(overflow);
  EXPECT_THAT(thrown<TrainingError>([&] { train(true); }), mentions("3 steps in a row"));
  EXPECT_EQ(run.step.progress().updates, 1);
}

TEST(Step, RefusesACallFromInsideItsBackward) {
  Scripted run;
  std::string refusal;
  const auto loss = during_backward(
      run.loss(), [&] { refusal = thrown<UsageError>([&] { run.step.step({}); }); });
  run.step.backward({loss}, {});
  EXPECT_THAT(refusal, mentions("step()", "inside its own backward"));
  EXPECT_TRUE(run.step.step({}).applied());
}

}  // namespace
}  // namespace lockstep::test
