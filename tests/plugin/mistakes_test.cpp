// Mistakes in a training loop end in a message, on every rank.

#include <torch/nn/utils/clip_grad.h>

#include "plugin/scenario.h"

namespace lockstep::test {
namespace {

using torch::nn::utils::clip_grad_norm_;
using torch::nn::utils::clip_grad_value_;

/// A net that trains on this rank's data.
struct Run {
  Run(Rank& rank, Front front, const ddp::Options& options = {})
      : number(rank.number), attachment(front, rank.world(), net, *optimizer, options) {}

  at::Tensor loss() { return net.loss(batch(number, batches++)); }
  void steps(int count) {
    for (int i = 0; i < count; ++i) {
      attachment.backward(loss());
      EXPECT_TRUE(attachment.step());
    }
  }

  int number;
  int batches = 0;
  Net net;
  OptimizerPtr optimizer = make_adam(net.parameters());
  Attachment attachment;
};

RANKS_TEST(Mistake, ClippingGradientsThatAreNotAveraged) {
  for (const Front front : kFronts) {
    Run run(rank, front);
    const auto expect_refused = [&](const std::function<void()>& clip) {
      run.loss().backward();
      if (rank.number == 1) clip();
      EXPECT_THAT(
          thrown<UsageError>([&] { run.attachment.step(); }),
          mentions("on rank 1", "not yet averaged", "finalize_gradients()", "max_grad_norm"));
    };
    // In the first steps even one clamped element is seen.
    expect_refused([&] {
      const auto largest = joined(grads_of(run.net.parameters())).abs().max().item<double>();
      clip_grad_value_(run.net.parameters(), 0.999 * largest);
    });
    run.steps(5);
    expect_refused([&] { run.net.weights[1].grad().mul_(0.5); });
    expect_refused([&] { run.net.weights[1].mutable_grad() = run.net.weights[1].grad() * 2; });
    if (test_device().is_cpu())
      expect_refused([&] { clip_grad_norm_(run.net.parameters(), 1e-3); });
    run.steps(1);
    expect_replicas_equal(rank.world(), run.net.parameters());
  }
}

RANKS_TEST(Mistake, ClippingScaledGradients, .sizes = {1, 2}) {
  Net net;
  const auto optimizer = make_adam(net.parameters());
  Plugin plugin(rank.world(), net, *optimizer,
                {.opt_level = OptLevel::O2, .half_dtype = c10::kHalf});
  const auto masters = plugin.master_params();
  for (const auto& clipped : {net.parameters(), masters}) {
    plugin.backward(plugin.forward([&] { return net.loss(batch(rank.number, 0)); }));
    clip_grad_value_(clipped, 1);
    EXPECT_THAT(thrown<UsageError>([&] { plugin.step(); }),
                mentions("loss-scaled", "finalize_gradients()"));
  }
}

RANKS_TEST(Mistake, ClippingBeforeTheDivisorIsKnown) {
  Run run(rank, Front::plugin);
  if (rank.number != 0) {
    run.attachment.backward(run.loss());
    clip_grad_norm_(run.net.parameters(), 1e-3);
  }
  EXPECT_THAT(thrown<UsageError>([&] { run.attachment.step(); }),
              mentions("edited", "finalize_gradients()"));
  run.steps(1);
}

RANKS_TEST(Mistake, OneRankDiscardsAnAveragedGradient) {
  Run run(rank, Front::ddp);
  run.attachment.backward(run.loss());
  if (rank.number == 1) run.optimizer->zero_grad();
  EXPECT_THAT(thrown<UsageError>([&] { run.attachment.step(); }),
              mentions("'w0' was discarded on some ranks", "skip its backward"));
  run.steps(1);
  expect_replicas_equal(rank.world(), run.net.parameters());
}

RANKS_TEST(Mistake, SteppingTheOptimizerItself, .sizes = {2}) {
  Run run(rank, Front::plugin);
  run.loss().backward();
  run.optimizer->step();
  run.optimizer->zero_grad();
  EXPECT_THAT(thrown<UsageError>([&] { run.loss().backward(); }),
              mentions("own step()", "as_optimizer()"));
}

RANKS_TEST(Mistake, SteppingAnOptimizerWithoutState, .sizes = {2}) {
  Net net;
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  const Plugin plugin(rank.world(), net, optimizer);
  const auto loop = [&] {
    for (int step = 0; step < 20; ++step) {
      net.loss(batch(rank.number, step)).backward();
      optimizer.step();
      optimizer.zero_grad();
    }
  };
  EXPECT_THAT(thrown<UsageError>(loop), mentions("own step()", "as_optimizer()"));
}

RANKS_TEST(Mistake, SteppingBothTheOptimizerAndThePlugin, .sizes = {1, 2}) {
  for (const Front front : {Front::plugin, Front::ddp}) {
    for (const bool finalize : {false, true}) {
      Run run(rank, front);
      run.attachment.backward(run.loss());
      if (finalize) run.attachment.finalize_gradients();
      run.optimizer->step();
      EXPECT_THAT(thrown<UsageError>([&] { run.attachment.step(); }), mentions("applied again"));
    }
  }
}

RANKS_TEST(Mistake, SteppingBothPlainSgdAndThePluginIsRefused, .sizes = {1, 2}) {
  for (const bool stray : {false, true}) {
    Net net;
    torch::optim::SGD optimizer({net.weights[0], net.biases[0]}, 0.1);
    const auto other = make_adam({net.weights[1], net.weights[2], net.biases[1]});
    Plugin plugin(rank.world(), {{"", net}}, {*other, optimizer});
    for (int step = 0; step < 3; ++step) {
      if (rank.number == 0 || step != 1) plugin.backward(net.loss(batch(rank.number, step)));
      plugin.finalize_gradients();
      if (stray && step == 2) {
        optimizer.step();
        EXPECT_THAT(thrown<UsageError>([&] { plugin.step(); }), mentions("own step()"));
      } else {
        plugin.step();
      }
    }
  }
}

RANKS_TEST(Mistake, WrongPairings, .sizes = {2}) {
  torch::nn::Module gan;
  const auto generator = gan.register_module("generator", std::make_shared<Net>());
  const auto critic = gan.register_module("critic", std::make_shared<Net>());
  const auto first = make_adam(generator->parameters());
  const auto second = make_adam(critic->parameters());
  const auto refusal = [&](torch::nn::Module& model) {
    return thrown<UsageError>([&] { const Plugin refused(rank.world(), model, *second); });
  };
  EXPECT_THAT(refusal(*generator), mentions("none of the model's parameters"));

  Plugin plugin(rank.world(), gan, *first, {.opt_level = OptLevel::O2});
  EXPECT_THAT(refusal(gan), mentions("'generator.w0'", "its own submodules"));
  const samplers::DistributedSampler sampler({.dataset_size = 8, .global_batch_size = 2});
  EXPECT_THAT(thrown<UsageError>([&] { plugin.add_sampler(sampler); }),
              mentions("made for rank 0 of 1", "world.rank()"));
}

RANKS_TEST(Mistake, UsingADetachedPlugin, .sizes = {2}) {
  Net net;
  const auto optimizer = make_adam(net.parameters());
  Plugin plugin(rank.world(), net, *optimizer);
  torch::optim::Optimizer& stand_in = plugin.as_optimizer();
  plugin.on_step([&](const StepResult&) { plugin.detach(); });
  EXPECT_THAT(thrown<UsageError>([&] { stand_in.step(); }), mentions("from a hook"));
  plugin.detach();
  EXPECT_THAT(thrown<UsageError>([&] { stand_in.step(); }), mentions("was detached"));
}

RANKS_TEST(Mistake, BadBackwardCalls, .sizes = {1, 2}) {
  Run run(rank, Front::plugin);
  const auto refusal = [&](const at::Tensor& loss, const BackwardOptions& options = {}) {
    return thrown<UsageError>([&] { run.attachment.backward(loss, options); });
  };
  EXPECT_THAT(refusal(run.loss().detach()), mentions("does not depend", "samples = 0"));
  EXPECT_THAT(refusal(run.net.biases[0] * 2), mentions("shape [6]", "mean()"));
  EXPECT_THAT(refusal(run.loss(), {.samples = -1}), mentions("samples is -1"));

  run.attachment.backward(run.loss(), {.samples = 4});
  run.attachment.backward(run.loss());
  EXPECT_THAT(thrown<UsageError>([&] { run.attachment.step(); }), mentions("sample count"));

  run.attachment.backward(run.loss());
  run.attachment.finalize_gradients();
  EXPECT_THAT(refusal(run.loss()), mentions("after finalize_gradients()"));

  // Giving up on final gradients is no mistake.
  run.attachment.backward(run.loss());
  run.attachment.finalize_gradients();
  run.optimizer->zero_grad();
  run.steps(2);
}

RANKS_TEST(Mistake, TheAdviceForAnEmptyBatchWorksInALoopWithoutCounts) {
  for (const Front front : kFronts) {
    Run run(rank, front);
    Net stock;
    const auto optimizer = make_adam(stock.parameters());
    for (int step = 0; step < 4; ++step) {
      const int idle = step % rank.size;
      if (rank.number != idle) {
        run.attachment.backward(run.net.loss(batch(rank.number, step)));
      } else {
        const at::Tensor loss = run.net.loss(batch(0, 0, 0, 0));
        run.attachment.backward(step < 2 ? loss : loss.detach(), {.samples = 0});
      }
      EXPECT_TRUE(run.attachment.step());
      optimizer->zero_grad();
      for (int r = 0; r < rank.size; ++r) {
        if (r != idle) (stock.loss(batch(r, step)) / (rank.size - 1)).backward();
      }
      optimizer->step();
    }
    EXPECT_LT(relative_error(joined(run.net.parameters()), joined(stock.parameters())), 1e-6);
  }
}

RANKS_TEST(Mistake, CollectiveInsideAnOverlappedBackward, .sizes = {2}) {
  Run run(rank, Front::plugin);
  const at::Tensor loss = during_backward(run.loss(), [&] { rank.world().barrier(); });
  EXPECT_THAT(thrown<UsageError>([&] { run.attachment.backward(loss); }),
              mentions("barrier()", "overlap = false"));
  run.steps(1);
}

RANKS_TEST(Mistake, MetricOnTheMainRankOnly) {
  Run run(rank, Front::plugin);
  const std::string message = thrown<MismatchError>([&] {
    run.steps(1);
    if (rank.world().is_main()) rank.world().mean(1.0);
    run.steps(1);
  });
  EXPECT_THAT(
      message,
      mentions("rank 0: mean([]) at mistakes_test.cpp:", ": step() at scenario.cpp:", "on_main()"));
  EXPECT_EQ(thrown<MismatchError>([&] { run.attachment.step(); }), message);
}

RANKS_TEST(Mistake, UnevenBatchCountsWithoutJoin) {
  {
    Run run(rank, Front::ddp);
    run.steps(2);
    if (rank.number != 1) {
      EXPECT_THAT(thrown<MismatchError>([&] { run.steps(1); }),
                  mentions("rank 1: leaving", "backward() at scenario.cpp:", "join()"));
    }
  }
  rank.leave();
  EXPECT_THAT(rank.log(), mentions("the ranks are in different calls"));
}

RANKS_TEST(Mistake, OtherCollectiveWhileARankHasJoined) {
  const auto message = thrown<MismatchError>(
      [&] { rank.number == 0 ? rank.world().join() : rank.world().barrier(); });
  EXPECT_THAT(message, mentions("rank 0: join()", "barrier()"));
}

RANKS_TEST(Mistake, SavingOnOneRank, .sizes = {2}) {
  Net net;
  const auto optimizer = make_adam(net.parameters());
  Plugin plugin(rank.world(), net, *optimizer, {.opt_level = OptLevel::O2});
  if (rank.number == 0) plugin.export_weights(rank.folder / "weights.safetensors");
  EXPECT_THAT(thrown<MismatchError>([&] {
                if (rank.number == 0) plugin.save(rank.folder / "run");
                plugin.step();
              }),
              mentions("rank 0: save() at mistakes_test.cpp:", "rank 1: step()"));
  EXPECT_FALSE(std::filesystem::exists(rank.folder / "run"));
  EXPECT_EQ(read_safetensors(rank.folder / "weights.safetensors").tensors.size(), 6);
}

RANKS_TEST(Mistake, RanksDifferAtStartUp) {
  const bool odd = rank.number == 1;
  const auto refusal = [&](Net& net, double lr, const PluginOptions& options) {
    torch::optim::Adam optimizer(net.parameters(), lr);
    try {
      const Plugin plugin(rank.world(), net, optimizer, options);
    } catch (const DivergenceError& error) {
      EXPECT_EQ(error.ranks(), std::vector{1});
      EXPECT_EQ(net.weights[0].scalar_type(), c10::kFloat);
      return std::string(error.what());
    }
    return std::string();
  };
  Net net;
  EXPECT_THAT(refusal(net, odd ? 0.25 : 0.5, {}),
              mentions("rank 0 has lr of group 0 of optimizer 0 = 0.5", "rank 1 has lr", "0.25"));
  EXPECT_THAT(refusal(net, 1, {.opt_level = odd ? OptLevel::O2 : OptLevel::O1}),
              mentions("opt_level = O1", "opt_level = O2"));
  EXPECT_THAT(refusal(net, 1, {.distributed = {.bucket_bytes = odd ? 5 : 6}}),
              mentions("bucket_bytes = 5"));
  Net deeper(odd ? 4 : 3);
  EXPECT_THAT(refusal(deeper, 1, {}), mentions("rank 1 has parameter 'w3'"));
  net.register_parameter("extra", seeded({odd ? 2 : 3}, 0));
  EXPECT_THAT(refusal(net, 1, {}), mentions("'extra' = Float [3]", "'extra' = Float [2]"));
}

RANKS_TEST(Mistake, OneRankChangesItsLearningRate) {
  for (const Front front : kFronts) {
    Run run(rank, front);
    run.steps(2);
    if (rank.number == 1) run.optimizer->param_groups()[0].options().set_lr(0.5);
    EXPECT_THAT(thrown<DivergenceError>([&] { run.steps(1); }),
                mentions("at step 3", "rank 1 has lr of group 0 of optimizer 0 = 0.5"));
    expect_replicas_equal(rank.world(), run.net.parameters());
  }
}

RANKS_TEST(Mistake, OneRankChangesAWeight) {
  // With three ranks the majority shows that it was rank 0.
  const int culprit = rank.size == 3 ? 0 : 1;
  for (const Front front : {Front::plugin, Front::ddp}) {
    Run run(rank, front, {.checksum_every = 4});
    run.steps(1);
    if (rank.number == culprit) run.net.biases[1].data()[2] += 1e-3;
    EXPECT_THAT(thrown<DivergenceError>([&] { run.steps(2); }),
                mentions("parameter 'b1' on rank " + std::to_string(culprit),
                         rank.world().device().is_cpu() ? "after step 1" : "after step 2"));
  }
}

RANKS_TEST(Mistake, ParametersWithoutGradientsAreListedOnce, .sizes = {2}) {
  Run run(rank, Front::plugin);
  for (int step = 0; step < 25; ++step) {
    run.attachment.backward(run.net.loss({0}, batch(rank.number, step)) +
                            0 * run.net.weights[1].sum());
    run.attachment.step();
  }
  EXPECT_EQ(
      rank.log(),
      rank.number != 0
          ? ""
          : "3 parameters got no gradient in the first 10 steps, and are not updated: b1, w2, b2\n"
            "1 parameters got only zero gradients in the first 10 steps: w1\n");
}

RANKS_TEST(Mistake, NoParameterGetsAGradient, .sizes = {1, 2}) {
  for (const Front front : kFronts) {
    Run run(rank, front, {.report_unused_at = 3});
    const Net other;
    const auto step = [&] {
      run.attachment.backward(other.loss(batch(rank.number, 0)));
      run.attachment.step();
    };
    step();
    step();
    EXPECT_THAT(thrown<TrainingError>(step),
                mentions("no parameter got", "this model's parameters"));
  }
}

RANKS_TEST(Mistake, BadAttachments, .sizes = {1}) {
  Net net;
  const auto optimizer = make_adam(net.parameters());
  const auto refusal = [&](torch::optim::Optimizer& with, const PluginOptions& options) {
    return thrown<UsageError>([&] { const Plugin plugin(rank.world(), net, with, options); });
  };
  EXPECT_THAT(refusal(*optimizer, {.distributed = {.bucket_bytes = 0}}),
              mentions("bucket_bytes is 0"));
  EXPECT_THAT(refusal(*optimizer, {.distributed = {.wire_dtype = c10::kHalf}}),
              mentions("kFloat, kBFloat16"));
  struct Derived : torch::optim::SGD {
    using SGD::SGD;
  } derived(net.parameters(), 0.1);
  EXPECT_THAT(refusal(derived, {.shard_optimizer = true}),
              mentions("cannot be sharded", "Adam, AdamW, SGD"));

  Plugin plugin(rank.world(), net, *optimizer);
  EXPECT_THAT(refusal(*optimizer, {}), mentions("'w0' already belongs"));
  net.to(c10::kDouble);
  EXPECT_THAT(thrown<UsageError>([&] { plugin.step(); }),
              mentions("'w0' was Float", "before attaching"));
  net.to(c10::kFloat);
  plugin.detach();
  EXPECT_THAT(thrown<UsageError>([&] { plugin.step(); }), mentions("detached"));
}

}  // namespace
}  // namespace lockstep::test
