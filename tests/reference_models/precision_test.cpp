#include <ATen/Context.h>
#include <lockstep/lockstep.h>
#include <lockstep/reference_models/flowavenet.h>
#include <torch/optim/adam.h>

#include "fixtures.h"

// The likelihood arithmetic survives what half precision cannot hold.

namespace lockstep::vocoder {
namespace {

using reference_models::kHop;
using reference_models::Vocoder;

void expect_near_fp32(const std::function<std::shared_ptr<Vocoder>()>& make,
                      const at::Tensor& audio) {
  const auto mel = at::rand({audio.size(0), 8, audio.size(1) / kHop});
  const World world({.device = c10::kCPU});
  const auto loss_and_norm = [&](OptLevel level, std::optional<at::ScalarType> half) {
    const auto model = make();
    torch::optim::Adam optimizer(model->parameters(), 1e-4);
    Plugin plugin(world, *model, optimizer,
                  {.opt_level = level,
                   .half_dtype = half,
                   .keep_fp32 = model->fp32_parameters(),
                   .loss_scale = LossScale::fixed(1)});
    plugin.initialize([&] { model->loss(audio, mel); });
    const auto loss = plugin.forward([&] { return model->loss(audio, mel); });
    plugin.backward(loss);
    const StepResult step = plugin.step();
    EXPECT_TRUE(step.applied());
    return std::pair{loss.item<double>(), step.grad_norm()};
  };
  const auto [exact, exact_norm] = loss_and_norm(OptLevel::O0, std::nullopt);
  for (const OptLevel level : {OptLevel::O1, OptLevel::O2}) {
    for (const at::ScalarType half : {at::kBFloat16, at::kHalf}) {
      SCOPED_TRACE(c10::str(to_string(level), " ", half));
      const auto [loss, norm] = loss_and_norm(level, half);
      const double one_rounding = half == at::kHalf ? 0x1p-11 : 0x1p-8;
      EXPECT_NEAR(loss, exact, std::min(1e-2, one_rounding * std::max(std::abs(exact), 1.0)));
      EXPECT_NE(norm, exact_norm) << "nothing ran in half precision";
    }
  }
}

std::shared_ptr<Vocoder> uninitialized_flowavenet() {
  return lively_model(test_models()[0], /*initialized=*/false);
}

TEST(HalfPrecision, ActNormOnAConstantChannel) {
  at::manual_seed(0);
  const auto audio = at::randn({2, 2 * kHop}) * 0.1;
  audio.slice(1, 0, std::nullopt, 2).fill_(0.25);
  const auto model = uninitialized_flowavenet();
  model->loss(audio, at::rand({2, 8, 2}));
  ASSERT_GT(model->named_parameters()["blocks.0.flows.0.actnorm.scale"].max().item<float>(), 65504);
  expect_near_fp32(uninitialized_flowavenet, audio);
}

TEST(HalfPrecision, ALogDeterminantBeyondFp16) {
  at::manual_seed(0);
  const auto audio = at::randn({2, 20 * kHop}) * 1e-4;
  const auto model = uninitialized_flowavenet();
  const auto terms =
      dynamic_cast<reference_models::FloWaveNet&>(*model).likelihood(audio, at::rand({2, 8, 20}));
  ASSERT_GT((terms.logdet * audio.numel()).item<double>(), 65504);
  expect_near_fp32(uninitialized_flowavenet, audio);
}

TEST(HalfPrecision, AMixingMatrixWithANegativeDeterminant) {
  const auto mirrored = [] {
    const auto model = lively_model(test_models()[1]);
    const auto matrix = model->named_parameters()["convinv.1.conv.weight"].detach().squeeze(2);
    matrix[0].neg_();
    EXPECT_LT(at::linalg_det(matrix).item<float>(), 0);
    return model;
  };
  at::manual_seed(0);
  expect_near_fp32(mirrored, at::randn({2, 2 * kHop}) * 0.3);
}

}  // namespace
}  // namespace lockstep::vocoder
