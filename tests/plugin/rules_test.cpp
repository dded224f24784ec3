// Each fused rule and each form of its state, over ranks and through checkpoints.

#include <fstream>
#include <iterator>

#include "plugin/trained.h"

namespace lockstep::test {
namespace {

namespace stock = torch::optim;
namespace fs = std::filesystem;

/// A checkpoint knows an optimizer by its name alone. These are not fused, so they store their own
/// archives, as format 1 does for the two stock types.
namespace archived {
struct RMSprop : stock::RMSprop {
  using stock::RMSprop::RMSprop;
};
struct Adagrad : stock::Adagrad {
  using stock::Adagrad::Adagrad;
};
}  // namespace archived

OptimizerPtr make(const std::string& rule, const std::vector<at::Tensor>& all) {
  const auto rmsprop = stock::RMSpropOptions(1e-3).eps(1e-3).momentum(0.5).centered(true);
  const auto adagrad = stock::AdagradOptions(0.02).lr_decay(0.1).initial_accumulator_value(1e-3);
  if (rule == "sgd")
    return std::make_unique<stock::SGD>(all, stock::SGDOptions(0.05).momentum(0.9));
  if (rule == "rmsprop") return std::make_unique<stock::RMSprop>(all, rmsprop);
  if (rule == "adagrad") return std::make_unique<stock::Adagrad>(all, adagrad);
  if (rule == "archived rmsprop") return std::make_unique<archived::RMSprop>(all, rmsprop);
  if (rule == "archived adagrad") return std::make_unique<archived::Adagrad>(all, adagrad);
  if (rule == "lamb") return std::make_unique<optim::Lamb>(all, optim::LambOptions(0.02).eps(1e-3));
  return make_adam(all);
}

/// Shards cut its embedding in two or three, also at LAMB's chunks.
struct Wide : Net {
  explicit Wide(std::uint64_t seed = 0) : Net(2, seed) {}
  at::Tensor on(int rank, int step) const {
    const at::Tensor x = batch(rank, step);
    const at::Tensor rows =
        (seeded({700}, 7 * step + rank).abs() * 3000).to(c10::kLong) % table.size(0);
    // Every third step leaves the second layer without a gradient.
    return loss(step % 3 == 1 ? std::vector{0} : std::vector{0, 1}, x) +
           at::linear(x, table.index({rows})).to(c10::kFloat).tanh().square().mean();
  }
  at::Tensor table = register_parameter("table", seeded({8501, kWidth}, 5) * 0.3);
};

struct Learner {
  Learner(Rank& rank, const std::string& rule, const PluginOptions& options, std::uint64_t seed = 0)
      : number(rank.number),
        net(seed),
        optimizer(make(rule, net.parameters())),
        plugin(rank.world(), net, *optimizer, options) {}

  void train(int last) {
    for (auto step = static_cast<int>(plugin.steps()); step < last; ++step) {
      const at::Tensor loss = plugin.forward([&] { return net.on(number, step); });
      plugin.backward(step == 2 && number == 1 ? loss * NAN : loss);
      plugin.step();
    }
  }
  at::Tensor weights() { return precise_weights(plugin); }

