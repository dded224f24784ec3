// Pass 1, and the other calls that only read.

#include <cmath>
#include <set>

#include "kernels/engines.h"

namespace lockstep::kernels::testing {
namespace {

constexpr std::array kDtypes{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};

TEST_P(EveryEngine, NormsMatchLibTorchOverMixedDtypes) {
  std::vector<at::Tensor> grads;
  std::vector<at::Tensor> exact;
  std::vector<at::Tensor> norms;
  for (const auto dtype : kDtypes) {
    for (const auto size : awkward_sizes()) {
      for (const int offset : {0, 1}) {
        grads.push_back(engine.place(at::randn({size}).to(dtype), offset));
        exact.push_back(grads.back().cpu().to(at::kDouble));
        norms.push_back(exact.back().norm());
      }
    }
  }
  const auto segments = segments_of(grads);
  const Status l2 = engine.measure(segments);
  EXPECT_NEAR(l2.norm / at::cat(exact).norm().item<double>(), 1, 1e-12);
  EXPECT_EQ(l2.overflow, 0);
  EXPECT_EQ(l2.multiplier, 1);
  EXPECT_TRUE(at::allclose(engine.norms(segments), at::stack(norms), 1e-12, 0));
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const double largest = segments[i].size == 0 ? 0 : exact[i].abs().max().item<double>();
    EXPECT_EQ(engine.measure({&segments[i], 1}, {.norm = Norm::max}).norm, largest) << i;
  }
}

TEST_P(EveryEngine, CountsMoreChunksThanABlockHasThreads) {
  const auto ones = engine.place(at::ones({5}));
  EXPECT_EQ(engine.measure(std::vector(2000, segment_of(ones))).norm, 100);
}

TEST_P(EveryEngine, NothingToDoIsNoError) {
  engine.set_status({.norm = 3, .overflow = 1});
  const Status status = engine.measure({}, {.max_norm = 1});
  EXPECT_EQ(status.norm, 0);
  EXPECT_EQ(status.overflow, 0);
  EXPECT_EQ(status.multiplier, 1);
  engine.update({});
  engine.rescale({});
  EXPECT_EQ(engine.norms({}).numel(), 0);
  EXPECT_EQ(engine.checksums({}).numel(), 0);
  EXPECT_EQ(engine.norms(std::vector<Segment>(2)).abs().sum().item<double>(), 0);
}

TEST_P(EveryEngine, OneNonFiniteElementAnywhereIsAnOverflow) {
  constexpr std::int64_t kSize = kChunkSize + 67;
  for (const auto dtype : kDtypes) {
    const auto grad = engine.place(at::randn({kSize}).to(dtype));
    const auto larger = engine.place(at::full({3}, 100.0, dtype));
    const auto segments = segments_of({larger, grad, larger});
    for (const std::int64_t place : {0L, 21L, kChunkSize - 1, kChunkSize + 40, kSize - 1}) {
      for (const double bad : {kInfinity, -kInfinity, kNan}) {
        grad[place] = bad;
        for (const Norm norm : {Norm::l2, Norm::max}) {
          const Status status = engine.measure(segments, {.norm = norm, .max_norm = 1});
          EXPECT_EQ(status.overflow, 1) << dtype << " " << bad << " at " << place;
          EXPECT_TRUE(std::isnan(bad) ? std::isnan(status.norm) : status.norm == kInfinity);
          EXPECT_EQ(status.multiplier, 1);
        }
      }
      grad[place] = 0;
    }
    EXPECT_EQ(engine.measure(segments).overflow, 0);
  }
}

TEST_P(EveryEngine, LargeFiniteGradientsAreNoOverflow) {
  for (const auto& [dtype, value] :
       {std::pair{at::kFloat, 3e38}, {at::kBFloat16, 3e38}, {at::kHalf, 65504.0}}) {
    const auto grad = engine.place(at::full({100}, value, dtype));
    const auto clipped = engine.place(at::zeros({100}));
    const std::array segments{segment_of(grad, clipped)};
    const Status status = engine.measure(segments, {.max_norm = 1});
    EXPECT_EQ(status.overflow, 0);
    EXPECT_NEAR(status.norm / grad[0].item<double>(), 10, 1e-12);
    engine.rescale(segments);
    EXPECT_TRUE(at::allclose(clipped.cpu(), at::full({100}, 0.1))) << dtype;
  }
  const Status status =
      engine.measure(segments_of({engine.place(at::full({9}, 1e200, at::kDouble))}));
  EXPECT_EQ(status.overflow, 0);
  EXPECT_EQ(status.multiplier, 1);
}

TEST_P(EveryEngine, UnscalesThenClips) {
  const auto segments = segments_of({engine.place(at::tensor({3.0F, -4.0F}) * 65536 * 2)});
  engine.set_status({.scale = 65536});
  Status status = engine.measure(segments, {.factor = 0.5, .max_norm = 1});
  EXPECT_EQ(status.norm, 5);
  EXPECT_EQ(status.used_scale, 65536);
  EXPECT_DOUBLE_EQ(status.multiplier, 0.5 / 65536 / (5 + 1e-6));

  status = engine.measure(segments, {.factor = 0.5, .norm = Norm::max, .max_norm = 4.5});
  EXPECT_EQ(status.norm, 4);
  EXPECT_EQ(status.multiplier, 0.5 / 65536);

  status = engine.measure(segments, {.scaled = false});
  EXPECT_EQ(status.norm, 5 * 65536 * 2);
  EXPECT_EQ(status.multiplier, 1);
}

TEST_P(EveryEngine, ScaleFollowsThePolicyWithinItsBounds) {
  const auto clean = segments_of({engine.place(at::ones({1}))});
  const auto broken = segments_of({engine.place(at::full({1}, kNan))});
  const ScalerPolicy policy{.dynamic = true, .min_scale = 3, .max_scale = 16, .interval = 2};
  engine.set_status({.scale = 8});
  double scale = 8;
  // Whether the step overflows, and the scale after it.
  const std::vector<std::pair<bool, double>> script{
      {false, 8}, {false, 16}, {false, 16}, {false, 16}, {false, 16}, {true, 8},
      {false, 8}, {true, 4},   {true, 3},   {false, 3},  {false, 6}};
  for (const auto& [overflows, next] : script) {
    const Status status = engine.measure(overflows ? broken : clean, {.policy = policy});
    EXPECT_EQ(status.used_scale, scale);
    EXPECT_EQ(status.multiplier, 1 / scale);
    EXPECT_EQ(status.scale, next);
    scale = next;
  }
  EXPECT_EQ(engine.measure(broken).scale, 6);
  EXPECT_EQ(engine.measure(broken, {.advance_scaler = false, .policy = policy}).scale, 6);
  const Status kept = engine.measure(clean, {.keep_overflow = true, .policy = policy});
  EXPECT_EQ(kept.overflow, 1);
  EXPECT_EQ(kept.scale, 3);
}

TEST_P(EveryEngine, ChecksumsTellBytesPlacesAndLengthsApart) {
  const auto original = at::randint(256, {2 * kChunkSize + 77}, at::kByte);
  std::vector<at::Tensor> variants{engine.place(original)};
  for (const std::int64_t place : {0L, 7L, 300L, kChunkSize, original.numel() - 1}) {
    variants.push_back(engine.place(original));
    variants.back()[place].bitwise_xor_(0x80);
  }
  // Two flipped signs cancel in a plain sum of words, and moved words in any sum without places.
  variants.push_back(engine.place(original));
  variants.back().slice(0, 7, 16, 8).bitwise_xor_(0x80);
  for (const std::int64_t distance : {8L, kChunkSize}) {
    variants.push_back(engine.place(original));
    variants.back()
        .slice(0, 0, 2 * distance)
        .copy_(original.slice(0, 0, 2 * distance).roll(distance));
  }
  for (const int size : {0, 1, 2, 8, 16})
    variants.push_back(engine.place(at::zeros({size}, at::kByte)));

  const auto sums = engine.checksums(variants);
  const std::span values(sums.data_ptr<std::int64_t>(), variants.size());
  EXPECT_EQ(std::set(values.begin(), values.end()).size(), variants.size());
  EXPECT_EQ(engine.checksums({engine.place(original, 3)}).item<std::int64_t>(), values[0]);
  EXPECT_EQ(kernels::checksums({&original, 1}, at::kCPU).item<std::int64_t>(), values[0]);
}

}  // namespace
}  // namespace lockstep::kernels::testing
