// Whatever a host does with half weights has its fp32 result, or is refused.

#include <ATen/ATen.h>
#include <lockstep/training/detail/model/master.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

#include <sstream>

#include "amp/fixture.h"

namespace lockstep::test {
namespace {

using T = const at::Tensor&;
/// Gets a weight, another of its shape, and a tensor of its own that lasts from step to step.
using Edit = std::function<void(T weight, T other, at::Tensor& kept)>;

std::vector<std::pair<const char*, Edit>> edits() {
  using K = at::Tensor&;
  return {{"decay", [](T w, T, K) { w.mul_(0.999); }},
          {"data", [](T w, T, K) { w.data().add_(1e-4); }},
          {"row", [](T w, T, K) { w[1].mul_(1.001); }},
          {"column", [](T w, T, K) { w.t()[2].sub_(w.select(1, 3), 1e-3); }},
          {"flat", [](T w, T, K) { w.reshape(-1).slice(0, 3, 20, 2).div_(1.001); }},
          {"copy", [](T w, T, K) { w.copy_(w * 0.999); }},
          {"cast", [](T w, T, K) { w.copy_(w.to(c10::kDouble) * 0.999); }},
          {"out", [](T w, T o, K) { at::lerp_out(const_cast<K>(w), w, o, 1e-3); }},
          {"teacher", [](T w, T o, K) { w.lerp_(o, 1e-3); }},
          {"lists",
           [](T w, T o, K) {
             at::_foreach_mul_({w.select(1, 0), o, w.select(1, 1)}, 0.999);
           }},
          {"mask", [](T w, T, K) { w.masked_fill_(w.abs() < 0.05, 1e-3); }},
          {"rows",
           [](T w, T, K) { w.index_put_({at::arange(2, w.device())}, w.slice(0, 0, 2) + 1e-4); }},
          {"picked",
           [](T w, T, K) {
             const at::Tensor rows = at::arange(1, 3, w.device());
             w.index_copy_(0, rows, w.index_select(0, rows) * 0.999);
           }},
          {"number",
           [](T w, T, K) {
             w.data().index_put_({1, 2}, 0).index_put_({w > 0.3}, 0.25);
           }},
          {"half mask", [](T w, T, K) { w.mul_((w.abs() > 0.05).to(w.scalar_type())); }},
          {"half zeros", [](T w, T, K) { w[1].copy_(at::zeros({kWidth}, w.options())); }},
          {"fp32 copy", [](T w, T, K) { w.copy_(w.to(c10::kFloat).clone().mul_(0.999)); }},
          {"norm", [](T w, T, K) { w.div_(w.norm(2, 1, true).pow(1e-3)); }},
          {"item", [](T w, T, K) { w[0].fill_(w[1][1].item()); }},
          {"undone",
           [](T w, T o, K) {
             const at::Tensor own = w.clone();
             w.copy_(o).add_(0.3).copy_(own);
           }},
          {"set_data", [](T w, T, K) { w.set_data(w * 0.999); }},
          {"set_", [](T w, T, K) { w.set_((w * 0.999).t().contiguous().t()); }},
          {"slow weights",
           [](T w, T, K slow) {
             if (!slow.defined()) slow = at::zeros_like(w).copy_(w);
             w.copy_(slow.lerp_(w, 0.5));
           }},
          {"old data",
           [](T w, T o, K old) {
             const at::Tensor now = w.data();
             w.set_data(old.defined() ? old : o * 0.5);
             old = now.mul_(0.999);
           }},
          {"own memory", [](T w, T, K own) {
             if (!own.defined()) w.set_data(own = w.clone());
             own.mul_(0.999);
           }}};
}

/// Its gradients are exact in half, so that all of a weight's bits can be held to fp32's.
struct Edited {
  explicit Edited(bool frozen, bool fused) {
    net.weights[0].requires_grad_(!frozen);
    optimizer = fused ? std::make_unique<optim::SGD>(net.parameters(), 1e-3)
                      : std::make_unique<Unfused<optim::SGD>>(net.parameters(), 1e-3);
  }
  void edit(const Edit& how) {
    const c10::AutoGradMode no_grad(false);
    how(net.weights[0], net.weights[1], kept);
  }
  Net net{2};
  std::unique_ptr<optim::SGD> optimizer;
  at::Tensor kept;
};

TEST(HostWeights, EachEditHasItsFp32Result) {
  struct Form {
    amp::Options options;
    bool frozen = false;
    bool fused = true;
    bool in_forward = false;
  };
  amp::Options compact = kBf16Masters;
  compact.compact_masters = true;
  const std::vector<Form> forms{{kBf16Masters},
                                {kFp16Masters},
                                {compact},
                                {kBf16Masters, true},
                                {kFp16Masters, true},
                                {kBf16Masters, false, false},
                                {kBf16Masters, false, true, true},
                                {kBf16Masters, true, true, true},
                                {{.opt_level = OptLevel::O3, .master_weights = true}}};
  for (const auto& row : edits()) {
    for (const Form& form : forms) {
      SCOPED_TRACE(c10::str(row.first, " in form ", &form - forms.data()));
      amp::Options options = form.options;
      options.loss_scale = LossScale::fixed(1);
      Edited stock(form.frozen, true), run(form.frozen, form.fused);
      amp::Amp amp(run.net, *run.optimizer, options);
      for (int step = 0; step < 4; ++step) {
        stock_steps(*stock.optimizer, stock.net, step, step + 1);
        stock.edit(row.second);
        amp_steps(amp, run.net, step, step + 1);
        form.in_forward ? amp.forward([&] { run.edit(row.second); }) : run.edit(row.second);
      }
      amp.forward([] {});
      EXPECT_EQ(run.net.weights[0].element_size(), 2);
      const at::Tensor rounded = amp.forward([&] {
        return run.net.weights[0].matmul(
            at::eye(kWidth, test_device()).to(run.net.weights[0].scalar_type()));
      });
      EXPECT_LE(relative_error(rounded, stock.net.weights[0]), 0.004) << "what forwards use";
      amp.detach();
      EXPECT_LE(relative_error(joined(run.net.parameters()), joined(stock.net.parameters())), 3e-7);
    }
  }
}

TEST(HostWeights, ReadsGiveTheMasters) {
  torch::nn::Linear layer(kWidth, 3);
  layer->to(test_device());
  const auto stock = std::dynamic_pointer_cast<torch::nn::LinearImpl>(layer->clone());
  optim::SGD optimizer(layer->parameters(), 0.1);
  amp::Amp amp(*layer, optimizer, kBf16Masters);
  const at::Tensor& weight = layer->weight;
  const at::Tensor x = seeded({2, kWidth}, 1);

  EXPECT_TRUE(layer(x).equal(stock->forward(x)));
  EXPECT_TRUE(layer->clone()->parameters()[0].equal(stock->weight));
  EXPECT_TRUE(weight.t().reshape(-1).equal(stock->weight.t().reshape(-1)));
  EXPECT_TRUE(
      weight.to(weight.options().device(c10::kCPU), false, true).equal(stock->weight.cpu()));
  EXPECT_EQ(weight[2][1].item<float>(), stock->weight[2][1].item<float>());
  EXPECT_EQ(weight.to(c10::kHalf).scalar_type(), c10::kHalf);
  EXPECT_EQ(amp.forward([&] { return weight * 2; }).scalar_type(), c10::kBFloat16);

  const at::Tensor penalty = weight.square().sum();
  EXPECT_TRUE(penalty.equal(stock->weight.square().sum()));
  amp.backward(penalty);
  EXPECT_TRUE(weight.grad().equal((2 * stock->weight).to(c10::kBFloat16)));
}

TEST(HostWeights, TorchSaveAndLoadCarryTheMasters) {
  const auto net = std::make_shared<Net>(), loaded = std::make_shared<Net>(3, 1);
  optim::SGD optimizer(net->parameters(), 1e-3), other(loaded->parameters(), 1e-3);
  amp::Amp amp(*net, optimizer, kBf16Masters), second(*loaded, other, kBf16Masters);
  amp_steps(amp, *net, 0, 2);
  std::stringstream file;
  torch::save(net, file);
  torch::load(loaded, file);
  amp_steps(amp, *net, 2, 3);
  amp_steps(second, *loaded, 2, 3);
  EXPECT_EQ(loaded->weights[0].scalar_type(), c10::kBFloat16);

  Net stock;
  optim::SGD plain(stock.parameters(), 1e-3);
  stock_steps(plain, stock, 0, 3);
  for (const auto& one : {net, loaded}) EXPECT_LE(update_error(one->parameters(), stock), 1e-4);
}

TEST(HostWeights, AnArchiveTakesTheMastersOfAListToo) {
  Net net(2);
  const at::Tensor start = joined(net.weights);
  optim::SGD optimizer(net.parameters(), 1e-3);
  const amp::Amp amp(net, optimizer, kBf16Masters);
  std::stringstream file;
  torch::serialize::OutputArchive out;
  out.write("all", c10::IValue(net.weights));
  out.save_to(file);
  torch::serialize::InputArchive in;
  in.load_from(file);
  c10::IValue all;
  in.read("all", all);
  EXPECT_TRUE(joined(all.toTensorVector()).equal(start));
}

TEST(HostWeights, ADistanceFromEarlierWeightsIsExactInAForward) {
  Net net(1);
  optim::SGD optimizer(net.parameters(), 0);
  amp::Amp amp(net, optimizer, kBf16Masters);
  const at::Tensor& weight = net.weights[0];
  const at::Tensor earlier = weight.detach() - 1e-4;
  amp.backward(amp.forward([&] {
    return (weight - earlier).square().sum() + at::mse_loss(weight, earlier, at::Reduction::Sum);
  }));
  EXPECT_LE(relative_error(weight.grad(), at::full_like(earlier, 4e-4)), 0.004);
}

TEST(HostWeights, WhatWouldPassThroughHalfIsRefusedAndChangesNothing) {
  Net net(1);
  optim::SGD optimizer(net.parameters(), 1e-3);
  amp::Amp amp(net, optimizer, kBf16Masters);
  amp_steps(amp, net, 0, 1);
  const at::Tensor& weight = net.weights[0];
  const at::Tensor before = joined({weight});
  const at::Tensor scratch =
      at::empty(weight.sizes(), weight.options()).copy_(weight.detach().to(c10::kFloat));

  EXPECT_THAT(thrown<UsageError>([&] { weight.data().copy_(scratch); }),
              mentions("'w0'", "clone()"));
  EXPECT_THAT(thrown<UsageError>([&] { scratch.lerp_(weight.data(), 1e-3); }),
              mentions("'w0'", "zeros_like()"));
  EXPECT_THAT(thrown<UsageError>([&] { scratch.copy_(weight.data()); }), mentions("'w0'"));
  const at::Tensor rows = at::arange(kWidth, test_device());
  EXPECT_THAT(thrown<UsageError>([&] { weight.data().index_copy_(0, rows, scratch); }),
              mentions("'w0'"));
  weight.set_data(scratch);
  EXPECT_THAT(thrown<UsageError>([&] { amp.forward([] {}); }), mentions("'w0'", "clone()"));
  EXPECT_THAT(thrown<UsageError>([&] { amp.forward([&] { weight.data().copy_(weight * 2); }); }),
              mentions("'w0'", "to(torch::kFloat)"));
  EXPECT_THROW(weight.mul_(2), c10::Error) << "it is a leaf";
  EXPECT_TRUE(joined({weight}).equal(before));

  amp.backward(weight.sum());
  weight.grad().add_(weight.data(), 0.5);
  EXPECT_TRUE(amp.step().applied()) << "weight decay by hand is as precise as its gradient";
}

TEST(HostWeights, AWriteThatWouldBeLostOrWhoseNumberWasRoundedIsRefused) {
  Net net(1);
  optim::SGD optimizer(net.parameters(), 1e-3);
  amp::Amp amp(net, optimizer, kBf16Masters);
  amp_steps(amp, net, 0, 1);
  at::Tensor w = net.weights[0].detach();
  const at::Tensor before = w.to(c10::kFloat);
  const at::Tensor factor = at::full({}, 0.999, w.options());
  const std::vector<std::pair<const char*, std::function<void()>>> writes{
      {"would be lost", [&] { w.to(c10::kFloat).mul_(0.999); }},
      {"would be lost", [&] { w.to(before.options())[1].data().zero_(); }},
      {"would be lost", [&] { w.type_as(before).add_(1); }},
      {"would be lost", [&] { amp.forward([&] { w.to(c10::kFloat).zero_(); }); }},
      {"0.999 is 1", [&] { w.mul_(factor); }},
      {"0.999 is 1", [&] { w.div_(at::ones(w.sizes(), w.options()) * 1.001); }},
      {"0.999 is 1", [&] { at::_foreach_mul_({w}, factor); }},
      {"0.999 is 1", [&] { w.copy_(factor * w); }},
      {"torch::tensor()", [&] { w.index_put_({1}, 0.1234); }},
      {"torch::tensor()", [&] { w.index_put_({w > 0}, 1e-3); }}};
  for (const auto& [cause, write] : writes)
    EXPECT_THAT(thrown<UsageError>(write), mentions("'w0'", cause));
  EXPECT_TRUE(w.equal(before));

  w.to(c10::kFloat, false, true).zero_();
  w.index_put_({1}, at::tensor(0.1234F)[0]);
  EXPECT_EQ(w[1][0].item<float>(), 0.1234F);
  amp.detach();
  EXPECT_NO_THROW(before.zero_());
}

TEST(HostWeights, AViewThatOutlivesThePluginRefusesWrites) {
  Net net(1);
  optim::SGD optimizer(net.parameters(), 1e-3);
  at::Tensor view;
  {
    amp::Amp amp(net, optimizer, kBf16Masters);
    amp_steps(amp, net, 0, 1);
    view = net.weights[0].data();
  }
  EXPECT_THAT(thrown<UsageError>([&] { view.mul_(0.9); }), mentions("'w0'", "new view"));
  EXPECT_TRUE(view.equal(net.weights[0]));
}

TEST(HostWeights, OneThatIsUsedAgainAndAgainGetsAllOfItsGradients) {
  constexpr int kUses = 600;
  for (const bool through_one_view : {false, true}) {
    Net net(1);
    optim::SGD optimizer(net.parameters(), 0);
    amp::Amp amp(net, optimizer, kBf16Masters);
    const at::Tensor x = at::ones({1, kWidth}, test_device());
    for (int step = 0; step < 2; ++step) {
      amp.backward(amp.forward([&] {
        const at::Tensor view = net.weights[0].t();
        at::Tensor loss = at::zeros({}, test_device());
        for (int use = 0; use < kUses; ++use) {
          const at::Tensor y = x.mm(through_one_view ? view : net.weights[0].t());
          loss = loss + (y + net.biases[0]).sum().to(c10::kFloat);
        }
        return loss;
      }));
      const at::Tensor gradients = joined(grads_of(net.parameters()));
      EXPECT_LE(relative_error(gradients, at::full_like(gradients, kUses)), 0.008);
      amp.step();
    }
  }
}

TEST(HostWeights, RowsThatAreLookedUpOftenGetAllOfTheirGradients) {
  constexpr int kUses = 1024;
  const at::Tensor rows = at::arange(kUses * kWidth, test_device()) % kWidth;
  const std::vector<std::function<at::Tensor(T)>> lookups{
      [&](T table) { return at::embedding(table, rows); },
      [&](T table) { return at::embedding(table, rows, -1, false, /*sparse=*/true); },
      [&](T table) { return table.index_select(0, rows); },
      [&](T table) { return table.index({rows}); }};
  for (const auto& lookup : lookups) {
    for (const bool scoped : {true, false}) {
      Net net(1);
      optim::SGD optimizer(net.parameters(), 0);
      amp::Amp amp(net, optimizer, kBf16Masters);
      const auto run = [&] { return lookup(net.weights[0]); };
      const at::Tensor found = scoped ? amp.forward(run) : run();
      EXPECT_EQ(found.scalar_type(), scoped ? c10::kBFloat16 : c10::kFloat);
      EXPECT_TRUE(found.slice(0, 0, kWidth).equal(net.weights[0].clone().to(found.dtype())));
      amp.backward(found.sum());
      amp.finalize_gradients();
      EXPECT_TRUE(net.weights[0].grad().eq(kUses).all().item<bool>());
    }
  }
}

TEST(HostWeights, AHookMayUpdateOne) {
  Net net(1);
  const at::Tensor& weight = net.weights[0];
  const at::Tensor expected = weight.detach() - 1e-4;
  optim::SGD optimizer(net.parameters(), 0);
  amp::Amp amp(net, optimizer, kBf16Masters);
  weight.register_hook(
      [&](T slope) { weight.data().copy_(weight.data() - 1e-4 * slope.to(c10::kFloat)); });
  amp.backward(amp.forward([&] { return weight.sum(); }));
  EXPECT_TRUE(weight.equal(expected));
}

/// Multiplies by the weight's signs, and passes the gradient straight through to it.
struct Binary : torch::autograd::Function<Binary> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, T x, T weight) {
    const at::Tensor signs = weight.sign();
    context->save_for_backward({x, signs});
    return x.mm(signs.t());
  }
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const auto saved = context->get_saved_variables();
    return {grads[0].mm(saved[1]), grads[0].t().mm(saved[0])};
  }
};