  int number;
  Wide net;
  OptimizerPtr optimizer;
  Plugin plugin;
};

PluginOptions half(const std::string& rule, bool compact, bool sharded) {
  return {.opt_level = OptLevel::O2,
          .half_dtype = c10::kBFloat16,
          .max_grad_norm = 0.1,
          .shard_optimizer = sharded,
          .compact_masters = compact,
          .compact_moments = compact && rule != "rmsprop" && rule != "adagrad"};
}

std::string text_of(const fs::path& file) {
  std::ifstream in(file);
  return {std::istreambuf_iterator<char>(in), {}};
}

RANKS_TEST(Rules, MatchOneProcess) {
  for (const char* rule : {"rmsprop", "adagrad", "lamb"}) {
    SCOPED_TRACE(rule);
    const Scenario scenario{
        .net = [] { return std::make_shared<Wide>(); },
        .optimizer = [&](Net& net) { return make(rule, net.parameters()); },
        .work = [](const Turn& t) { t.backward(dynamic_cast<Wide&>(t.net).on(t.rank, t.step)); },
        .steps_of = [](int r) { return r == 1 ? 3 : 5; }};
    for (const Front front : kFronts)
      expect_equal_to_oracle(rank.world(), scenario, {.front = front, .strict = true});
  }
}

RANKS_TEST(Rules, ShardsAndResumesChangeNoBitOnUnlikeProcessors,
           .environment = {"", "ATEN_CPU_CAPABILITY=default", "ATEN_CPU_CAPABILITY=avx2"}) {
  for (const std::string rule : {"adam", "sgd", "rmsprop", "adagrad", "lamb"}) {
    for (const bool compact : {false, true}) {
      SCOPED_TRACE(c10::str(rule, compact ? ", compact" : ""));
      const fs::path root = rank.folder / c10::str(rule, compact);
      Learner whole(rank, rule, half(rule, compact, false));
      Learner sharded(rank, rule, half(rule, compact, true));
      for (Learner* player : {&whole, &sharded}) player->train(4);
      const fs::path saved = whole.plugin.save(root / "whole");
      const fs::path gathered = sharded.plugin.save(root / "sharded", {.background = true});
      for (Learner* player : {&whole, &sharded}) player->train(7);
      sharded.plugin.wait_for_save();
      EXPECT_TRUE(sharded.weights().equal(whole.weights()));
      expect_replicas_equal(rank.world(), {whole.weights(), joined(sharded.net.parameters())});

      for (const bool shards : {false, true}) {
        Learner resumed(rank, rule, half(rule, compact, shards), 1);
        resumed.plugin.load(shards ? saved : gathered);
        resumed.train(7);
        EXPECT_TRUE(resumed.weights().equal(whole.weights())) << shards;
      }
    }
  }
}

RANKS_TEST(Rules, AShardedDetachGivesStockStateThatGoesOn) {
  for (const std::string rule : {"adam", "adagrad", "lamb"}) {
    std::vector<at::Tensor> results;
    for (const bool sharded : {false, true}) {
      Learner player(rank, rule, half(rule, true, sharded));
      player.train(2);
      player.plugin.detach();
      player.net.on(0, 3).backward();
      player.optimizer->step();
      results.push_back(joined(player.net.parameters()));
    }
    EXPECT_TRUE(results[0].equal(results[1])) << rule;
  }
}

RANKS_TEST(Rules, StoredArchivesStillLoad, .sizes = {2}) {
  for (const std::string rule : {"rmsprop", "adagrad"}) {
    Learner earlier(rank, "archived " + rule, {});
    const at::Tensor start = earlier.weights();
    earlier.train(4);
    const fs::path saved = earlier.plugin.save(rank.folder / rule);
    earlier.train(7);
    EXPECT_THAT(text_of(saved / "state.safetensors"), mentions("optimizers/archive0"));
    for (const bool sharded : {false, true}) {
      Learner later(rank, rule, {.shard_optimizer = sharded}, 1);
      later.plugin.load(saved);
      later.train(7);
      EXPECT_LE(relative_error(later.weights() - start, earlier.weights() - start), 1e-4) << rule;
    }
  }
}

RANKS_TEST(Rules, CompactStateFollowsAResizeAndAnAverage) {
  std::vector<at::Tensor> results;
  for (const bool sharded : {false, true}) {
    Learner player(rank, "adam", half("adam", true, sharded));
    hooks::WeightAverage average(player.plugin, 0.5);
    player.train(2);
    const at::Tensor before = player.plugin.weights().tensors.at("table");
    fs::path saved;
    {
      const Scope swapped = average.swap_in();
      saved = player.plugin.save(rank.folder);
    }
    EXPECT_TRUE(read_saved_weights(saved).tensors.at("table").equal(before));
    // Down to a size that is not coded, and up again.
    const at::Tensor keep = at::arange(100, 0, -1);
    player.plugin.resize(player.net.table, keep, {});
    EXPECT_TRUE(player.plugin.weights().tensors.at("table").equal(before.index({keep})));
    player.train(4);
    player.plugin.resize(player.net.table, {}, seeded({300, kWidth}, 8));
    player.train(6);
    results.push_back(player.weights());
  }
  EXPECT_TRUE(results[0].equal(results[1]));
}

RANKS_TEST(Rules, RanksMustAgreeOnCompactState, .sizes = {2}) {
  EXPECT_THAT(thrown<Error>([&] {
                const Learner player(rank, "adam", {.compact_moments = rank.number == 1});
              }),
              mentions("compact_moments"));
}

}  // namespace
}  // namespace lockstep::test
