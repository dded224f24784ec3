// The half conversions, against LibTorch's, on every value and every tie.

#include "kernels/engines.h"

namespace lockstep::kernels::testing {
namespace {

at::Tensor every_value(at::ScalarType half) {
  return at::arange(-32768, 32768, at::kInt).to(at::kShort).view(half);
}

/// The kernels take fp32's subnormals for zero.
at::Tensor flushed(const at::Tensor& values) {
  return values.masked_fill(values.abs() < std::numeric_limits<float>::min(), 0);
}

bool same_values(const at::Tensor& a, const at::Tensor& b) {
  return (a.eq(b) | (a.isnan() & b.isnan())).all().item<bool>();
}

TEST_P(EveryEngine, ReadsEveryHalfValue) {
  for (const auto half : {at::kBFloat16, at::kHalf}) {
    const auto values = every_value(half);
    const auto read = engine.place(at::zeros_like(values, at::kFloat));
    engine.rescale(std::array{segment_of(engine.place(values), read)});
    EXPECT_TRUE(same_values(read.cpu(), flushed(values.to(at::kFloat)))) << half;
  }
}

TEST_P(EveryEngine, RoundsToHalfAsLibTorchDoes) {
  for (const auto half : {at::kBFloat16, at::kHalf}) {
    const auto exact = every_value(half).to(at::kFloat);
    const auto ties = exact / 2 + exact.roll(1) / 2;
    const auto extremes =
        at::tensor({65519.99F, 65520.0F, -65520.0F, 1e5F, 3.4e38F, -3.4e38F, 1e-10F});
    const auto any_bits = at::randint(INT32_MIN, INT32_MAX, {4096}, at::kInt).view(at::kFloat);
    const auto values = flushed(at::cat({extremes, any_bits, exact, ties, ties.nextafter(ties * 2),
                                         ties.nextafter(ties / 2), extremes}));

    // From a weight of zero, this step lands on the value.
    const Parameter parameter(engine, at::zeros_like(values), {at::kFloat, half, true});
    parameter.grad.copy_(-values);
    const std::array segments{parameter.segment(sgd(1))};
    engine.update(segments);
    EXPECT_TRUE(same_values(parameter.weight.cpu(), values.to(half))) << half;

    // No rounded weight, be it infinite or subnormal, is then mistaken for the host's write.
    parameter.grad.zero_();
    engine.update(segments);
    EXPECT_TRUE(same_values(parameter.master.cpu(), values)) << half;
  }
}

}  // namespace
}  // namespace lockstep::kernels::testing
