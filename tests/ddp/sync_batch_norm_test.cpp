#include <lockstep/ddp/distributed_data_parallel.h>
#include <lockstep/ddp/sync_batch_norm.h>
#include <torch/optim/sgd.h>

#include "support/nets.h"
#include "support/ranks.h"
#include "support/strict_transport.h"

namespace lockstep::test {
namespace {

constexpr std::int64_t kChannels = 3;

struct NormNet : torch::nn::Module {
  NormNet(const World& world, const torch::nn::BatchNormOptions& options)
      : gain(register_parameter("gain", seeded({kChannels}, 1) + 2)),
        norm(register_module("norm", ddp::SyncBatchNorm(world, options))) {
    to(test_device());
  }

  /// Mixes the channels, so that the norm does not cancel the gain.
  at::Tensor front(const at::Tensor& x) const {
    return (x.movedim(1, -1) * gain).sin().movedim(-1, 1);
  }

  at::Tensor gain;
  ddp::SyncBatchNorm norm;
};

/// Rank 0 holds one sample, and rank 2 none.
at::Tensor share(int rank, int step, std::vector<std::int64_t> rest) {
  rest.insert(rest.begin(), {std::array{1, 4, 0}.at(rank), kChannels});
  return 2 * seeded(rest, 10 * step + rank);
}

void expect_equal_to_batch_norm(Rank& rank, const torch::nn::BatchNormOptions& options,
                                const std::vector<std::int64_t>& rest) {
  NormNet net(rank.world(), options);
  // Only its tensors are used.
  NormNet reference(rank.world(), options);
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  torch::optim::SGD stock(reference.parameters(), 0.1);
  ddp::DistributedDataParallel ddp(rank.world(), net, optimizer,
                                   {.distributed = {.bucket_bytes = 1}});
  const auto& r = reference.norm;
  for (int step = 0; step < 3; ++step) {
    const at::Tensor own = share(rank.number, step, rest);
    ddp.backward(net.norm(net.front(own)).exp().mean(), {.samples = own.size(0)});
    ddp.finalize_gradients();

    std::vector<at::Tensor> shares;
    shares.reserve(rank.size);
    for (int other = 0; other < rank.size; ++other) shares.push_back(share(other, step, rest));
    stock.zero_grad();
    at::batch_norm(reference.front(at::cat(shares)), r->weight, r->bias, r->running_mean,
                   r->running_var, true, options.momentum().value_or(1.0 / (step + 1)),
                   options.eps(), false)
        .exp()
        .mean()
        .backward();
    EXPECT_LE(relative_error(joined(grads_of(net.parameters())),
                             joined(grads_of(reference.parameters()))),
              1e-5);
    ddp.step();
    stock.step();
  }
  EXPECT_LE(relative_error(joined({net.norm->running_mean, net.norm->running_var}),
                           joined({r->running_mean, r->running_var})),
            1e-5);
  if (rank.number != 0) return;
  // Evaluation does not communicate.
  net.eval();
  const at::Tensor x = share(1, 9, rest);
  EXPECT_LE(relative_error(net.norm(x),
                           at::batch_norm(x, r->weight, r->bias, r->running_mean, r->running_var,
                                          !options.track_running_stats(), 0, options.eps(), false)),
            1e-5);
}

RANKS_TEST(SyncBatchNorm, EqualsBatchNormOnTheJoinedBatch) {
  using Options = torch::nn::BatchNormOptions;
  const StrictScope strict(rank.world());
  expect_equal_to_batch_norm(rank, Options(kChannels), {});
  expect_equal_to_batch_norm(rank, Options(kChannels).momentum(std::nullopt), {5});
  expect_equal_to_batch_norm(rank, Options(kChannels).affine(false), {2, 3});
  expect_equal_to_batch_norm(rank, Options(kChannels).track_running_stats(false), {2, 3, 2});
}

RANKS_TEST(SyncBatchNorm, KeepsTheVarianceOfValuesFarFromZero, .sizes = {2}) {
  ddp::SyncBatchNorm norm(rank.world(), kChannels);
  norm->to(test_device());
  const at::Tensor all = seeded({2, 50, kChannels}, 0) + 1e4;
  const at::Tensor wide = all.view({-1, kChannels}).to(c10::kDouble);
  const at::Tensor expected = (wide - wide.mean(0)) / (wide.var(0, false) + 1e-5).sqrt();
  EXPECT_LE(relative_error(norm(all[rank.number]), expected.chunk(2)[rank.number]), 1e-5);
  EXPECT_EQ(norm(all[rank.number].to(c10::kBFloat16)).scalar_type(), c10::kBFloat16);
  EXPECT_THAT(thrown<UsageError>([&] { norm(at::ones({4, 5})); }), mentions("[4, 5]", "[N, 3]"));
}

RANKS_TEST(SyncBatchNorm, SkippingItIsAMismatch, .sizes = {2}) {
  NormNet net(rank.world(), kChannels);
  torch::optim::SGD optimizer(net.parameters(), 0.1);
  ddp::DistributedDataParallel ddp(rank.world(), net, optimizer);
  const auto message = thrown<MismatchError>([&] {
    const at::Tensor x = net.front(share(1, 0, {}));
    ddp.backward((rank.number == 0 ? net.norm(x) : x).sum());
  });
  EXPECT_THAT(message,
              mentions("rank 0: the forward of SyncBatchNorm number 1", "rank 1: backward()"));
}

RANKS_TEST(SyncBatchNorm, HasTheStockModulesInterface, .sizes = {2}) {
  const at::Tensor all = seeded({8, kChannels}, 0) + 1;
  const auto use = [](auto norm, const at::Tensor& x) {
    norm->to(test_device());
    norm->weight.detach().fill_(2);
    norm(x);
    const auto copy = std::dynamic_pointer_cast<typename decltype(norm)::Impl>(norm->clone());
    norm->reset_running_stats();
    norm(x * 3);
    norm->options.momentum(0.5).track_running_stats(false);
    norm(x);
    copy->forward(x * 2);
    const at::Tensor weight = copy->weight.detach().clone();
    copy->reset_parameters();
    copy->forward(x);
    const std::string text = c10::str(norm);
    return std::pair(
        joined({joined(norm->buffers()), joined(copy->buffers()), weight, copy->weight}),
        text.substr(text.find('(')));
  };
  const auto [ours, text] =
      use(ddp::SyncBatchNorm(rank.world(), kChannels), all.chunk(2)[rank.number]);
  const auto [stock, stock_text] = use(torch::nn::BatchNorm1d(kChannels), all);
  EXPECT_LE(relative_error(ours, stock), 1e-6);
  EXPECT_EQ(text, stock_text);
}

}  // namespace
}  // namespace lockstep::test
