// The loss scale never shows, and no overflow goes unseen.

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/optim/lbfgs.h>

#include "defaults/twins.h"

namespace lockstep::test {
namespace {

RANKS_TEST(TrueGradients, InputsHooksAndRetainedGradientsGetThisRanksOwn) {
  for (const double scale : {1.0, 1024.0}) {
    Twins run;
    Plugin plugin(rank.world(), run.net, run.sgd,
                  {.loss_scale = LossScale{.initial = scale, .dynamic = scale > 1}});
    at::Tensor seen, inner, custom;
    run.net.weights[1].register_hook([&](const at::Tensor& grad) {
      seen = grad.clone();
      EXPECT_EQ(plugin.gradient_scale().item<double>(), 1);
    });
    const at::Tensor rows = batch(rank.number, 0).requires_grad_();
    const auto expected =
        torch::autograd::grad({run.stock.loss(rows)}, {rows, run.stock.weights[1]});
    const at::Tensor hidden = rows * 1;
    hidden.retain_grad();
    hidden.register_hook([&](const at::Tensor& grad) { inner = grad.clone(); });
    const at::Tensor loss =
        run.net.loss(during_backward(hidden, [&] { custom = plugin.gradient_scale(); }));
    for (int pass = 1; pass <= 2; ++pass) {
      plugin.backward(loss, {.samples = 1 + rank.number, .retain_graph = true});
      EXPECT_LE(relative_error(rows.grad(), pass * expected[0]), 1e-6);
      EXPECT_LE(relative_error(hidden.grad(), pass * expected[0]), 1e-6);
      EXPECT_LE(relative_error(inner, expected[0]), 1e-6);
      EXPECT_LE(relative_error(seen, expected[1]), 1e-6);
      EXPECT_EQ(plugin.gradient_scale().item<double>(), 1);
      EXPECT_FLOAT_EQ(custom.item<double>(), scale * (1 + rank.number) / (0.5 + 0.5 * rank.size));
    }
    EXPECT_TRUE(plugin.step().applied());
  }
}

RANKS_TEST(TrueGradients, AGraphThatTheHostSplitsStillHasTheScaleInside, .sizes = {2}) {
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, {.loss_scale = LossScale::fixed(1024)});
  const at::Tensor trunk = run.net.layer(0, batch(rank.number, 0));
  const at::Tensor cut = trunk.detach().requires_grad_();
  plugin.scale_loss(run.net.loss({1, 2}, cut), [&](const at::Tensor& scaled) {
    scaled.backward();
    trunk.backward(cut.grad());
  });
  plugin.step();
  run.step_stock(run.stock.loss(whole_batch(rank.size, 0)));
  EXPECT_LE(run.error(), 1e-4);
}

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Map = std::function<at::Tensor(const at::Tensor&)>;

/// The identity, with a backward of the host's own.
struct Custom : torch::autograd::Function<Custom> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Map* backward) {
    context->saved_data["backward"] = reinterpret_cast<std::int64_t>(backward);
    return x.clone();
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* map = reinterpret_cast<const Map*>(context->saved_data["backward"].toInt());
    return {(*map)(gradients[0]), {}};
  }
};

RANKS_TEST(TrueGradients, SoDoThoseThatOnlyANestedBackwardReaches, .sizes = {1}) {
  const auto run = [](const Net& net, const std::function<void(const at::Tensor&)>& backward) {
    at::Tensor gain = seeded({kWidth}, 3).requires_grad_();
    const Map nested = [&](const at::Tensor& gradient) {
      const c10::AutoGradMode with_graph(true);
      const at::Tensor input = at::ones_like(gradient).requires_grad_();
      const at::Tensor inner = input * gain;
      inner.register_hook([](const at::Tensor& grad) { return grad.clamp(-1e-3, 1e-3); });
      (inner * 2).backward(gradient);
      return input.grad();
    };
    backward(net.loss({1, 2}, Custom::apply(net.layer(0, batch(0, 0)), &nested)));
    return gain.grad();
  };
  Twins twins;
  Plugin plugin(rank.world(), twins.net, twins.sgd, {.loss_scale = LossScale::fixed(1024)});
  const at::Tensor ours = run(twins.net, [&](const at::Tensor& loss) { plugin.backward(loss); });
  plugin.step();
  const at::Tensor stock = run(twins.stock, [&](const auto& loss) { twins.step_stock(loss); });
  EXPECT_LE(relative_error(ours, stock), 1e-6);
  EXPECT_LE(twins.error(), 1e-4);
}

RANKS_TEST(TrueGradients, ACustomBackwardThatDependsOnTheScaleIsRefused, .sizes = {1, 2}) {
  using T = const at::Tensor&;
  Plugin* current = nullptr;
  const std::vector<Map> right{
      [](T g) { return g.neg() * 0.5; }, [](T g) { return g.clamp_min(0); },
      [](T g) { return at::where(g.isfinite(), g, at::zeros_like(g)); },
      [](T g) { return g * at::ones_like(g).sigmoid() - g.mean(); },
      [&](T g) { return (g / current->gradient_scale()).tanh() * current->gradient_scale(); }};
  const std::vector<Map> wrong{
      [](T g) { return g.clamp(-0.01, 0.01); }, [](T g) { return (2 * g).sign_(); },
      [](T g) { return g / g.norm(); }, [](T g) { return g * (g.abs() > 1e-3); },
      [](T g) { return g.norm().item<double>() > 1 ? g * 0 : g; }};
  for (const auto* maps : {&right, &wrong}) {
    for (const Map& map : *maps) {
      Twins run;
      Plugin plugin(rank.world(), run.net, run.sgd, {.loss_scale = LossScale::fixed(1024)});
      current = &plugin;
      const auto backward = [&] {
        const at::Tensor hidden = run.net.layer(0, batch(rank.number, 0));
        plugin.backward(run.net.loss({1, 2}, Custom::apply(hidden, &map)));
      };
      if (maps == &right) {
        backward();
      } else {
        EXPECT_THAT(thrown<UsageError>(backward), mentions("Custom", "gradient_scale()"));
      }
      EXPECT_EQ(plugin.step().applied(), maps == &right);
    }
  }
}

