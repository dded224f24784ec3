// LAMB by itself and fused, against the paper's Algorithm 2 in fp64.

#include <algorithm>

#include "amp/fixture.h"

namespace lockstep::test {
namespace {

using lockstep::optim::Lamb;
using lockstep::optim::LambOptions;

struct PaperLamb {
  void step(const std::vector<double>& g, const LambOptions& options) {
    const auto [beta1, beta2] = options.betas();
    ++t;
    std::vector<double> u(x.size());
    double x_squared = 0, u_squared = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      m[i] = beta1 * m[i] + (1 - beta1) * g[i];
      v[i] = beta2 * v[i] + (1 - beta2) * g[i] * g[i];
      const double r = m[i] / (1 - std::pow(beta1, t)) /
                       (std::sqrt(v[i] / (1 - std::pow(beta2, t))) + options.eps());
      u[i] = r + options.weight_decay() * x[i];
      x_squared += x[i] * x[i];
      u_squared += u[i] * u[i];
    }
    const double phi =
        std::clamp(std::sqrt(x_squared), options.min_weight_norm(), options.max_weight_norm());
    const double trust =
        options.adapt() && phi > 0 && u_squared > 0 ? phi / std::sqrt(u_squared) : 1;
    for (std::size_t i = 0; i < x.size(); ++i) x[i] -= options.lr() * trust * u[i];
  }

  std::vector<double> x;
  std::vector<double> m = std::vector<double>(x.size());
  std::vector<double> v = m;
  int t = 0;
};

std::vector<double> numbers(const at::Tensor& tensor) {
  const at::Tensor all = joined({tensor});
  return {all.const_data_ptr<double>(), all.const_data_ptr<double>() + all.numel()};
}

void expect_like_the_paper(const LambOptions& options, double start, double slope, bool fused) {
  const at::Tensor x = (seeded({130, 131}, 1).to(c10::kDouble) * start).requires_grad_();
  PaperLamb paper{numbers(x)};
  Lamb lamb(std::vector{x}, options);
  std::optional<amp::Amp> amp;
  if (fused) amp.emplace(Models{{"x", x}}, Optimizers{lamb}, amp::Options());
  for (int step = 0; step < 5; ++step) {
    const at::Tensor g = seeded(x.sizes(), 2 + step).to(c10::kDouble) * slope;
    paper.step(numbers(g), options);
    if (fused) {
      amp->backward((x * g).sum());
      amp->step();
    } else {
      x.mutable_grad() = g;
      lamb.step();
    }
  }
  EXPECT_LE(relative_error(joined({x}), at::tensor(paper.x, c10::kDouble)), 1e-13);
}

TEST(Lamb, FollowsThePaperAloneAndFused) {
  const auto base = LambOptions(0.05).betas({0.8, 0.9});
  for (const bool fused : {false, true}) {
    SCOPED_TRACE(fused);
    expect_like_the_paper(base, 1, 1, fused);
    expect_like_the_paper(LambOptions(base).weight_decay(0.5).max_weight_norm(10), 1, 1, fused);
    expect_like_the_paper(LambOptions(base).adapt(false), 1, 1, fused);
    // A weight of zero, with and without a bound, and a direction of zero.
    expect_like_the_paper(base, 0, 1, fused);
    expect_like_the_paper(LambOptions(base).min_weight_norm(3), 0, 1, fused);
    expect_like_the_paper(LambOptions(base).weight_decay(0), 1, 0, fused);
  }
}

TEST(Lamb, RefusesOptionsThatAreOutOfRange) {
  const Net net;
  const auto refusal = [&](const LambOptions& options) {
    return thrown<UsageError>([&] { const Lamb lamb(net.parameters(), options); });
  };
  EXPECT_THAT(refusal(-1), mentions("lr is -1"));
  EXPECT_THAT(refusal(LambOptions().eps(NAN)), mentions("eps is nan"));
  EXPECT_THAT(refusal(LambOptions().betas({0.9, 1})), mentions("below 1"));
  EXPECT_THAT(refusal(LambOptions().min_weight_norm(2).max_weight_norm(1)), mentions("at least"));
}

TEST(Lamb, StoresItsOptions) {
  const Net net;
  const Lamb saved(net.parameters(),
                   LambOptions(0.3).betas({0.1, 0.2}).adapt(false).max_weight_norm(7));
  Lamb loaded(net.parameters());
  std::stringstream file;
  torch::save(saved, file);
  torch::load(loaded, file);
  const auto& options = dynamic_cast<const LambOptions&>(loaded.param_groups()[0].options());
  EXPECT_EQ(std::tuple(options.lr(), options.betas(), options.adapt(), options.max_weight_norm()),
            std::tuple(0.3, LambOptions::Betas(0.1, 0.2), false, 7.0));
}

}  // namespace
}  // namespace lockstep::test
