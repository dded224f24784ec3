// Every stock module and optimizer, against one process and across a resume.

#include <torch/nn/modules/linear.h>
#include <torch/optim.h>

#include "trainers/loop.h"
#include "trainers/stock_modules.h"

namespace lockstep::test {
namespace {

constexpr int kSteps = 4;

/// A layer in front gives a module without parameters something to train.
struct Around : torch::nn::Module {
  explicit Around(const StockModule& row) {
    torch::manual_seed(1);
    front = register_module("front", torch::nn::Linear(kWidth, kFeatures));
    inner = row.make();
    register_module("inner", inner.module);
    to(test_device());
    optimizer = std::make_unique<torch::optim::SGD>(parameters(),
                                                    torch::optim::SGDOptions(0.01).momentum(0.5));
  }

  at::Tensor loss(int rank, int step) {
    torch::manual_seed(100 * step + rank);
    const at::Tensor out = inner.call(front(batch(rank, step, 0, 32))).to(c10::kFloat);
    return (out - seeded(out.sizes(), 5) - 2).square().mean();
  }

  torch::nn::Linear front = nullptr;
  StockModule::Instance inner;
  OptimizerPtr optimizer;
};

/// Each rank's share in turn, for its own masks and batch statistics. Rank 0's statistics stay.
void train_alone(Around& model, int ranks) {
  for (int step = 0; step < kSteps; ++step) {
    model.optimizer->zero_grad();
    for (int rank = ranks - 1; rank >= 0; --rank) {
      std::vector<at::Tensor> before;
      for (const at::Tensor& buffer : model.buffers()) before.push_back(buffer.clone());
      (model.loss(rank, step) / ranks).backward();
      for (std::size_t k = 0; k < before.size() && rank > 0; ++k)
        model.buffers()[k].set_data(before[k]);
    }
    for (const at::Tensor& parameter : model.parameters()) {
      if (parameter.grad().defined()) parameter.mutable_grad() = parameter.grad().to_dense();
    }
    model.optimizer->step();
  }
}

/// Saves halfway, or resumes from there.
void train(const World& world, Around& model, OptLevel level, const std::filesystem::path& root) {
  Plugin plugin(world, model, *model.optimizer, {.opt_level = level});
  const bool resumed = plugin.resume(root).has_value();
  for (auto step = static_cast<int>(plugin.steps()); step < kSteps; ++step) {
    if (step == kSteps / 2 && !resumed) plugin.save(root);
    plugin.backward(plugin.forward([&] { return model.loss(world.rank(), step); }));
    EXPECT_TRUE(plugin.step().applied());
  }
  plugin.detach();
}

void expect_stock_result(Rank& rank, const StockModule& row, const std::filesystem::path& root) {
  Around oracle(row);
  const at::Tensor start = joined(oracle.parameters());
  train_alone(oracle, rank.size);
  for (const auto& [level, tolerance] : {std::pair{OptLevel::O0, 1e-3}, {OptLevel::O2, 0.1}}) {
    SCOPED_TRACE(to_string(level));
    Around whole(row), resumed(row);
    train(rank.world(), whole, level, root / to_string(level));
    train(rank.world(), resumed, level, root / to_string(level));
    expect_replicas_equal(rank.world(), whole.parameters());
    EXPECT_LE(
        relative_error(joined(whole.parameters()) - start, joined(oracle.parameters()) - start),
        tolerance);
    EXPECT_TRUE(joined(resumed.parameters()).equal(joined(whole.parameters())));
    if (oracle.buffers().empty()) continue;
    EXPECT_LE(relative_error(joined(whole.buffers()), joined(oracle.buffers())), tolerance / 10);
    EXPECT_TRUE(joined(resumed.buffers()).equal(joined(whole.buffers())));
  }
}

RANKS_TEST(Stock, EveryModuleTrainsAsInOneProcess, .sizes = {2}, .deadline_seconds = 600) {
  const auto rows = stock_modules();
  for (std::size_t k = 0; k < rows.size(); ++k) {
    SCOPED_TRACE(rows[k].name);
    EXPECT_NO_THROW(expect_stock_result(rank, rows[k], rank.folder / std::to_string(k)));
  }
}

template <typename Optimizer>
struct Optimized : Loop {
  template <typename Options>
  explicit Optimized(const Options& options) {
    optimizer = std::make_unique<Optimizer>(net.parameters(), options);
  }
  Models models() override { return {{"", net}}; }
  std::vector<at::Tensor> tensors() override { return net.parameters(); }
  at::Tensor loss(const at::Tensor& rows) override { return net.loss(rows); }

  Net net{2};
};

RANKS_TEST(Stock, EveryOptimizerTrainsAsInOneProcess, .sizes = {2}) {
  namespace optim = torch::optim;
  const std::vector<std::pair<const char*, Trial>> table{
      {"SGD",
       {making<Optimized<optim::SGD>>(
           optim::SGDOptions(0.1).momentum(0.8).nesterov(true).weight_decay(0.01))}},
      {"Adam", {making<Optimized<optim::Adam>>(optim::AdamOptions(0.01).eps(1e-3).amsgrad(true))}},
      {"AdamW", {making<Optimized<optim::AdamW>>(optim::AdamWOptions(0.01).eps(1e-3))}},
      {"Adagrad",
       {making<Optimized<optim::Adagrad>>(
           optim::AdagradOptions(0.03).lr_decay(0.1).initial_accumulator_value(1e-3))}},
      {"RMSprop",
       {making<Optimized<optim::RMSprop>>(
           optim::RMSpropOptions(1e-3).eps(1e-3).momentum(0.5).centered(true))}},
      {"LBFGS",
       {.make =
            making<Optimized<optim::LBFGS>>(optim::LBFGSOptions(0.3).max_iter(1).history_size(2)),
        .closure = true}}};
  for (const auto& [name, trial] : table) {
    SCOPED_TRACE(name);
    expect_like_one_process(rank, trial);
  }
}

}  // namespace
}  // namespace lockstep::test
