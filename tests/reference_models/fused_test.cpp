// The fused layers on every engine, against plain ATen in fp64.

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "fixtures.h"
#include "flow_steps.h"
#include "fused/launch.h"
#include "fused_engines.h"
#include "gated_network.h"
#include "support/nets.h"

namespace lockstep::reference_models::detail {
namespace {

using Tensors = std::vector<at::Tensor>;
using Function = std::function<Tensors(const Tensors&)>;

class Fused : public ::testing::TestWithParam<fused::EngineKind> {
 protected:
  Fused() { at::manual_seed(1); }

  at::Tensor random(at::IntArrayRef shape, at::ScalarType dtype, double scale = 1) const {
    return (at::randn(shape, at::kDouble) * scale).to(GetParam().device, dtype).requires_grad_();
  }

  /// Compares each result, and each input's gradient of a random sum of the results.
  static void expect_alike(const Tensors& inputs, const Function& fast, const Function& plain,
                           double tolerance) {
    Tensors wide;
    for (const at::Tensor& input : inputs) {
      wide.push_back(input.detach().to(at::kCPU, at::kDouble, false, true).requires_grad_());
    }
    Tensors actual = fast(inputs);
    Tensors expected = plain(wide);
    Tensors seeds, wide_seeds;
    for (const at::Tensor& result : actual) {
      seeds.push_back(at::randn_like(result));
      wide_seeds.push_back(seeds.back().to(at::kCPU, at::kDouble));
    }
    for (const auto& grad : torch::autograd::grad(actual, inputs, seeds)) actual.push_back(grad);
    for (const auto& grad : torch::autograd::grad(expected, wide, wide_seeds))
      expected.push_back(grad);
    for (size_t k = 0; k < actual.size(); ++k) {
      ASSERT_EQ(actual[k].sizes(), expected[k].sizes()) << k;
      EXPECT_LE(test::relative_error(actual[k], expected[k]), tolerance)
          << "result or gradient " << k << " of shape " << actual[k].sizes();
    }
  }

 private:
  lockstep::Scope engine_ = fused::use_engine(*GetParam().engine);
};

INSTANTIATE_TEST_SUITE_P(Layers, Fused, ::testing::ValuesIn(fused::all_engines()),
                         ::testing::PrintToStringParamName());

struct NetworkShape {
  int64_t layers, kernel, batch, time;
  /// FloWaveNet's ReLUs and scalings, or else WaveGlow's.
  bool rectified;
  int64_t width = 5, in = 3, condition = 7;
};

/// Hands out convolutions from a list of tensors, or makes that list.
struct ConvSource {
  std::function<at::Tensor(at::IntArrayRef)> next;