TEST(HostWeights, ACustomFunctionMaySaveWhatItComputesFromOne) {
  const auto loss = [](const Net& net) {
    return Binary::apply(net.layer(0, batch(0, 0)), net.weights[1]).square().mean();
  };
  Net net(2), stock(2);
  optim::SGD optimizer(net.parameters(), 0);
  amp::Amp amp(net, optimizer, kBf16Masters);
  amp.backward(amp.forward([&] { return loss(net); }));
  loss(stock).backward();
  EXPECT_LE(
      relative_error(joined(grads_of(net.parameters())), joined(grads_of(stock.parameters()))),
      0.02);
}

/// Descends by giving its parameters other data, and keeps their last.
struct Rebinding : optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure) override {
    const c10::AutoGradMode no_grad(false);
    last.clear();
    for (const at::Tensor& tensor : param_groups()[0].params()) {
      last.push_back(tensor.data());
      tensor.set_data(tensor - 1e-3 * tensor.grad());
    }
    return {};
  }
  std::vector<at::Tensor> last;
};

TEST(HostWeights, AnOptimizerMaySetData) {
  Net net, stock;
  Rebinding optimizer(net.parameters(), 0), plain(stock.parameters(), 0);
  amp::Amp amp(net, optimizer, kBf16Masters);
  amp_steps(amp, net, 0, 4);
  stock_steps(plain, stock, 0, 4);
  EXPECT_TRUE(joined(net.parameters()).equal(joined(stock.parameters())));
  EXPECT_TRUE(joined(optimizer.last).equal(joined(plain.last)));
}

