// Replicas stay identical only if the bits do not depend on who computes them.

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>

#include <cfenv>

#include "kernels/engines.h"

namespace lockstep::kernels::testing {
namespace {

struct Outcome {
  at::Tensor norms;
  at::Tensor bytes;
};

struct Conditions {
  int threads = 1;
  int offset = 0;
  int rounding = FE_TONEAREST;
  /// A GPU sums its norms in another order.
  bool lamb = true;
};

/// Gradients span 25 orders of magnitude, so some second moments fall among the subnormals.
Outcome train(const EngineKind& kind, Conditions conditions = {}) {
  at::manual_seed(2);
  Engine engine(kind);
  using namespace torch::optim;
  std::vector<std::pair<std::int64_t, Recipe>> work{
      {0, adam(3)},
      {45, make_recipe<AdamWRule>(AdamWOptions(0.01).amsgrad(true), 3)},
      {77, make_recipe<RmspropRule>(RMSpropOptions().momentum(0.5).centered(true), 3)},
      {78, make_recipe<AdagradRule>({}, 3)},
      {1030, sgd(SGDOptions(0.01).momentum(0.9).weight_decay(0.01), 3)},
      {kChunkSize + 7, make_recipe<AdamWRule>(0.01, 3)}};
  if (conditions.lamb) work.emplace_back(2 * kChunkSize + 9, make_recipe<LambRule>({}, 3));
  std::vector<Parameter> parameters;
  std::vector<Segment> segments;
  for (const Layout layout : all_layouts()) {
    for (const auto& [size, recipe] : work) {
      const auto& parameter =
          parameters.emplace_back(engine, at::randn({size}), layout, conditions.offset);
      parameter.grad.copy_(at::randn({size}) * at::pow(10, at::rand({size}) * -25));
      segments.push_back(parameter.segment(recipe));
    }
  }
  std::vector<double> norms;
  at::Tensor each_norm;
  {
    const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] {
      at::set_num_threads(threads);
      std::fesetround(FE_TONEAREST);
    });
    at::set_num_threads(conditions.threads);
    std::fesetround(conditions.rounding);
    for (int step = 0; step < 2; ++step) {
      norms.push_back(engine.measure(segments, {.factor = 0.3}).norm);
      engine.update(segments);
    }
    each_norm = engine.norms(segments);
    EXPECT_EQ(std::fegetround(), conditions.rounding);
  }
  std::vector<at::Tensor> bytes;
  bytes.reserve(parameters.size());
  for (const Parameter& parameter : parameters) bytes.push_back(parameter.bytes());
  return {at::cat({at::tensor(norms, at::kDouble), each_norm}), at::cat(bytes)};
}

TEST_P(EveryEngine, UpdatesToTheBaselinesBitsAtAnyAlignment) {
  const Outcome aligned = train(GetParam());
  const Outcome unaligned = train(GetParam(), {.offset = 1});
  EXPECT_TRUE(train(GetParam(), {.lamb = false})
                  .bytes.equal(train(cpu_engines().front(), {.lamb = false}).bytes));
  EXPECT_TRUE(aligned.bytes.equal(unaligned.bytes));
  EXPECT_TRUE(aligned.norms.equal(unaligned.norms));
}

TEST(Determinism, InstructionSetThreadsAndRoundingModeChangeNoBit) {
  const Outcome expected = train(cpu_engines().front());
  for (const EngineKind& kind : cpu_engines()) {
    for (const Conditions conditions :
         {Conditions{}, {.threads = 2}, {.threads = 3}, {.rounding = FE_UPWARD}}) {
      const Outcome outcome = train(kind, conditions);
      EXPECT_TRUE(outcome.norms.equal(expected.norms)) << kind.name << ", " << conditions.threads;
      EXPECT_TRUE(outcome.bytes.equal(expected.bytes)) << kind.name << ", " << conditions.threads;
    }
  }
}

TEST(Determinism, TheHostKeepsItsSubnormals) {
  train(cpu_engines().back(), {.threads = 2});
  const auto halved = at::full({1 << 17}, std::numeric_limits<float>::min()) / 2;
  EXPECT_TRUE(halved.view(at::kInt).ne(0).all().item<bool>());
}

}  // namespace
}  // namespace lockstep::kernels::testing
