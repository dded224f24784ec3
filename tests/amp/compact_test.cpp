// What a host sees of compact state.

#include "amp/fixture.h"

namespace lockstep::test {
namespace {

amp::Options compact(bool masters = true, bool moments = true) {
  amp::Options options = kBf16Masters;
  options.compact_masters = masters;
  options.compact_moments = moments;
  return options;
}

/// Its `big` is large enough to be coded, is not contiguous, and starts on ties.
struct Player {
  explicit Player(const std::optional<amp::Options>& options) {
    big.detach().select(1, 0).view(c10::kInt).bitwise_and_(~0xffff).bitwise_or_(0x8000);
    if (options) amp.emplace(net, optimizer, *options);
  }
  void train(int first, int end) {
    amp ? amp_steps(*amp, net, first, end) : stock_steps(optimizer, net, first, end);
  }
  at::Tensor stored(const std::string& name) { return amp->state_dict().tensors.at(name); }
  optim::AdamWParamState& state_of(const at::Tensor& parameter) {
    return dynamic_cast<optim::AdamWParamState&>(
        *optimizer.state().at(parameter.unsafeGetTensorImpl()));
  }

  Net net;
  at::Tensor big = net.register_parameter("big", seeded({45, 50}, 9).t());
  optim::AdamW optimizer{net.parameters(), optim::AdamWOptions(0.01).amsgrad(true)};
  std::optional<amp::Amp> amp;
};

void expect_same_tensors(const StateDict& actual, const StateDict& expected) {
  ASSERT_EQ(actual.tensors.size(), expected.tensors.size());
  for (const auto& [name, tensor] : expected.tensors)
    EXPECT_TRUE(actual.tensors.at(name).equal(tensor)) << name;
}

TEST(Compact, MastersHaveTheFullOnesBits) {
  Player ours(compact(true, false)), full(kBf16Masters);
  for (const int step : {0, 5}) {
    expect_same_tensors(ours.amp->state_dict(), full.amp->state_dict());
    for (Player* player : {&ours, &full}) player->train(step, step + 5);
  }
  for (Player* player : {&ours, &full}) player->amp->detach();
  EXPECT_EQ(ours.big.scalar_type(), c10::kFloat);
  EXPECT_TRUE(joined(ours.net.parameters()).equal(joined(full.net.parameters())));
}

TEST(Compact, MomentsFollowStockAtEveryLevel) {
  Player stock(std::nullopt);
  const at::Tensor start = joined({stock.big});
  stock.train(0, 30);
  for (amp::Options options : {amp::Options{}, kFp16Masters, compact()}) {
    options.compact_moments = true;
    Player ours(options);
    ours.train(0, 30);
    const double error =
        relative_error(joined({ours.stored("model/big")}) - start, joined({stock.big}) - start);
    EXPECT_LT(error, 0.08);
    EXPECT_GT(error, 1e-4) << "they were not coded";
  }
}

TEST(Compact, StateShowsBytesAndSmallTensorsKeepFp32) {
  Player player(compact());
  player.train(0, 3);
  EXPECT_EQ(player.state_of(player.big).step(), 3);
  EXPECT_EQ(player.state_of(player.big).exp_avg().scalar_type(), c10::kByte);
  EXPECT_EQ(player.state_of(player.big).exp_avg().numel(), 71 * 34);
  EXPECT_EQ(player.state_of(player.net.weights[0]).exp_avg().scalar_type(), c10::kFloat);
}

TEST(Compact, AStateOfOneSettingLoadsInAnyOther) {
  for (const int from : {0, 1, 2, 3}) {
    Player first(compact(from & 1, from & 2));
    first.train(0, 4);
    const StateDict state = first.amp->state_dict();
    first.train(4, 8);
    for (const int to : {0, 1, 2, 3}) {
      SCOPED_TRACE(c10::str(from, " to ", to));
      Player second(compact(to & 1, to & 2));
      second.train(20, 21);
      second.amp->load_state_dict(state);
      EXPECT_TRUE(second.stored("model/big").equal(state.tensors.at("model/big")));
      // Only full moments that become codes are rounded.
      EXPECT_LE(relative_error(joined({second.stored("moments/big/exp_avg")}),
                               joined({state.tensors.at("moments/big/exp_avg")})),
                (to & 2) > (from & 2) ? 0x1p-4 : 0);
      second.train(4, 8);
      if ((to & 2) == (from & 2))
        expect_same_tensors(second.amp->state_dict(), first.amp->state_dict());
    }
  }
}

TEST(Compact, TheHostsOwnSaveAndLoadResumeExactly) {
  Player whole(compact()), resumed(compact());
  whole.train(0, 4);
  std::stringstream weights, moments;
  {
    const Scope precise = whole.amp->fp32_weights();
    torch::save(whole.big, weights);
  }
  torch::save(whole.optimizer, moments);
  whole.train(4, 8);
  {
    const Scope precise = resumed.amp->fp32_weights();
    at::Tensor loaded;
    torch::load(loaded, weights);
    resumed.big.detach().copy_(loaded);
  }
  torch::load(resumed.optimizer, moments, test_device());
  resumed.train(4, 8);
  EXPECT_TRUE(resumed.stored("model/big").equal(whole.stored("model/big")));
}

TEST(Compact, TheHostMayZeroOrAssignAMoment) {
  Player player(compact());
  player.train(0, 3);
  const at::Tensor first = player.stored("moments/big/exp_avg");
  player.state_of(player.big).exp_avg_sq(at::full(player.big.sizes(), 4.0, test_device()));
  player.state_of(player.big).max_exp_avg_sq().zero_();
  EXPECT_TRUE(at::allclose(player.stored("moments/big/exp_avg"), first, 0, 1e-4));
  EXPECT_TRUE(player.stored("moments/big/exp_avg_sq").eq(4).all().item<bool>());
  EXPECT_FALSE(player.stored("moments/big/max_exp_avg_sq").any().item<bool>());

  player.state_of(player.big)
      .exp_avg_sq()
      .set_data(at::full(player.big.sizes(), 2.0, test_device()));
  EXPECT_TRUE(player.stored("moments/big/exp_avg_sq").eq(2).all().item<bool>());

  auto& state = player.state_of(player.big);
  state.exp_avg(state.exp_avg().clone());
  EXPECT_THAT(thrown<UsageError>([&] { player.train(3, 4); }),
              mentions("'big'", "in bytes", "resize()"));
}

TEST(Compact, LeavingGivesBackStockState) {
  for (const bool detaches : {true, false}) {
    Player player(compact());
    player.train(0, 4);
    const StateDict state = player.amp->state_dict();
    if (detaches) player.amp->detach();
    player.amp.reset();
    EXPECT_TRUE(player.big.cpu().equal(state.tensors.at("model/big")));
    EXPECT_TRUE(
        player.state_of(player.big).exp_avg().cpu().equal(state.tensors.at("moments/big/exp_avg")));
    EXPECT_TRUE(player.state_of(player.big)
                    .exp_avg_sq()
                    .cpu()
                    .equal(state.tensors.at("moments/big/exp_avg_sq")));
    player.train(4, 5);
    EXPECT_EQ(player.state_of(player.big).step(), 5);
  }
}

TEST(Compact, MomentsTakeNoMoreMemoryAfterTheEndUntilTheyAreUsed) {
  Player player(compact());
  player.train(0, 3);
  const at::Tensor expected = player.stored("moments/big/exp_avg");
  player.amp.reset();
  const at::Tensor& moment = player.state_of(player.big).exp_avg();
  EXPECT_EQ(moment.storage().data(), nullptr);
  EXPECT_TRUE(moment.t().cpu().equal(expected.t()));
}

TEST(Compact, APrunedWeightStaysZeroAndASwapLosesNothing) {
  Player player(compact());
  player.train(0, 3);
  const at::Tensor before = player.stored("model/big");
  const at::Tensor halves = player.big.detach().clone();
  player.big.detach().zero_();
  EXPECT_FALSE(player.stored("model/big").any().item<bool>());
  { const Scope precise = player.amp->fp32_weights(); }
  player.big.detach().copy_(halves);
  EXPECT_TRUE(player.stored("model/big").equal(before));
}

TEST(Compact, ApexsClippingStillWorks) {
  Player ours(compact(true, false)), full(kBf16Masters);
  for (Player* player : {&ours, &full}) {
    player->amp->backward(linear_loss(player->net.parameters(), 0));
    EXPECT_GT(amp::clip_grad_norm_(*player->amp, 0.5), 1);
    EXPECT_NEAR(player->amp->step().grad_norm(), 0.5, 1e-5);
  }
  expect_same_tensors(ours.amp->state_dict(), full.amp->state_dict());
}

TEST(Compact, WhatCannotBeCompactIsRefused) {
  Net net;
  optim::Adam adam(net.parameters());
  optim::RMSprop rmsprop(net.parameters());
  Unfused<optim::Adam> unfused(net.parameters());
  const auto refusal = [&](optim::Optimizer& optimizer, const amp::Options& options) {
    return thrown<UsageError>([&] { const amp::Amp amp(net, optimizer, options); });
  };
  EXPECT_THAT(refusal(adam, {.compact_masters = true}), mentions("no masters", "O2"));
  EXPECT_THAT(
      refusal(adam, {.opt_level = OptLevel::O2, .half_dtype = c10::kHalf, .compact_masters = true}),
      mentions("needs bf16"));
  EXPECT_THAT(refusal(rmsprop, compact()), mentions("RMSprop", "turn compact_moments off"));
  EXPECT_THAT(refusal(unfused, compact(true, false)), mentions("turn compact_masters off"));
  amp::Amp amp(net, rmsprop, compact(true, false));
  EXPECT_THAT(thrown<UsageError>([&] { amp.master_params(); }), mentions("finalize_gradients()"));
}

}  // namespace
}  // namespace lockstep::test