TEST(HostWeights, AFrozenOneKeepsOnlyWhatItsHalfFormLacks) {
  Net net(2);
  net.weights[1].set_data(net.weights[1].to(c10::kBFloat16));
  for (const at::Tensor& weight : net.weights) weight.requires_grad_(false);
  const at::Tensor start = joined(net.weights);
  optim::SGD optimizer(net.parameters(), 1e-3);
  amp::Amp amp(net, optimizer, kBf16Masters);
  amp.load_state_dict(amp.state_dict());
  const auto extra_bytes = [&](int index) {
    const at::Tensor& rest = detail::Master::of(net.weights[index])->rest;
    return rest.defined() ? rest.storage().nbytes() / net.weights[index].numel() : 0;
  };
  EXPECT_EQ(extra_bytes(0), 2);
  EXPECT_EQ(extra_bytes(1), 0);
  EXPECT_TRUE(joined(net.weights).equal(start));

  for (const at::Tensor& weight : net.weights) weight.add_(1e-4).requires_grad_();
  amp.backward(net.weights[0].sum() + net.weights[1].sum());
  amp.step();
  EXPECT_LE(relative_error(joined(net.weights) - start, at::full_like(start, -9e-4)), 1e-3);
}

TEST(HostWeights, AFrozenFp16OneKeepsEveryBitInTwoMoreBytes) {
  Net net(1);
  at::Tensor start = seeded({1 << 14}, 1) * 0.02;
  start.narrow(0, 5, 6).copy_(at::tensor({0.F, -1e-30F, 1e-9F, 3e-6F, 7e4F, -1e38F}));
  const at::Tensor frozen = net.register_parameter("frozen", start.clone(), false);
  optim::SGD optimizer(net.parameters(), 1e-3);
  amp::Amp amp(net, optimizer, kFp16Masters);
  amp.load_state_dict(amp.state_dict());
  const detail::Master& master = *detail::Master::of(frozen);
  ASSERT_TRUE(master.packed && !master.rest.defined());
  EXPECT_LE(master.packed.value().nbytes(), 2.02 * static_cast<double>(start.numel()));
  EXPECT_TRUE(frozen.equal(start));
  EXPECT_TRUE(frozen.narrow(0, 7, 3).equal(start.narrow(0, 7, 3)));
  frozen[0].add_(1e-7);
  start[0].add_(1e-7);
  EXPECT_TRUE(frozen.equal(start));
}

}  // namespace
}  // namespace lockstep::test
