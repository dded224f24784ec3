// Buffers through skipped steps, broadcasts, checkpoints and averages.

#include <c10/core/InferenceMode.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/batchnorm.h>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Has statistics of a stock layer, and its own that it writes in three ways.
struct Normed : Net {
  Normed() : Net(2) { to(test_device()); }

  at::Tensor fit(const at::Tensor& rows) {
    const at::Tensor hidden = rows.matmul(weights[0]);
    const at::Tensor mean = hidden.detach().mean(0).to(c10::kFloat);
    in_place.lerp_(mean.to(in_place.dtype()), 0.1);
    strided.data().lerp_(mean.to(strided.dtype()), 0.1);
    renewed.set_data((renewed + mean).to(renewed.dtype()) / 2);
    return (layer(1, norm(hidden)).to(c10::kFloat) - rows.flip(1)).square().mean();
  }
  std::vector<at::Tensor> statistics() const {
    return {norm->running_mean, norm->running_var, in_place, strided, renewed};
  }

  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(kWidth));
  at::Tensor in_place = register_buffer("in_place", seeded({kWidth}, 1).to(c10::kDouble));
  at::Tensor strided = register_buffer("strided", seeded({kWidth, 2}, 2).select(1, 0));
  at::Tensor renewed = register_buffer("renewed", seeded({kWidth}, 3));
  at::Tensor mask = register_buffer("mask", at::full({3, 3}, -kInfinity, test_device()).triu(1));
};

struct Training {
  explicit Training(Rank& rank, const PluginOptions& options = {})
      : plugin(rank.world(), net, *optimizer, options) {}

  /// That rank's batch holds an infinity.
  at::Tensor loss(int spoilt = -1) {
    const at::Tensor rows = share(plugin.world(), static_cast<int>(plugin.steps())).clone() + 1;
    if (spoilt == plugin.world().rank()) rows[0][0] = kInfinity;
    return plugin.forward([&] { return net.fit(plugin.cast_input(rows)); });
  }
  bool step(int spoilt = -1) {
    plugin.backward(loss(spoilt));
    return plugin.step().applied();
  }

  Normed net;
  OptimizerPtr optimizer = adam(net.parameters());
  Plugin plugin;
};

RANKS_TEST(Buffers, ASkippedStepLeavesThemFinite, .sizes = {1, 2, 3}) {
  for (const PluginOptions& options :
       std::vector<PluginOptions>{{},
                                  {.opt_level = OptLevel::O2},
                                  {.opt_level = OptLevel::O3},
                                  {.distributed = {.broadcast_buffers = false}}}) {
    Training run(rank, options);
    const at::Tensor mask = run.net.mask.clone();
    for (const int spoilt : {0, -1, -1, 0, 0, rank.size - 1, -1}) {
      const at::Tensor before = joined(run.net.statistics());
      EXPECT_EQ(run.step(spoilt), spoilt < 0);
      const at::Tensor after = joined(run.net.statistics());
      ASSERT_TRUE(after.isfinite().all().item<bool>());
      if (spoilt <= 0 && rank.number == 0) EXPECT_EQ(after.equal(before), spoilt == 0);
      if (options.distributed.broadcast_buffers) expect_replicas_equal(rank.world(), {after});
    }
    EXPECT_TRUE(run.net.mask.equal(mask));
  }
}

RANKS_TEST(Buffers, SoDoesABatchThatTheHostLeavesOut, .sizes = {1, 2}) {
  Training run(rank);
  run.step();
  const at::Tensor before = joined(run.net.statistics());
  run.loss(rank.number);
  EXPECT_TRUE(run.plugin.step().skipped());
  EXPECT_TRUE(joined(run.net.statistics()).equal(before));

  run.plugin.backward(run.loss(rank.number));
  run.plugin.finalize_gradients();
  run.optimizer->zero_grad();
  run.plugin.save(rank.folder);
  EXPECT_TRUE(joined(run.net.statistics()).equal(before));
}

RANKS_TEST(Buffers, ASkippedStepKeepsWhatWasWrittenOrLoadedBeforeIt, .sizes = {2}) {
  Training run(rank);
  run.step();
  const at::Tensor saved = joined(run.net.statistics());
  run.plugin.save(rank.folder);
  run.step();
  run.plugin.load(rank.folder);
  run.net.mask[2][0] = -kInfinity;
  EXPECT_FALSE(run.step(0));
  EXPECT_TRUE(joined(run.net.statistics()).equal(saved));
  EXPECT_EQ(run.net.mask.isinf().sum().item<int>(), 4);

  // A mask that the forward has grown, beside a queue of its outputs.
  const at::Tensor loss = run.loss(0);
  run.net.mask.set_data(at::full({4, 4}, -kInfinity, test_device()).triu(1));
  run.net.renewed.set_data(run.net.renewed.repeat({2}));
  run.plugin.backward(loss);
  run.plugin.step();
  EXPECT_EQ(run.net.mask.isinf().sum().item<int>(), 6);
  EXPECT_TRUE(run.net.renewed.isfinite().all().item<bool>());
}

