#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/utils.h>

#include <span>

#include "defaults/twins.h"
#include "support/strict_transport.h"

namespace lockstep::test {
namespace {

using T = const at::Tensor&;
using Tensors = std::vector<at::Tensor>;

/// Has tied weights, a captured activation, noise, statistics and a nested piece.
struct Odd : Net {
  explicit Odd(bool recomputing) : recomputes(recomputing) { to(test_device()); }

  template <typename Body, typename... Arguments>
  auto piece(const Body& body, const Arguments&... arguments) {
    return recomputes ? recompute(body, arguments...) : body(arguments...);
  }

  at::Tensor forward(T input) {
    const at::Tensor skip = layer(0, input);
    const auto block = [this, skip](T x, int depth) {
      const auto inner = [this](T y) { return at::dropout(layer(1, layer(1, y)), 0.25, true); };
      const at::Tensor noisy = norm(piece(inner, layer(depth, x))) + at::randn_like(x);
      return std::pair(layer(1, noisy * skip), noisy.sigmoid());
    };
    const auto [first, gate] = piece(block, skip, 0);
    const at::Tensor second = piece(block, at::dropout(first, 0.1, true), 2).first;
    return (layer(1, second) * gate).square().mean();
  }

  Tensors state() const {
    Tensors all = parameters();
    for (T buffer : buffers()) all.push_back(buffer);
    all.push_back(at::rand({3}, test_device()));
    return all;
  }

  bool recomputes;
  torch::nn::BatchNorm1d norm = register_module(
      "norm", torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(kWidth).momentum(std::nullopt)));
};

/// `run` gets a model without recomputation, and then one with it.
void expect_same_bits(const std::function<Tensors(Odd&)>& run) {
  Tensors results;
  for (const bool recomputes : {false, true}) {
    torch::manual_seed(1);
    Odd net(recomputes);
    const at::Tensor own = joined(run(net));
    results.push_back(at::cat({own, joined(net.state())}));
  }
  EXPECT_TRUE(results[0].equal(results[1])) << relative_error(results[1], results[0]);
}

TEST(Recompute, KeepsEveryBitWithoutAPlugin) {
  expect_same_bits([](Odd& net) {
    const at::Tensor loss = net.forward(batch(0, 0)) + net.forward(batch(0, 1));
    loss.backward({}, true);
    loss.backward();
    return grads_of(net.parameters());
  });
  expect_same_bits([](Odd& net) {
    const at::Tensor x = batch(0, 0).requires_grad_();
    const at::Tensor loss = net.forward(x);
    const at::Tensor slope = torch::autograd::grad({loss}, {x}, {}, true, true)[0];
    return torch::autograd::grad({loss + slope.square().sum()}, net.parameters());
  });
  expect_same_bits([](Odd& net) {
    amp::in_dtype(
        c10::kBFloat16, [&](T x) { return net.forward(x); }, batch(0, 0))
        .backward();
    return grads_of(net.parameters());
  });
}

RANKS_TEST(Recompute, KeepsEveryBitUnderAPlugin, .sizes = {1, 2}) {
  for (const PluginOptions& options :
       {PluginOptions(), in_fp16(), PluginOptions{.opt_level = OptLevel::O2}}) {
    expect_same_bits([&](Odd& net) {
      torch::optim::Adam adam(net.parameters(), 0.01);
      Plugin plugin(rank.world(), net, adam, options);
      for (int step = 0; step < 3; ++step) {
        const auto loss = [&] { return net.forward(batch(rank.number, step)); };
        plugin.backward(step == 1 ? loss() : plugin.forward(loss));
        EXPECT_TRUE(plugin.step().applied());
      }
      return Tensors();
    });
  }
}

RANKS_TEST(Recompute, ACaptureReplaysIt, .sizes = {2}) {
  expect_same_bits([&](Odd& net) {
    net.norm->options.momentum(0.1);
    torch::optim::SGD sgd(net.parameters(), 0.1);
    Plugin plugin(rank.world(), net, sgd);
    Capture pass = plugin.capture([&](const Tensors& x) { return Tensors{net.forward(x[0])}; });
    for (int step = 0; step < 7; ++step) {
      pass({batch(rank.number, step)});
      plugin.step();
    }
    EXPECT_EQ(pass.replays(), 4) << pass.refusal();
    return Tensors();
  });
}

TEST(Recompute, FreesActivationsUntilTheyAreNeededAndRunsOnce) {
  const Net net;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> made;
  const auto note = [&](T x) { return made.push_back(x.storage().getWeakStorageImpl()), x; };
  const auto inner = [&](T x) { return net.layer(2, note(net.layer(1, x))).sum(); };
  const at::Tensor loss =
      recompute([&](T x) { return recompute(inner, note(net.layer(0, x))); }, batch(0, 0));
  const auto expired = [](const auto& storage) { return storage.expired(); };
  EXPECT_EQ(std::ranges::count_if(made, expired), 2);
  loss.backward({}, true);
  EXPECT_EQ(std::ranges::count_if(made, expired), 5);
  EXPECT_EQ(made.size(), 5);
}

RANKS_TEST(Recompute, BucketsStillLeaveDuringBackward, .sizes = {2}) {
  const StrictScope strict(rank.world());
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd, {.distributed = {.bucket_bytes = 1}});
  std::int64_t sent = 0;
  const auto body = [&](T x) {
    const auto look = [&] { sent = strict.transport().reduced_bytes; };
    return run.net.loss({1, 2}, during_backward(run.net.layer(0, x), look));
  };
  plugin.backward(recompute(body, batch(rank.number, 0)));
  EXPECT_GE(sent, 2 * kWidth * kWidth * 4);
  plugin.step();
  run.step_stock(run.stock.loss(whole_batch(rank.size, 0)));
  EXPECT_LE(run.error(), 1e-4);
}