  Conv operator()(int64_t out, int64_t in, int64_t kernel,
                  fused::Scaling scaling = fused::Scaling::normalized) const {
    return {next({out, in, kernel}), next({out}),
            scaling == fused::Scaling::none ? at::Tensor() : next({out, 1, 1}), scaling};
  }
};

GatedNetwork::Parts parts_of(const NetworkShape& shape, const ConvSource& conv) {
  const int64_t width = shape.width;
  GatedNetwork::Parts parts{.front = conv(width, shape.in, shape.rectified ? 3 : 1),
                            .residual_scale = shape.rectified ? 0.7 : 1};
  for (int64_t n = 0; n < shape.layers; ++n) {
    const int64_t residuals = n + 1 < shape.layers ? width : 0;
    const Conv both = conv(residuals + width, width, 1);
    parts.layers.push_back({{conv(width, width, shape.kernel), conv(width, width, shape.kernel)},
                            {both, residuals, width},
                            residuals > 0 ? std::optional(Rows(both, 0, width)) : std::nullopt});
    parts.condition.emplace_back(conv(2 * width, shape.condition, 1));
  }
  if (shape.rectified) parts.final = conv(width, width, 1);
  parts.output = conv(2 * shape.in, width, 1,
                      shape.rectified ? fused::Scaling::exponential : fused::Scaling::none);
  return parts;
}

/// Over [batch, channels, time].
at::Tensor plain_convolution(const Rows& rows, const at::Tensor& x, int64_t dilation = 1) {
  const Conv& conv = rows.conv;
  const bool normalized = conv.scaling == fused::Scaling::normalized;
  auto y = at::conv1d(x, normalized ? at::_weight_norm(conv.weight, conv.gain) : conv.weight,
                      conv.bias, 1, conv.weight.size(2) / 2 * dilation, dilation);
  if (conv.scaling == fused::Scaling::exponential) y = y * (3 * conv.gain.view({-1, 1})).exp();
  return y.narrow(1, rows.first, rows.count);
}

at::Tensor plain_network(const GatedNetwork::Parts& parts, const at::Tensor& x,
                         const at::Tensor& condition) {
  const auto relu = [&](const at::Tensor& y) { return parts.final ? y.relu() : y; };
  auto hidden = relu(plain_convolution(parts.front, x));
  auto sum = at::zeros_like(hidden);
  for (size_t n = 0; n < parts.layers.size(); ++n) {
    const auto& layer = parts.layers[n];
    const auto terms = plain_convolution(parts.condition[n], condition).chunk(2, 1);
    const auto gated = (plain_convolution(layer.hidden[0], hidden, 1 << n) + terms[0]).tanh() *
                       (plain_convolution(layer.hidden[1], hidden, 1 << n) + terms[1]).sigmoid();
    sum = sum + plain_convolution(layer.skip, gated);
    if (!layer.residual) break;
    hidden = (hidden + plain_convolution(*layer.residual, gated)) * parts.residual_scale;
  }
  if (parts.final) sum = relu(plain_convolution(*parts.final, relu(sum)));
  return plain_convolution(parts.output, sum);
}

TEST_P(Fused, GatedNetwork) {
  const auto check = [&](const NetworkShape& shape, at::ScalarType weights, at::ScalarType compute,
                         double tolerance) {
    SCOPED_TRACE(c10::str(shape.layers, " layers of ", shape.kernel, " taps over ", shape.time,
                          ", ", weights, " weights in ", compute));
    Tensors inputs{
        random({shape.in, shape.batch, shape.time}, c10::promoteTypes(compute, at::kFloat)),
        random({shape.condition, shape.batch, shape.time}, compute)};
    parts_of(shape, {[&](at::IntArrayRef size) {
               return inputs.emplace_back(random(size, weights, 0.5));
             }});
    const auto parts_from = [&](const Tensors& all) {
      size_t next = 2;
      return parts_of(shape, {[&](at::IntArrayRef) { return all.at(next++); }});
    };
    expect_alike(
        inputs,
        [&](const Tensors& all) { return Tensors{GatedNetwork(parts_from(all))(all[0], all[1])}; },
        [&](const Tensors& all) {
          return Tensors{
              plain_network(parts_from(all), all[0].transpose(0, 1), all[1].transpose(0, 1))
                  .transpose(0, 1)};
        },
        tolerance);
  };
  // One tap and many; dilations past the signal's end; more than one tile; more than one table.
  for (const NetworkShape& shape : {NetworkShape{2, 3, 2, 37, true},
                                    {1, 1, 1, 1, false},
                                    {3, 5, 3, 6, false},
                                    {2, 3, 1, fused::Tiles::kLength + 1, true},
                                    {8, 3, 2, 100, false},
                                    {2, 3, 2, 20, true, 35, 2, 300}}) {
    check(shape, at::kDouble, at::kDouble, 1e-12);
    check(shape, at::kFloat, at::kFloat, 2e-5);
  }
  // Without ReLUs, whose kinks a rounding can cross. The bound is 16 roundings.
  const NetworkShape smooth{3, 3, 2, 150, false, 19};
  for (const auto& [half, rounding] : {std::pair{at::kBFloat16, 0x1p-9}, {at::kHalf, 0x1p-12}}) {
    check(smooth, half, half, 16 * rounding);
    check(smooth, at::kFloat, half, 16 * rounding);
  }
  check(smooth, at::kBFloat16, at::kHalf, 16 * 0x1p-9);
  check({2, 3, 2, 600, true, 19}, at::kHalf, at::kHalf, 0.1);
}

const std::array kRealTypes{std::pair{at::kDouble, 1e-13}, std::pair{at::kFloat, 2e-6}};

TEST_P(Fused, ActNorm) {
  for (const auto& [dtype, tolerance] : kRealTypes) {
    for (const int64_t time : {1, 21, 1500}) {
      expect_alike(
          {random({6, 2, time}, dtype), random({1, 6, 1}, dtype), random({1, 6, 1}, dtype)},
          [](const Tensors& in) {
            const auto [y, logdet] = normalize(in[0], in[1], in[2]);
            return Tensors{y, logdet};
          },
          [&](const Tensors& in) {
            return Tensors{in[2].view({6, 1, 1}) * (in[0] + in[1].view({6, 1, 1})),
                           in[2].abs().log().view(6) * 2 * time};
          },
          tolerance);
    }
  }
}

TEST_P(Fused, AffineCoupling) {
  for (const auto& [dtype, tolerance] : kRealTypes) {
    for (int bits = 0; bits < 8; ++bits) {
      const CouplingForm form{bits % 2 == 1, bits / 2 % 2 == 1, bits / 4 == 1};
      const int64_t time = 1 + 150 * bits;
      expect_alike(
          {random({3, 2, time}, dtype), random({3, 2, time}, dtype), random({6, 2, time}, dtype)},
          [&](const Tensors& in) {
            const auto [y, logdet] = couple(in[0], in[1], in[2], form);
            return Tensors{y, logdet};
          },
          [&](const Tensors& in) {
            const auto log_scale = in[2].chunk(2)[form.log_scale_first ? 0 : 1];
            const auto shift = in[2].chunk(2)[form.log_scale_first ? 1 : 0];
            const auto y =
                form.inverse ? (in[1] - shift) / log_scale.exp() : in[1] * log_scale.exp() + shift;
            return Tensors{form.kept_first ? at::cat({in[0], y}) : at::cat({y, in[0]}),
                           log_scale.sum({1, 2}) * (form.inverse ? -1 : 1)};
          },
          tolerance);
    }
  }
}

TEST_P(Fused, FoldingTime) {
  for (const auto dtype : {at::kDouble, at::kFloat, at::kBFloat16}) {
    for (const auto& [factor, time] : {std::pair<int64_t, int64_t>{2, 2100}, {8, 3}, {6, 1}}) {
      expect_alike(
          {random({3, 2, factor * time}, dtype), random({3 * factor, 2, time}, dtype)},
          [&](const Tensors& in) {
            return Tensors{fold_time(in[0], factor), unfold_time(in[1], factor)};
          },
          [&](const Tensors& in) {
            return Tensors{in[0].view({3, 2, time, factor}).permute({0, 3, 1, 2}).flatten(0, 1),
                           in[1].view({3, factor, 2, time}).permute({0, 2, 3, 1}).flatten(2)};
          },
          0);
    }
  }
}

TEST_P(Fused, LogDeterminant) {
  for (const auto& [dtype, tolerance] : kRealTypes) {
    for (const int64_t size : {1, 2, 7, 8, 24}) {
      const auto matrix = random({size, size}, dtype);
      // Elimination then needs its pivoting.
      if (size > 1) matrix.detach().diagonal().zero_();
      expect_alike(
          {matrix}, [](const Tensors& in) { return Tensors{log_determinant(in[0])}; },
          [](const Tensors& in) { return Tensors{std::get<1>(at::linalg_slogdet(in[0])).view(1)}; },
          tolerance);
    }
  }
  EXPECT_FALSE(log_determinant(at::ones({4, 4}, GetParam().device)).isfinite().item<bool>());
}

// An overflow must stay visible, since it is what skips a step.
TEST_P(Fused, FunctionsHoldOverTheirWholeRange) {
  const auto x =
      at::cat({at::tensor({NAN, INFINITY, -INFINITY, 0.F, 1e-30F, -1e-6F, 3e38F, -3e38F}),
               at::linspace(-120, 120, 4000), at::linspace(-1, 1, 1000)});
  const auto expect_near = [](const at::Tensor& actual, const at::Tensor& exact) {
    EXPECT_TRUE(
        actual.cpu().flatten().allclose(exact.to(at::kFloat), 5e-7, 2e-38, /*equal_nan=*/true));
  };
  const auto zeros = at::zeros({1, 1, x.numel()}, GetParam().device);
  const auto row = x.to(zeros.device()).view_as(zeros);
  expect_near(couple(zeros, zeros + 1, at::cat({zeros, row}), {}).signal[1],
              x.to(at::kDouble).exp());

  const auto halves = at::cat({row, row});
  const auto condition = at::zeros_like(halves);
  fused::launch(zeros.device(), fused::Gate{.tiles = {1, x.numel()},
                                            .halves = fused::array_of(halves),
                                            .condition = fused::array_of(condition),
                                            .gated = fused::array_of(zeros)});
  expect_near(halves[0], x.to(at::kDouble).tanh());
  expect_near(halves[1], x.to(at::kDouble).sigmoid());
}

TEST(FusedLayers, RefuseAWeightOfAnotherSize) {
  for (const char* name :
       {"blocks.0.flows.0.actnorm.loc", "blocks.1.prior.final_conv.1.conv.bias"}) {
    const auto model = vocoder::lively_model(vocoder::test_models()[0]);
    model->named_parameters()[name].set_data(at::zeros({1}));
    EXPECT_THAT(vocoder::usage_error([&] {
                  model->loss(at::ones({1, kHop}), at::ones({1, 8, 1}));
                }),
                ::testing::HasSubstr("load weights of this shape"));
  }
}

}  // namespace
}  // namespace lockstep::reference_models::detail
