// The launches that move values between tensors, against LibTorch's operators.

#include <gmock/gmock.h>
#include <lockstep/core/error.h>

#include "kernels/engines.h"

namespace lockstep::kernels::testing {
namespace {

/// An undefined `from` or `onto` is a missing one; `sum` is the type of the latter.
Flow flow_of(const at::Tensor& from, const at::Tensor& onto, at::ScalarType sum,
             const at::Tensor& to) {
  return {.from = from.defined() ? from.data_ptr() : nullptr,
          .onto = onto.defined() ? onto.data_ptr() : nullptr,
          .to = to.data_ptr(),
          .size = to.numel(),
          .from_type = type_of(from.defined() ? from.scalar_type() : sum),
          .onto_type = type_of(sum),
          .to_type = type_of(to.scalar_type())};
}

TEST_P(EveryEngine, BlendAddsDividesAndCastsWithLibTorchsBits) {
  std::vector<Flow> flows;
  std::vector<at::Tensor> results, expected;
  for (const Layout& layout : all_layouts()) {
    if (layout.master) continue;
    const auto sum = layout.grad;
    const auto real = c10::promoteTypes(sum, at::kFloat);
    for (const auto wire : {real, sum == at::kDouble ? sum : at::kBFloat16, sum}) {
      for (const std::int64_t size : awkward_sizes()) {
        // Rows take turns at lacking an operand, and at being unaligned.
        const auto turn = std::ssize(flows);
        const auto fresh = at::randn({size}, layout.weight) * (turn % 5 == 0 ? 0 : 1);
        const auto old = at::randn({size}, sum) * (turn % 3 == 0 ? 0 : 1);
        results.push_back(engine.place(at::ones({size}, wire), turn % 2));
        flows.push_back(flow_of(turn % 5 == 0 ? at::Tensor() : engine.place(fresh),
                                turn % 3 == 0 ? at::Tensor() : engine.place(old), sum,
                                results.back()));
        expected.push_back(((old + fresh).to(real) / 3).to(wire));
      }
    }
  }
  engine.blend(flows, {.divisor = 3});
  for (std::size_t k = 0; k < flows.size(); ++k)
    ASSERT_TRUE(results[k].cpu().equal(expected[k])) << k;
}

TEST_P(EveryEngine, BlendAveragesWithoutBiasAtAnyRate) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
    const auto real = c10::promoteTypes(dtype, at::kFloat);
    const auto weight = at::randn({1031}, dtype);
    const auto blended = [&](const at::Tensor& start, double rate) {
      const auto average = engine.place(start);
      engine.blend(std::array{flow_of(engine.place(weight), average, real, average)},
                   {.mix = Mix::average, .rate = rate});
      return average.cpu();
    };
    const auto start = at::randn({1031}, real);
    for (const double rate : {1e-3, 0.25, 0.75}) {
      EXPECT_TRUE(blended(start, rate).allclose(start.lerp(weight.to(real), rate), 0, 1e-6));
    }
    EXPECT_TRUE(blended(start, 1).equal(weight.to(real)));
    EXPECT_TRUE(blended(weight.to(real), 1e-6).equal(weight.to(real)));
  }
}

TEST_P(EveryEngine, BlendTakesAWrittenWeightForItsMaster) {
  for (const auto half : {at::kBFloat16, at::kHalf}) {
    const auto expected = at::randn({77});
    const auto master = engine.place(expected);
    const auto weight = engine.place(expected.to(half));
    for (const at::Tensor& tensor : {expected, weight}) tensor.slice(0, 0, 77, 5).fill_(9);
    engine.blend(std::array{flow_of(weight, master, at::kFloat, master)}, {.mix = Mix::reconcile});
    EXPECT_TRUE(master.cpu().equal(expected));
  }
}

TEST_P(EveryEngine, BlendKeepsWhatIsNotFiniteFromLasting) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble}) {
    const auto sound = at::randn({77}, dtype);
    const auto spoilt = at::randn({77}, dtype);
    int start = 0;
    for (const float value : {NAN, INFINITY, -INFINITY})
      spoilt.slice(0, start++, 77, 5).fill_(value);
    const auto repaired = engine.place(spoilt);
    engine.blend(std::array{flow_of(repaired, engine.place(sound), dtype, repaired)},
                 {.mix = Mix::repair});
    EXPECT_TRUE(repaired.cpu().equal(at::where(spoilt.isfinite(), spoilt, sound)));

    const auto average = engine.place(spoilt);
    engine.blend(std::array{flow_of(engine.place(sound), average, dtype, average)},
                 {.mix = Mix::average, .rate = 0.25});
    EXPECT_TRUE(average.cpu().eq(sound).logical_or(spoilt.isfinite()).all().item<bool>());
  }
}

TEST_P(EveryEngine, BlendObeysItsFlagsOnTheDevice) {
  for (const auto& [skip, overwrite, expected] :
       {std::tuple{0.0, 0.0, 5}, {0.0, 1.0, 2}, {1.0, 0.0, 3}}) {
    const auto flags = engine.place(at::tensor({skip, overwrite}, at::kDouble));
    const auto sum = engine.place(at::full({40}, 3.0F));
    engine.blend(std::array{flow_of(engine.place(at::full({40}, 2.0F)), sum, at::kFloat, sum)},
                 {.skip = flags.data_ptr<double>(), .overwrite = flags.data_ptr<double>() + 1});
    EXPECT_TRUE(sum.eq(expected).all().item<bool>()) << expected;
  }
}

TEST_P(EveryEngine, CopyMovesBytesAtAnyAlignment) {
  std::vector<Copy> copies;
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  for (const std::int64_t offset : {0, 1, 8}) {
    for (const std::int64_t size : awkward_sizes()) {
      const auto& [from, to] =
          pairs.emplace_back(engine.place(at::randint(256, {size}, at::kByte)),
                             engine.place(at::zeros({size}, at::kByte), offset));
      copies.push_back({from.data_ptr(), to.data_ptr(), size});
    }
  }
  engine.copy(copies);
  for (const auto& [from, to] : pairs) EXPECT_TRUE(to.equal(from));
}

TEST(Blend, RefusesTypesThatItCannotMix) {
  const auto wide = at::zeros({4}, at::kDouble);
  const auto narrow = at::zeros({4});
  EXPECT_THROW(blend(std::array{flow_of(wide, {}, at::kDouble, narrow)}, {}, at::kCPU), UsageError);
  EXPECT_THROW(blend(std::array{flow_of(narrow, {}, at::kHalf, narrow)}, {}, at::kCPU), UsageError);
}

}  // namespace
}  // namespace lockstep::kernels::testing