TEST(Recompute, TakesCachesHooksGeneratorsAndBuffersOfTheBodysOwn) {
  expect_same_bits([](Odd& net) {
    at::Generator own = at::detail::createCPUGenerator(5);
    at::Tensor table;
    const at::Tensor direction = seeded({kWidth}, 1);
    const auto body = [&](T x) {
      if (!table.defined()) table = at::arange(kWidth, x.options()).cos();
      x.register_hook([](T gradient) { return gradient * 3; });
      // As spectral normalisation does.
      direction.copy_(net.weights[0].detach().mv(direction)).div_(direction.norm());
      const at::Tensor y = net.layer(1, x * table + at::rand({kWidth}, own).to(x.device()));
      return y * direction + torch::autograd::grad({y.sum()}, {x}, {}, true, true)[0];
    };
    net.piece(body, net.layer(0, batch(0, 0))).square().sum().backward();
    return Tensors{joined(grads_of(net.parameters())), direction, at::rand({2}, own)};
  });
}

TEST(Recompute, NoticesAnyOtherValueThatReachesAnOperator) {
  const Net net;
  const at::Tensor all = seeded({2, kWidth}, 1);
  std::array<float, kWidth> numbers{};
  int second = 0;
  const auto tensor = [&] {
    return at::tensor(std::vector<float>(kWidth, static_cast<float>(second)));
  };
  const at::Tensor edges = all.t().mm(all).to_sparse(), others = (edges * 2).coalesce();
  const std::array scalars{at::scalar_tensor(2), at::scalar_tensor(3)};
  const std::vector<std::function<at::Tensor(T)>> bodies{
      [&](T x) { return x * all[second]; },
      [&](T x) { return x.exp().narrow(1, second, 3); },
      [&](T x) { return net.layer(1 - second, net.layer(second, x)); },
      [&](T x) { return x * scalars.at(second); },
      [&](T x) { return x * tensor().to(x.device()); },
      [&](T x) { return x * at::from_blob(numbers.data(), {kWidth}).to(x.device()); },
      [&](T x) { return (second == 0 ? edges : others).mm(x.t()); }};
  // The simulated GPU has no sparse products.
  for (const auto& body :
       std::span(bodies).first(bodies.size() - (test_device().is_cpu() ? 0 : 1))) {
    second = 0;
    const at::Tensor y =
        recompute([&](T x) { return body(x).sin().sum(); }, net.layer(0, batch(0, 0)));
    second = 1;
    ++numbers[0];
    EXPECT_THAT(thrown<UsageError>([&] { y.backward(); }), mentions("recomputed body"))
        << &body - bodies.data();
  }
}

TEST(Recompute, TakesListsAndTensorsFromInferenceMode) {
  expect_same_bits([](Odd& net) {
    const at::Tensor features = [] {
      const c10::InferenceMode frozen;
      return batch(0, 1) * 2;
    }();
    const auto body = [&](const Tensors& x) { return net.layer(1, x[0] + x[1]); };
    net.piece(body, Tensors{net.layer(0, batch(0, 0)), features}).sum().backward();
    return grads_of(net.parameters());
  });
}

TEST(Recompute, RefusesWhatItCannotRepeat) {
  Odd net(true);
  const auto input = [&] { return net.layer(0, batch(0, 0)); };
  const auto refusal = [](const std::function<at::Tensor()>& forward) {
    return thrown<UsageError>([&] { forward().sum().backward(); });
  };
  int index = 0;
  double gain = 2;
  at::Tensor held = seeded({kWidth}, 1);
  const auto body = [&](T x) { return net.norm(net.layer(index, (x + held) * gain)); };
  std::vector<std::pair<const char*, std::function<void()>>> changes{
      {"another tensor", [&] { ++index; }},
      {"aten::mul", [&] { gain = 3; }},
      {"batch_norm", [&] { net.eval(); }},
      {"written to since", [&] { held.add_(1); }},
      {"written to since", [&] { net.weights[index].detach().mul_(2); }},
      {"that is gone", [&] { held = held * 2; }}};
  if (held.is_cpu()) changes.emplace_back("written to since", [&] { held.data().mul_(2); });
  for (const auto& [cause, change] : changes) {
    at::Tensor y = recompute(body, input());
    change();
    EXPECT_THAT(refusal([&] { return y; }), mentions(cause, "as arguments"));
  }
  EXPECT_THAT(refusal([&] { return recompute([](T x) { return x.relu_(); }, input()); }),
              mentions("its input", "aten::relu_"));
  EXPECT_THAT(refusal([&] { return recompute([](T x) { return x.exp().add_(1); }, input()); }),
              mentions("not in place"));
  const auto averaging = [&](T x) { return x * (held = held * 0.9 + x.detach().mean(0)); };
  EXPECT_THAT(refusal([&] { return recompute(averaging, input()); }), mentions("that is gone"));
}

RANKS_TEST(Recompute, RefusesACollectiveOnAllRanks, .sizes = {2}) {
  const auto body = [&](T x) { return rank.world().all_gather_with_grad(x); };
  EXPECT_THAT(thrown<UsageError>([&] { recompute(body, batch(0, 0).requires_grad_()); }),
              mentions("collective", "outside recompute()"));
  EXPECT_EQ(rank.world().mean(1.0), 1);
}

}  // namespace
}  // namespace lockstep::test