using Maker = std::function<at::Tensor(const at::Tensor&)>;

/// Each makes a buffer from values of the shape [3, 4].
std::vector<std::pair<std::string, Maker>> layouts() {
  const auto thinned = [](const at::Tensor& x) { return x * at::eye(3, 4, x.options()); };
  return {{"expanded",
           [](const at::Tensor& x) {
             return x[0].expand({5, 4});
           }},
          {"transposed", [](const at::Tensor& x) { return x.t(); }},
          {"sliced", [](const at::Tensor& x) { return x.slice(1, 1, 4, 2); }},
          {"windows", [](const at::Tensor& x) { return x.flatten().unfold(0, 4, 2); }},
          {"scalar", [](const at::Tensor& x) { return x.sum(); }},
          {"empty", [](const at::Tensor& x) { return x.narrow(0, 0, 0); }},
          {"flags", [](const at::Tensor& x) { return (x > 0).t(); }},
          {"conjugate", [](const at::Tensor& x) { return at::complex(x, x + 1).conj(); }},
          {"negated", [](const at::Tensor& x) { return x._neg_view(); }},
          {"inferred",
           [](const at::Tensor& x) {
             const c10::InferenceMode mode;
             return x.clone().slice(1, 0, 4, 2);
           }},
          {"coordinates", [=](const at::Tensor& x) { return thinned(x).to_sparse(); }},
          {"rows", [=](const at::Tensor& x) { return thinned(x).to_sparse_csr(); }}};
}

struct Holder : Net {
  explicit Holder(const at::Tensor& value) : Net(1), held(register_buffer("held", value)) {}
  at::Tensor values() const { return held.to_dense().resolve_conj().resolve_neg().clone(); }

  at::Tensor held;
  OptimizerPtr optimizer = momentum(parameters());
};

RANKS_TEST(Buffers, OfAnyLayoutAreSharedSavedAndResumed) {
  const World& world = rank.world();
  for (const auto& [name, make] : layouts()) {
    SCOPED_TRACE(name);
    const at::Tensor expected = Holder(make(seeded({3, 4}, 0))).values();
    Holder model(make(seeded({3, 4}, rank.number)));
    Plugin plugin(world, model, *model.optimizer, {.opt_level = OptLevel::O2});
    hooks::WeightAverage average(plugin, 0.5);
    for (int step = 0; step < 2; ++step) {
      plugin.backward(plugin.forward([&] { return model.loss(share(world, step)); }));
      plugin.step();
    }
    {
      const Scope averaged = average.swap_in();
      EXPECT_TRUE(model.values().equal(expected));
    }
    EXPECT_TRUE(model.values().equal(expected));

    Holder fresh(make(seeded({3, 4}, 9)));
    Plugin other(world, fresh, *fresh.optimizer);
    const hooks::WeightAverage resumed(other, 0.5);
    other.load(plugin.save(rank.folder / name));
    EXPECT_TRUE(fresh.values().equal(expected));
    EXPECT_EQ(fresh.held.layout(), model.held.layout());
  }
}

RANKS_TEST(Buffers, TakeTheShapeAndTheValuesThatWereSaved) {
  const World& world = rank.world();
  const at::Tensor table = seeded({5, 4}, 1);
  const at::Tensor small = seeded({2, 3}, 2);
  int count = 0;
  for (const auto& [start, saved] : std::vector<std::pair<at::Tensor, at::Tensor>>{
           {small.clone(), table},
           {table.clone(), small},
           {table.sum(), table},
           {table.new_empty({0}), table},
           {table[0].clone().expand({5, 4}), table},
           {small.to_sparse(), table.relu().to_sparse()},
           {small.to_sparse_csr(), table.relu().to_sparse_csr()}}) {
    SCOPED_TRACE(++count);
    Holder model(saved), fresh(start);
    const auto checkpoint =
        Plugin(world, model, *model.optimizer).save(rank.folder / std::to_string(count));
    Plugin plugin(world, fresh, *fresh.optimizer);
    count % 2 == 0 ? plugin.load_weights(checkpoint) : plugin.load(checkpoint);
    EXPECT_TRUE(fresh.values().equal(model.values()));
    plugin.backward(fresh.loss(share(world, 0)));
    EXPECT_TRUE(plugin.step().applied());
  }
}

