// What only a real GPU can show. Each test keeps a stream busy, so that order is not left to luck.

#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDAGuard.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/plugin/plugin.h>
#include <lockstep/training/detail/rule_types.h>
#include <torch/optim/adam.h>

#include <csignal>

#include "support/nets.h"
#include "support/ranks.h"

/// RANKS_TEST, but skipped unless LOCKSTEP_TEST_DEVICE is cuda.
#define GPU_TEST(name, ...)                                                          \
  void name##_body(Rank& rank);                                                      \
  const bool name##_registered = register_body("Streams." #name, name##_body);       \
  TEST(Streams, name) {                                                              \
    if (!test_device().is_cuda()) GTEST_SKIP() << "needs LOCKSTEP_TEST_DEVICE=cuda"; \
    run_on_ranks("Streams." #name, {__VA_ARGS__});                                   \
  }                                                                                  \
  void name##_body([[maybe_unused]] Rank& rank)

namespace lockstep::test {
namespace {

/// Occupies the current stream, taking a GPU's clock for 2 GHz.
void occupy_stream(std::int64_t seconds) {
  at::cuda::sleep(seconds * 2'000'000'000);
}

bool stream_is_busy() {
  return !c10::cuda::getCurrentCUDAStream().query();
}

GPU_TEST(StepReturnsBeforeItsKernelsRun, .sizes = {1, 2}) {
  const World& world = rank.world();
  for (const auto half : {at::kHalf, at::kBFloat16}) {
    Net net;
    torch::optim::Adam optimizer(net.parameters());
    Plugin plugin(world, net, optimizer,
                  {.opt_level = OptLevel::O2, .half_dtype = half, .max_grad_norm = 1.0});
    // The first steps make checks that wait, and fill the allocators' caches.
    constexpr int kWarmUp = 12;
    for (int step = 0; step <= kWarmUp; ++step) {
      plugin.backward(plugin.forward([&] { return net.loss(batch(rank.number, step)); }));
      if (step < kWarmUp) plugin.step();
    }
    occupy_stream(1);
    const StepResult result = plugin.step();
    EXPECT_TRUE(stream_is_busy());
    EXPECT_TRUE(result.applied());
  }
}

GPU_TEST(PassesQueueOnTheCurrentStream, .sizes = {1}) {
  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  const auto grad = at::zeros({100}, test_device());
  const auto weight = at::zeros_like(grad);
  kernels::Passes passes(test_device());
  const auto run = [&](double value) {
    grad.fill_(value);
    std::array segments{
        kernels::Segment{.grad = grad.data_ptr(), .weight = weight.data_ptr(), .size = 100}};
    const std::array recipes{kernels::make_recipe<kernels::SgdRule>(1, 1)};
    passes.measure(segments, {});
    passes.update(segments, recipes, 10);
    // While the first table still waits to be uploaded.
    segments[0].size = 25;
    passes.update(segments, recipes, 10);
    return std::pair{passes.norms(segments), kernels::checksums({&grad, 1}, test_device())};
  };
  // Loading a kernel may wait for the device, and so may the first use of pinned memory.
  occupy_stream(1);
  const auto zeros = run(0).second.item<std::int64_t>();
  for (int i = 0; i < 2; ++i) {
    occupy_stream(1);
    const auto [norm, checksum] = run(2);
    if (i == 1) {
      EXPECT_TRUE(stream_is_busy());
    }
    EXPECT_EQ(norm.item<double>(), 10);
    EXPECT_NE(checksum.item<std::int64_t>(), zeros);
  }
  EXPECT_EQ(weight.sum().item<float>(), 2 * -2 * 125);
}

// Rank 1 dies with its half of a reduction still queued, so rank 0's kernel would spin for ever.
// The deadline is below the minute that LibTorch's watchdog sleeps unless it is told not to.
GPU_TEST(AFaultAbortsPendingNcclWork, .sizes = {2}, .deadline_seconds = 45) {
  const World& world = rank.world();
  const auto values = at::ones({1 << 20}, test_device());
  world.all_reduce(values);
  EXPECT_EQ(values[0].item<float>(), 2);
  if (rank.number == 1) occupy_stream(60);
  world.all_reduce(values);
  EXPECT_TRUE(stream_is_busy());
  // Rank 1 lives until both reductions are queued.
  world.barrier();
  if (rank.number == 1) rank.die(SIGKILL);
  c10::cuda::getCurrentCUDAStream().synchronize();
  EXPECT_THAT(thrown<RankLostError>([&] { world.barrier(); }), mentions("rank 1"));
}

}  // namespace
}  // namespace lockstep::test
