// Bare tensors whose number changes while they train, as in Gaussian splatting. Bumps are fitted to
// a curve: those with the largest gradients split, and faint ones are pruned. A second start
// resumes with the number that was saved.
//   lockstep-run -n 2 -- example_splats FOLDER

#include <lockstep/lockstep.h>
#include <torch/optim/adam.h>

#include <iostream>

namespace {

struct Bumps {
  at::Tensor centres;
  at::Tensor log_widths;
  at::Tensor heights;

  at::Tensor loss() const {
    const at::Tensor x = at::rand({128, 1}, centres.device());
    const at::Tensor bumps = (-((x - centres) / log_widths.exp()).square()).exp() * heights;
    return (bumps.sum(1, true) - (30 * x).sin()).square().mean();
  }
};

void split_and_prune(lockstep::Plugin& plugin, const Bumps& bumps, const at::Tensor& pull) {
  const torch::NoGradGuard no_grad;
  const at::Tensor keep = bumps.heights.abs() > 0.02;
  const at::Tensor split = std::get<1>(pull.topk(std::min<std::int64_t>(4, pull.numel())));
  const at::Tensor log_widths = bumps.log_widths.index_select(0, split);
  // Every rank takes rank 0's additions, so they may be random.
  const at::Tensor offsets = at::randn_like(log_widths) * log_widths.exp();
  plugin.resize(bumps.centres, keep, bumps.centres.index_select(0, split) + offsets);
  plugin.resize(bumps.log_widths, keep, log_widths - 0.5);
  plugin.resize(bumps.heights, keep, at::zeros_like(log_widths));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: example_splats FOLDER");
  const auto world = lockstep::World::from_env();
  torch::manual_seed(world.rank());
  const auto trained = [&](const at::Tensor& start) {
    return start.to(world.device()).requires_grad_();
  };
  const Bumps bumps{trained(at::linspace(0.1, 0.9, 4)), trained(at::full({4}, -2.5)),
                    trained(at::zeros({4}))};
  torch::optim::Adam optimizer(std::vector{bumps.centres, bumps.log_widths, bumps.heights}, 1e-2);
  lockstep::Plugin plugin(
      world,
      {{"centres", bumps.centres}, {"log_widths", bumps.log_widths}, {"heights", bumps.heights}},
      {optimizer});
  plugin.resume(argv[1]);

  while (plugin.steps() < 1200) {
    plugin.backward(bumps.loss());
    // Final gradients are the same on all ranks, and so is what is decided from them.
    plugin.finalize_gradients();
    const at::Tensor pull = bumps.centres.grad().abs();
    plugin.step();
    if (plugin.steps() % 100 != 0) continue;
    if (plugin.steps() <= 800) split_and_prune(plugin, bumps, pull);
    plugin.save(argv[1]);
  }

  const double loss = world.mean(bumps.loss().item<double>());
  if (world.is_main()) std::cout << bumps.centres.numel() << " bumps, loss " << loss << '\n';
  return loss < 0.1 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
