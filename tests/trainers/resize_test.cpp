// Plugin::resize(), against the same surgery on stock LibTorch.

#include <torch/optim/adagrad.h>
#include <torch/optim/rmsprop.h>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

namespace optim = torch::optim;

at::Tensor indices(const std::vector<std::int64_t>& values) {
  return at::tensor(values, c10::kLong);
}

/// Two layers whose hidden units are pruned, cloned and added.
struct Growing : Loop {
  explicit Growing(int rule) {
    const auto all = Growing::tensors();
    if (rule == 0)
      optimizer =
          std::make_unique<optim::AdamW>(all, optim::AdamWOptions(0.02).eps(1e-3).amsgrad(true));
    if (rule == 1) optimizer = momentum(all);
    if (rule == 2)
      optimizer = std::make_unique<optim::RMSprop>(
          all, optim::RMSpropOptions(0.003).eps(1e-3).momentum(0.5).centered(true));
    if (rule == 3)
      optimizer = std::make_unique<optim::Adagrad>(all, optim::AdagradOptions(0.05).eps(1e-2));
    if (rule == 4)
      optimizer = std::make_unique<lockstep::optim::Lamb>(
          all, lockstep::optim::LambOptions(0.02).eps(1e-3));
    if (rule == 5)
      optimizer =
          std::make_unique<Unfused<optim::RMSprop>>(all, optim::RMSpropOptions(0.003).eps(1e-3));
  }
  Models models() override { return {{"in", in}, {"out", out}}; }
  std::vector<at::Tensor> tensors() override { return {in, out}; }
  at::Tensor loss(const at::Tensor& rows) override {
    // It outlives the step, with autograd's nodes for the old shapes.
    return last = (at::linear(at::linear(rows, in).tanh(), out).to(c10::kFloat) - rows)
                      .square()
                      .mean();
  }
  void before_step(int step) override {
    const std::int64_t units = in.size(0);
    if (step == 0) change({}, 3, step);
    if (step == 2) change(at::arange(units) % 3 != 1, 0, step);
    if (step == 4) change(indices({9, 0, 0, 5, 2, 7, 7}), 30, step);
    if (step == 6) change(at::arange(units).flip(0), 0, step);
  }
  void change(const at::Tensor& keep, std::int64_t count, int step) {
    for (const int dim : {0, 1}) {
      at::Tensor& tensor = dim == 0 ? in : out;
      const at::Tensor add = seeded({count, kWidth}, 50 + 2 * step + dim).transpose(0, dim) * 0.3;
      if (plugin != nullptr) {
        // Only rank 0's values count.
        plugin->resize(tensor, keep, count > 0 ? add + plugin->world().rank() : at::Tensor(), dim);
        continue;
      }
      const auto apply = [&](const at::Tensor& old, const at::Tensor& added) {
        const at::Tensor rows = old.detach().transpose(0, dim);
        return at::cat({(keep.defined() ? rows.index({keep}) : rows).transpose(0, dim), added},
                       dim);
      };
      swap_tensor(*optimizer, tensor, apply(tensor, add),
                  [&](const at::Tensor& moment) { return apply(moment, add * 0); });
    }
  }
  bool step(Plugin& with) {
    with.backward(
        with.forward([&] { return loss(share(with.world(), static_cast<int>(with.steps()))); }));
    return with.step().applied();
  }

  at::Tensor in = seeded({40, kWidth}, 1).requires_grad_();
  at::Tensor out = (seeded({kWidth, 40}, 2) * 0.3).requires_grad_();
  at::Tensor last;
};

RANKS_TEST(Resize, TakesMastersAndMomentsAlong) {
  for (const int rule : {0, 1, 2, 3, 4, 5}) {
    SCOPED_TRACE(rule);
    expect_like_one_process(rank, {making<Growing>(rule)});
    if (rule < 5) expect_like_one_process(rank, {making<Growing>(rule), {.shard_optimizer = true}});
  }
}

