#include "training/fixture.h"

namespace lockstep::test {
namespace {

/// Every parameter shows a gradient that the auditor has recorded.
struct Audited : Bench {
  explicit Audited(const detail::Config& config, bool averaged = false) : Bench(config) {
    work.manage_trained();
    auditor.record_optimizers();
    work.passes.run({loss()}, nullptr);
    if (averaged) work.gradients.end_round(std::vector<std::int64_t>(4, 1));
    auditor.record();
  }
  detail::Auditor::Findings inspect(bool is_final = false) {
    return auditor.inspect(is_final, true);
  }

  detail::Auditor& auditor = work.auditor;
  at::Tensor weight = net.weights[0];
};

TEST(Auditor, FindsNothingInUntouchedGradients) {
  Audited run({.ranks = 2, .scaled = true});
  const auto findings = run.inspect();
  EXPECT_FALSE(findings.discarded || findings.edited ||
               run.auditor.take_assigned(false, [] { return 1.0; }));
  EXPECT_EQ(run.auditor.problem(), "");
}

TEST(Auditor, GradientsAreDiscardedOnlyWhenNoneIsLeft) {
  for (const bool set_to_none : {false, true}) {
    Audited run({.ranks = 2}, true);
    set_to_none ? run.weight.mutable_grad().reset() : void(run.weight.grad().zero_());
    EXPECT_FALSE(run.inspect().discarded);
    EXPECT_EQ(run.auditor.change(0), set_to_none ? detail::kDropped : detail::kZeroed);
    EXPECT_EQ(run.auditor.change(1), detail::kUnchanged);
    EXPECT_EQ(run.work.gradients.slot(0).present(), !set_to_none);

    run.optimizer.zero_grad(!set_to_none);
    const auto findings = run.inspect();
    EXPECT_TRUE(findings.discarded && !findings.edited);
    EXPECT_EQ(run.auditor.problem(), "");
  }
}

TEST(Auditor, EqualEditsToAnAverageGetEqualFingerprints) {
  const auto change = [](const std::function<void(at::Tensor&)>& edit) {
    Audited run({.ranks = 2}, true);
    const at::Tensor before = run.weight.grad().clone();
    edit(run.weight.mutable_grad());
    EXPECT_TRUE(run.inspect().edited);
    EXPECT_FALSE(run.work.gradients[0].equal(before));
    EXPECT_EQ(run.auditor.problem(), "");
    return run.auditor.change(0);
  };
  const std::int64_t doubled = change([](at::Tensor& grad) { grad.mul_(2); });
  EXPECT_GE(doubled, detail::kFirstEdit);
  EXPECT_EQ(change([](at::Tensor& grad) { grad = grad * 2; }), doubled);
  // This leaves the version counter alone.
  EXPECT_EQ(change([](at::Tensor& grad) { grad.data().mul_(2); }), doubled);
  EXPECT_NE(change([](at::Tensor& grad) { grad.mul_(3); }), doubled);
}

TEST(Auditor, AnEditIsAProblemUntilTheValuesAreTrue) {
  const auto problem = [](const detail::Config& config, bool is_final) {
    Audited run(config);
    run.weight.grad().mul_(2);
    run.inspect(is_final);
    return run.auditor.problem();
  };
  EXPECT_THAT(problem({.scaled = true}, false), mentions("'w0'", "still loss-scaled"));
  EXPECT_THAT(problem({.ranks = 2}, false), mentions("'w0'", "not yet averaged"));
  EXPECT_EQ(problem({}, false), "");
  EXPECT_EQ(problem({.ranks = 2, .scaled = true}, true), "");
}

TEST(Auditor, TakesInAssignedGradients) {
  Audited run({});
  run.work.gradients.clear();
  run.weight.mutable_grad() = at::ones_like(run.weight);
  EXPECT_TRUE(run.auditor.take_assigned(false, [] { return 1.0; }));
  EXPECT_TRUE(run.work.gradients.slot(0).has_local());
  EXPECT_TRUE(run.work.gradients[0].equal(at::ones_like(run.weight)));
  EXPECT_FALSE(run.inspect().edited);

  run.net.biases[0].mutable_grad() = at::ones_like(run.weight);
  EXPECT_FALSE(run.auditor.take_assigned(false, [] { return 1.0; }));
  EXPECT_THAT(run.auditor.problem(), mentions("'b0'", "another shape"));
  run.auditor.clear();
  EXPECT_EQ(run.auditor.problem(), "");
}

TEST(Auditor, TellsAStrayOptimizerStepFromAWriteToTheWeights) {
  Audited written({.ranks = 2});
  for (const auto& parameter : written.net.parameters()) parameter.detach().add_(1);
  written.inspect();
  EXPECT_EQ(written.auditor.problem(), "");

  for (const bool zeroed : {false, true}) {
    Audited run({.ranks = 2});
    run.optimizer.step();
    if (zeroed) run.optimizer.zero_grad();
    run.inspect();
    EXPECT_THAT(run.auditor.problem(), mentions(zeroed ? "not final" : "applied again"));
    EXPECT_EQ(run.auditor.urgent(), zeroed);
  }
}

}  // namespace
}  // namespace lockstep::test
