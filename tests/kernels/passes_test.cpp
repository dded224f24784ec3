// The entry points: dispatch, refusals and sizes that only a GPU holds.

#include <ATen/Version.h>
#include <gmock/gmock.h>
#include <lockstep/core/error.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/stream_bytes.h>
#include <torch/cuda.h>

#include <cstdlib>

#include "cpu/loops.h"
#include "kernels/engines.h"

namespace lockstep::kernels::testing {
namespace {

auto refuses(const char* words) {
  return ::testing::ThrowsMessage<UsageError>(::testing::HasSubstr(words));
}

TEST(Dispatch, FollowsLibTorchsInstructionSet) {
  const std::string capability = at::get_cpu_capability();
  const char* expected = capability == "AVX512" ? "avx512"
                         : capability == "AVX2" ? "avx2"
                                                : "default";
  EXPECT_STREQ(preferred_loops().name, expected);
  if (const char* requested = std::getenv("ATEN_CPU_CAPABILITY")) {
    EXPECT_STREQ(preferred_loops().name, requested);
  }
}

TEST(Passes, StepsWithTheScaleThatTheCallerWrote) {
  const auto device = all_engines().back().device;
  const auto grad = at::tensor({6.0F, 8.0F}).to(device);
  const auto weight = at::zeros_like(grad);
  const std::array segments{segment_of(grad, weight)};

  Passes passes(device);
  passes.status()[offsetof(Status, scale) / sizeof(double)] = 2;
  passes.measure(segments, {});
  passes.update(segments, std::array{sgd(1)}, 3.5);
  EXPECT_EQ(passes.status()[offsetof(Status, norm) / sizeof(double)].item<double>(), 5);
  EXPECT_TRUE(weight.cpu().equal(at::tensor({-3.0F, -3.5F})));
  EXPECT_EQ(passes.norms(segments).item<double>(), 10);
  passes.rescale(segments, kInfinity);
  EXPECT_TRUE(weight.cpu().equal(at::tensor({3.0F, 4.0F})));
}

TEST(Passes, RefusesABadSegmentBeforeWritingAnything) {
  Engine engine(cpu_engines().front());
  const Parameter parameter(engine, at::ones({4}), all_layouts().front());
  parameter.grad.fill_(1);
  const auto before = parameter.bytes();
  const Segment good = parameter.segment(adam(1));
  Passes passes(at::kCPU);
  const auto update_after = [&](void (*spoil)(Segment&)) {
    return [&, spoil] {
      std::array segments{good, good};
      spoil(segments[1]);
      passes.update(
          segments,
          std::array{adam(1), make_recipe<LambRule>({}, 1), make_recipe<AdagradRule>({}, 1)},
          kInfinity);
    };
  };
  EXPECT_THAT(update_after([](Segment& s) { s.size = -1; }), refuses("Segment 1 has a negative"));
  EXPECT_THAT(update_after([](Segment& s) { s.grad = nullptr; }), refuses("no gradient"));
  EXPECT_THAT(update_after([](Segment& s) { s.weight = nullptr; }), refuses("no weight"));
  EXPECT_THAT(update_after([](Segment& s) { s.state[1] = nullptr; }), refuses("lacks a state"));
  EXPECT_THAT(update_after([](Segment& s) { s.recipe = 3; }), refuses("no recipe"));
  EXPECT_THAT(update_after([](Segment& s) { s.before = s.recipe = 1; }),
              refuses("start at a chunk"));
  EXPECT_THAT(update_after([](Segment& s) { s.remainder = true; }), refuses("need bf16"));
  EXPECT_THAT(update_after([](Segment& s) {
                s.coded = true;
                s.before = 1;
              }),
              refuses("inside a block"));
  EXPECT_THAT(update_after([](Segment& s) {
                s.coded = true;
                s.recipe = 2;
              }),
              refuses("does not allow"));
  EXPECT_THAT(update_after([](Segment& s) { s.grad_type = Type::f16; }), refuses("weight's type"));
  EXPECT_THAT(update_after([](Segment& s) { s.master = s.weight; }), refuses("only half weights"));
  const auto half = at::zeros({4}, at::kHalf);
  EXPECT_THAT([&] { passes.rescale(std::array{segment_of(parameter.grad, half)}, 1); },
              refuses("destination"));
  EXPECT_TRUE(parameter.bytes().equal(before));
}

TEST(Passes, RefusesOtherDtypesDevicesAndStrides) {
  EXPECT_THAT([] { type_of(at::kComplexFloat); }, refuses("ComplexFloat"));
  EXPECT_THAT([] { const Passes passes(at::kMeta); }, refuses("cpu or cuda"));
  const std::array tensors{at::ones({2, 3}).t(), at::ones({8}).slice(0, 0, 8, 2)};
  EXPECT_THAT([&] { checksums(tensors, at::kCPU); }, refuses("Tensor 1 needs to be dense"));
}

TEST(FlatZeros, AreZeroAtSizesAroundAHugePage) {
  for (const std::int64_t size : {0, 5, 1 << 20, (3 << 20) + 1}) {
    at::ones({size}, at::kHalf);  // leaves used memory for the allocator to hand out
    EXPECT_TRUE(flat_zeros(size, at::kHalf).equal(at::zeros({size}, at::kHalf))) << size;
  }
}

TEST(StreamBytes, CopiesAnyLengthToAnyPlace) {
  const auto from = at::randint(1, 256, {5000}, at::kByte);
  for (const std::int64_t bytes : {0, 1, 63, 64, 200, 4999}) {
    for (const std::int64_t offset : {0, 1, 63}) {
      const auto to = at::zeros({5100}, at::kByte);
      stream_bytes(to.data_ptr<std::uint8_t>() + offset, from.data_ptr<std::uint8_t>() + 1, bytes);
      EXPECT_TRUE(to.narrow(0, offset, bytes).equal(from.narrow(0, 1, bytes)));
      EXPECT_EQ(to.count_nonzero().item<std::int64_t>(), bytes);
    }
  }
}

TEST(Gpu, ReachesPastTwoToTheThirtyOneElements) {
  if (!torch::cuda::is_available()) GTEST_SKIP() << "needs a GPU with 9 GB free";
  constexpr std::int64_t kSize = (1L << 31) + kChunkSize + 5;
  const auto grad = at::ones({kSize}, at::device(at::kCUDA).dtype(at::kHalf));
  const auto weight = at::zeros_like(grad);
  const auto before = checksums({&grad, 1}, grad.device());
  grad[kSize - 1] = 3;
  EXPECT_FALSE(checksums({&grad, 1}, grad.device()).equal(before));

  const std::array segments{segment_of(grad, weight)};
  Passes passes(grad.device());
  EXPECT_DOUBLE_EQ(passes.norms(segments).item<double>(), std::sqrt(kSize + 8.0));
  passes.measure(segments, {});
  passes.update(segments, std::array{sgd(1)}, kInfinity);
  EXPECT_EQ(weight[kSize - 1].item<float>(), -3);
  EXPECT_EQ(weight.slice(0, 0, kSize - 1).min().item<float>(), -1);
  EXPECT_EQ(weight.max().item<float>(), -1);
  passes.rescale(segments, 2);
  EXPECT_EQ(weight[kSize - 1].item<float>(), 2);
  EXPECT_EQ(weight.min().item<float>(), 1);
}

}  // namespace
}  // namespace lockstep::kernels::testing