RANKS_TEST(TrueGradients, AHookThatClampsMeansWhatItDoesInFp32, .sizes = {1, 2}) {
  for (const OptLevel level : {OptLevel::O1, OptLevel::O2}) {
    // On several ranks each clamps its own gradient, so there the limit is out of reach.
    const double limit = rank.size == 1 ? 0.02 : 1;
    const auto clamp = [limit](const at::Tensor& grad) { return grad.clamp(-limit, limit); };
    Twins run;
    for (const Net* net : {&run.net, &run.stock}) {
      for (const at::Tensor& parameter : net->parameters()) parameter.register_hook(clamp);
    }
    {
      // It overflows at first, which the clamp must not hide.
      PluginOptions options = in_fp16(1 << 22);
      options.opt_level = level;
      Plugin plugin(rank.world(), run.net, run.sgd, options);
      for (int step = 0; plugin.updates() < 5; ++step) {
        plugin.backward(plugin.forward([&] { return run.net.loss(batch(rank.number, step)); }));
        if (plugin.step().applied()) run.step_stock(run.stock.loss(whole_batch(rank.size, step)));
      }
      EXPECT_GT(plugin.steps(), 5);
    }
    EXPECT_LE(run.error(), 5e-3) << to_string(level);
  }
}

RANKS_TEST(TrueGradients, AHookMayWriteThroughDataAndUseHalfActivations, .sizes = {1}) {
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, in_fp16());
  run.net.biases[0].register_hook([](const at::Tensor& grad) { grad.data().zero_(); });
  at::Tensor product;
  plugin.backward(plugin.forward([&] {
    const at::Tensor hidden = run.net.layer(0, batch(0, 0));
    const at::Tensor next = at::linear(hidden, run.net.weights[1]);
    next.register_hook([&, input = hidden.detach()](const at::Tensor& grad) {
      product = grad.t().mm(input) / plugin.gradient_scale();
    });
    return run.net.loss({2}, next);
  }));
  plugin.finalize_gradients();
  EXPECT_FALSE(run.net.biases[0].grad().any().item<bool>());
  EXPECT_LE(relative_error(product, run.net.weights[1].grad()), 1e-3);
}

RANKS_TEST(TrueGradients, AnOverflowInWhatOneRanksHostGetsSkipsTheStep) {
  for (const bool through_grad : {true, false}) {
    Twins run;
    Plugin plugin(rank.world(), run.net, run.sgd, in_fp16(1024));
    for (int step = 0; step < 4; ++step) {
      const double gain = step == 1 && rank.number == 1 ? 100 : 1;
      const at::Tensor x =
          at::ones({}, at::dtype(c10::kHalf).device(test_device())).requires_grad_();
      at::Tensor loss = plugin.forward([&] { return run.net.loss(batch(rank.number, step)); });
      if (through_grad) {
        loss = loss * plugin.grad({x * gain}, {x})[0].sign();
      } else {
        loss = loss + x * gain;
      }
      plugin.backward(loss);
      if (step % 2 == 1 && through_grad) plugin.finalize_gradients();
      EXPECT_EQ(plugin.step().overflowed(), step == 1);
    }
    EXPECT_EQ(plugin.loss_scale(), 512);
  }
}

RANKS_TEST(TrueGradients, AnInfiniteTrialLossOnlyShortensALineSearch) {
  const auto poisson = [](const at::Tensor& w, const at::Tensor& x, const at::Tensor& counts) {
    const at::Tensor z = x.mv(w);
    return (z.exp() - counts * z).mean();
  };
  const at::Tensor x = 500 * seeded({60, 3}, 1);
  const at::Tensor counts = (x.mv(seeded({3}, 2)) / 500).exp().round();
  const auto options = torch::optim::LBFGSOptions(1).line_search_fn("strong_wolfe");
  const at::Tensor v = at::zeros({3}, test_device()).requires_grad_();
  const at::Tensor w = v.detach().clone().requires_grad_();
  torch::optim::LBFGS plain({v}, options), lbfgs({w}, options);
  Plugin plugin(rank.world(), {{"w", w}}, {lbfgs});
  int infinite = 0;
  for (int step = 0; step < 5; ++step) {
    plain.step([&] {
      plain.zero_grad();
      at::Tensor loss = poisson(v, x, counts);
      infinite += loss.isinf().item<int>();
      loss.backward();
      return loss;
    });
    const StepResult result = plugin.step([&] {
      at::Tensor loss =
          poisson(w, x.chunk(rank.size)[rank.number], counts.chunk(rank.size)[rank.number]);
      plugin.backward(loss);
      return loss;
    });
    EXPECT_TRUE(result.applied());
  }
  EXPECT_GT(infinite, 0);
  EXPECT_NEAR(poisson(w, x, counts).item<double>(), poisson(v, x, counts).item<double>(), 1e-4);
}

}  // namespace
}  // namespace lockstep::test