RANKS_TEST(Buffers, ThatDoNotFitChangeNothing, .sizes = {2}) {
  const World& world = rank.world();
  const at::Tensor eye = at::eye(3, test_device());
  for (const at::Tensor& other : {eye.to(c10::kLong), eye.to_sparse()}) {
    Holder model(eye.to(c10::kDouble) * 7), fresh(other);
    model.weights[0].detach().zero_();
    const auto checkpoint = Plugin(world, model, *model.optimizer).save(rank.folder);
    const at::Tensor before = joined(fresh.parameters());
    Plugin plugin(world, fresh, *fresh.optimizer);
    EXPECT_THAT(thrown<CheckpointError>([&] { plugin.load(checkpoint); }), mentions("'held'"));
    EXPECT_TRUE(joined(fresh.parameters()).equal(before));
  }
  Holder uneven(rank.number == 0 ? eye : eye[0].expand({3, 3}));
  EXPECT_THAT(
      thrown<DivergenceError>([&] { const Plugin plugin(world, uneven, *uneven.optimizer); }),
      mentions("buffer 'held'", "from values [1, 3]"));
}

RANKS_TEST(Buffers, AreAveragedAndRestored) {
  Training run(rank);
  hooks::WeightAverage average(run.plugin, 0.75);
  const at::Tensor mask = run.net.mask.clone();
  at::Tensor expected;
  for (const int spoilt : {0, -1, -1, 1, -1, -1}) {
    if (!run.step(spoilt)) continue;
    const at::Tensor now = joined(run.net.statistics());
    expected = expected.defined() ? expected.lerp(now, 0.25) : now;
  }
  const at::Tensor live = joined(run.net.buffers());
  {
    const Scope averaged = average.swap_in();
    EXPECT_LE(relative_error(joined(run.net.statistics()), expected), 1e-6);
    EXPECT_TRUE(run.net.mask.equal(mask));
    run.loss();
    run.net.mask.set_data(at::zeros({9}, test_device()));
    const at::Tensor recomputed = joined(run.net.buffers());
    run.plugin.save(rank.folder);
    EXPECT_TRUE(joined(run.net.buffers()).equal(recomputed));
  }
  EXPECT_TRUE(joined(run.net.buffers()).equal(live));

  Training resumed(rank);
  hooks::WeightAverage again(resumed.plugin, 0.75);
  {
    const Scope early = again.swap_in();
    resumed.plugin.load(rank.folder);
  }
  EXPECT_TRUE(joined(resumed.net.buffers()).equal(live));
  const Scope averaged = again.swap_in();
  EXPECT_LE(relative_error(joined(resumed.net.statistics()), expected), 1e-6);
}

RANKS_TEST(Buffers, ThatAScriptAssignsAreRepairedAndRestored, .sizes = {2}) {
  torch::jit::Module script("Counter");
  script.register_parameter("gain", seeded({kWidth}, 1).requires_grad_(), false);
  script.register_buffer("seen", seeded({kWidth}, 2));
  script.define(
      "def forward(self, x):\n  self.seen = self.seen + x.mean(0)\n  return (x * "
      "self.gain).sum()\n");
  const auto optimizer = momentum(unique_parameters(script));
  Plugin plugin(rank.world(), script, *optimizer);
  hooks::WeightAverage average(plugin, 0.5);
  const auto loss = [&](double factor) {
    return script.forward({share(rank.world(), 0) * factor}).toTensor();
  };
  at::Tensor before;
  for (const double factor : {1.0, 1.0, kInfinity}) {
    before = script.attr("seen").toTensor().clone();
    plugin.backward(loss(factor));
    plugin.step();
  }
  EXPECT_TRUE(script.attr("seen").toTensor().equal(before));
  {
    const Scope averaged = average.swap_in();
    EXPECT_FALSE(script.attr("seen").toTensor().equal(before));
    loss(1);
  }
  EXPECT_TRUE(script.attr("seen").toTensor().equal(before));
}

RANKS_TEST(Buffers, SoAreThoseOfAnotherPluginAndAfterAThrow, .sizes = {1, 2}) {
  Training critic(rank), generator(rank);
  for (const int spoilt : {-1, 0, -1}) {
    critic.step();
    const at::Tensor loss = generator.loss(spoilt);
    generator.plugin.backward(loss + critic.net.fit(share(rank.world(), 0) * loss));
    EXPECT_EQ(generator.plugin.step().applied(), spoilt < 0);
  }
  const at::Tensor failing =
      during_backward(critic.loss(rank.number), [] { throw UsageError("no"); });
  EXPECT_THROW(critic.plugin.backward(failing), UsageError);
  EXPECT_TRUE(critic.step());
  EXPECT_TRUE(joined(critic.net.statistics()).isfinite().all().item<bool>());
}

RANKS_TEST(Buffers, MayLieInMemoryThatCannotBeWritten, .sizes = {1}) {
  static constexpr std::array kTable{1.0F, 2.0F, 3.0F};
  Holder model(at::from_blob(const_cast<float*>(kTable.data()), {3}));
  Plugin plugin(rank.world(), model, *model.optimizer);
  plugin.backward(model.loss(share(rank.world(), 0)));
  EXPECT_TRUE(plugin.step().applied());
}

}  // namespace
}  // namespace lockstep::test
