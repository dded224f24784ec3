#include <lockstep/plugin/plugin.h>
#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/cuda.h>
#include <torch/optim/adam.h>

#include <algorithm>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

namespace profiler = torch::autograd::profiler;

/// Kernels and copies on a GPU; LibTorch's operators on the CPU.
std::int64_t count_launches(const std::function<void()>& work) {
  using Activity = torch::profiler::impl::ActivityType;
  const c10::Device device = test_device();
  std::set activities{Activity::CPU};
  if (device.is_cuda()) activities.insert(Activity::CUDA);
  const auto finish = [&] {
    if (device.is_cuda()) torch::cuda::synchronize();
  };
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  finish();
  profiler::prepareProfiler(config, activities);
  profiler::enableProfiler(config, activities);
  work();
  finish();
  return std::ranges::count(profiler::disableProfiler()->events(), device.type(),
                            &profiler::KinetoEvent::deviceType);
}

std::int64_t launches_of_a_step(const World& world, OptLevel level, int layers) {
  Net net(layers);
  torch::optim::Adam optimizer(net.parameters());
  Plugin plugin(world, net, optimizer, {.opt_level = level, .max_grad_norm = 1.0});
  const auto backward = [&](int step) {
    plugin.backward(plugin.forward([&] { return net.loss(batch(world.rank(), step)); }));
  };
  // The first steps make checks of their own.
  constexpr int kWarmUp = 12;
  for (int step = 0; step < kWarmUp; ++step) {
    backward(step);
    plugin.step();
  }
  backward(kWarmUp);
  return count_launches([&] { plugin.step(); });
}

RANKS_TEST(Launches, DoNotGrowWithTheNumberOfTensors, .sizes = {1, 2}) {
  for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
    const auto few = launches_of_a_step(rank.world(), level, 2);
    EXPECT_GT(few, 0) << "the profiler saw nothing";
    EXPECT_EQ(launches_of_a_step(rank.world(), level, 40), few);
  }
}

}  // namespace
}  // namespace lockstep::test