RANKS_TEST(Resize, LosesNoBitOfAMasterOrAnAverage) {
  std::vector<at::Tensor> results;
  for (const bool sharded : {false, true}) {
    Growing loop(0);
    Plugin plugin(rank.world(), loop.models(), {*loop.optimizer},
                  {.opt_level = OptLevel::O2, .shard_optimizer = sharded});
    hooks::WeightAverage average(plugin, 0.5);
    for (int step = 0; step < 3; ++step) loop.step(plugin);
    const at::Tensor weights = plugin.weights().tensors.at("in");
    const at::Tensor averaged = average.weights().tensors.at("in");
    const at::Tensor keep = at::arange(39, 1, -1);
    const at::Tensor add = seeded({2, kWidth}, 3).cpu();
    {
      const Scope swapped = average.swap_in();
      plugin.resize(loop.in, keep, add);
    }
    EXPECT_EQ(loop.in.scalar_type(), c10::kBFloat16);
    EXPECT_TRUE(plugin.weights().tensors.at("in").equal(at::cat({weights.index({keep}), add})));
    EXPECT_TRUE(average.weights().tensors.at("in").equal(at::cat({averaged.index({keep}), add})));
    for (int step = 0; step < 2; ++step) loop.step(plugin);
    results.push_back(
        joined({plugin.weights().tensors.at("in"), average.weights().tensors.at("in")}));
  }
  EXPECT_TRUE(results[0].equal(results[1]));
}

RANKS_TEST(Resize, ToNothingAndBack, .sizes = {2}) {
  Growing loop(0);
  Plugin plugin(rank.world(), loop.models(), {*loop.optimizer},
                {.opt_level = OptLevel::O2, .shard_optimizer = true});
  loop.plugin = &plugin;
  Capture pass = plugin.capture([&](const std::vector<at::Tensor>& inputs) {
    return std::vector{
        (at::linear(at::linear(inputs[0], loop.in), loop.out)).to(c10::kFloat).square().mean()};
  });
  for (const int units : {40, 0, 7}) {
    loop.change(indices({}), units, 0);
    for (int step = 0; step < 5; ++step) {
      pass({share(rank.world(), step)});
      EXPECT_TRUE(plugin.step().applied());
    }
    plugin.load(plugin.save(rank.folder));
    EXPECT_EQ(loop.out.size(1), units);
  }
  EXPECT_EQ(pass.refusal(), "");
  EXPECT_GE(pass.replays(), 3);
}

RANKS_TEST(Resize, RefusesOnAllRanksAndChangesNothing) {
  Growing loop(0);
  Plugin plugin(rank.world(), loop.models(), {*loop.optimizer}, {.opt_level = OptLevel::O2});
  loop.step(plugin);
  const at::Tensor before = plugin.weights().tensors.at("in");
  const bool odd = rank.number == 1;
  const auto refusal = [&](const at::Tensor& tensor, const at::Tensor& keep,
                           const at::Tensor& add = {}, int dim = 0) {
    return thrown<Error>([&] { plugin.resize(tensor, keep, add, dim); });
  };
  EXPECT_THAT(refusal(loop.in.detach(), {}), mentions("none of this plugin's parameters"));
  EXPECT_THAT(refusal(loop.in, indices({odd ? 40 : 0})), mentions("from 0 to 39"));
  EXPECT_THAT(refusal(loop.in, indices({-1})), mentions("from 0 to 39"));
  EXPECT_THAT(refusal(loop.in, at::ones({39}, c10::kBool)), mentions("must have shape [40]"));
  EXPECT_THAT(refusal(loop.in, at::ones({40})), mentions("Long indices, or a mask"));
  EXPECT_THAT(refusal(loop.in, {}, at::ones({2, 5})), mentions("[2, 5]", "all other sizes"));
  EXPECT_THAT(refusal(loop.in, {}, {}, 2), mentions("dimension 2"));
  EXPECT_THAT(refusal(loop.in, indices({0, odd ? 2 : 1})),
              mentions("the ranks differ in resize()", "kept slices"));
  EXPECT_THAT(refusal(loop.in, {}, at::ones({odd ? 2 : 1, kWidth})),
              mentions("an addition of shape [2, 6]"));
  EXPECT_THAT(refusal(odd ? loop.out : loop.in, {}), mentions("'in'", "'out'"));
  plugin.backward(plugin.forward([&] { return loop.loss(share(rank.world(), 1)); }));
  EXPECT_THAT(refusal(loop.in, {}), mentions("between a backward and its step"));
  EXPECT_TRUE(plugin.weights().tensors.at("in").equal(before));
  EXPECT_TRUE(plugin.step().applied());
}

}  // namespace
}  // namespace lockstep::test
