// Random numbers: each rank's forward has its own, the host's stay as they are, and none splits the
// replicas unnoticed.

#include <ATen/CPUGeneratorImpl.h>
#include <lockstep/checkpoint/detail/checkpoint_files.h>

#include <set>

#include "defaults/twins.h"

namespace lockstep::test {
namespace {

at::Tensor noise() {
  return at::rand({4, kWidth}, test_device());
}

at::Tensor mask() {
  return at::dropout(at::ones({16, kWidth}, test_device()), 0.5, true);
}

std::string text_of(const at::Tensor& values) {
  const at::Tensor own = values.cpu();
  return {static_cast<const char*>(own.const_data_ptr()), own.nbytes()};
}

/// Collective. Fails if any rank's values have come up before.
struct Draws {
  void expect_new(const World& world, const at::Tensor& values) {
    for (const std::string& text : world.all_gather(text_of(values)))
      EXPECT_TRUE(seen.insert(text).second);
  }
  std::set<std::string> seen;
};

RANKS_TEST(Noise, OneSeedGivesEachForwardItsOwnAndLeavesTheHostsAlone) {
  for (const bool seeds_first : {true, false}) {
    Twins run;
    torch::manual_seed(seeds_first ? 42 : rank.number);
    Plugin plugin(rank.world(), run.net, run.sgd);
    if (!seeds_first) torch::manual_seed(42);
    const at::Generator untouched = at::detail::createCPUGenerator(42);
    Draws draws;
    for (int step = 0; step < 6; ++step) {
      if (step % 3 == 0) {
        EXPECT_TRUE(at::randperm(700).equal(at::randperm(700, untouched)));
      }
      if (rank.number == 1) plugin.forward(noise);
      const at::Tensor x = plugin.forward(noise);
      draws.expect_new(rank.world(), x);
      draws.expect_new(rank.world(), mask());
      plugin.backward(run.net.loss(x));
      plugin.step();
    }
  }
}

RANKS_TEST(Noise, SeedsThatDifferKeepTheirDraws) {
  torch::manual_seed(42 + rank.number);
  const at::Tensor expected = noise(), expected_mask = mask();
  torch::manual_seed(42 + rank.number);
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd);
  EXPECT_TRUE(plugin.forward(noise).equal(expected));
  EXPECT_TRUE(mask().equal(expected_mask));
}

RANKS_TEST(Noise, AnEarlierSeedOrStateGivesTheSameNoiseAgain, .sizes = {2}) {
  torch::manual_seed(42);
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd);
  at::Generator generator = at::globalContext().defaultGenerator(test_device());
  const at::Tensor first = plugin.forward(noise), state = generator.get_state();
  const at::Tensor second = plugin.forward(noise);
  generator.set_state(state);
  EXPECT_TRUE(plugin.forward(noise).equal(second));
  torch::manual_seed(42);
  EXPECT_TRUE(plugin.forward(noise).equal(first));
}

RANKS_TEST(Noise, ARecomputationDrawsWhatItsForwardDid, .sizes = {2}) {
  torch::manual_seed(42);
  Twins run;
  Plugin plugin(rank.world(), run.net, run.sgd);
  at::Generator generator = at::globalContext().defaultGenerator(test_device());
  // The bits: the whole forward has a scope; the piece has one; the piece is replayed by a seed.
  for (int way = 0; way < 8; ++way) {
    const auto in_scope = [&](int bit, const auto& work) {
      return (way & bit) != 0 ? plugin.forward(work) : work();
    };
    at::Tensor state, original, again;
    const at::Tensor loss = in_scope(1, [&] {
      mask();
      if ((way & 4) != 0) torch::manual_seed(way);
      state = generator.get_state();
      original = in_scope(2, mask);
      return run.net.loss(during_backward(run.net.layer(0, batch(0, 0)), [&] {
        (way & 4) != 0 ? torch::manual_seed(way) : generator.set_state(state);
        again = in_scope(2, mask);
      }));
    });
    plugin.forward(mask);
    plugin.backward(loss);
    EXPECT_TRUE(again.equal(original)) << way;
    plugin.step();
    torch::manual_seed(100 + way);
  }
}

RANKS_TEST(Noise, AResumeIsExactAndNoRankRepeatsItsNoise, .sizes = {3}) {
  for (const int spread : {0, 1}) {
    const auto folder = rank.folder / std::to_string(spread);
    const auto train = [&](const std::filesystem::path& from, int last, const auto& use) {
      torch::manual_seed(42 + spread * rank.number);
      Twins run;
      Plugin plugin(rank.world(), run.net, run.sgd);
      plugin.resume(from);
      while (plugin.steps() < last) {
        // The rank that is saved alone has drawn the least.
        for (int k = 0; k < rank.number; ++k) plugin.forward(noise);
        const at::Tensor x = plugin.forward(noise);
        use(x);
        plugin.backward(run.net.loss(x));
        plugin.step();
        if (plugin.steps() == 3) plugin.save(folder);
      }
    };
    std::vector<at::Tensor> whole, resumed;
    train(folder, 6, [&](const at::Tensor& x) { whole.push_back(x); });
    train(folder, 6, [&](const at::Tensor& x) { resumed.push_back(x); });
    EXPECT_TRUE(joined(resumed).equal(joined({whole.begin() + 3, whole.end()})));

    // What a rescue by rank 0 would hold, or a run on fewer ranks.
    rank.world().on_main([&] {
      StateDict state = detail::read_checkpoint(detail::checkpoint_path(folder, 3));
      std::erase_if(state.tensors, [](const auto& one) {
        return one.first.starts_with("random/") && !one.first.starts_with("random/0/");
      });
      detail::Snapshot snapshot;
      snapshot.add("", state);
      detail::Draft(folder / "alone", 3).publish(snapshot, {});
    });
    Draws draws;
    for (int step = 0; step < 3; ++step) draws.expect_new(rank.world(), whole[step]);
    train(folder / "alone", 12, [&](const at::Tensor& x) { draws.expect_new(rank.world(), x); });
    const auto orders = rank.world().all_gather(at::randperm(50));
    EXPECT_EQ(orders[0].equal(orders[2]), spread == 0);
  }
}

RANKS_TEST(Noise, WhatIsRandomOnOneRankIsFoundAtOnce) {
  const std::map<std::string, std::function<void(Plugin&, const at::Tensor&)>> ways{
      {"weights", [](Plugin&, const at::Tensor& w) { w.detach().add_(at::rand_like(w), 1e-4); }},
      {"data()", [](Plugin&, const at::Tensor& w) { w.data().add_(at::rand_like(w), 1e-4); }},
      {"one element", [](Plugin&, const at::Tensor& w) { w.detach()[350][7].uniform_(); }},
      {"gradients", [](Plugin& plugin, const at::Tensor& w) {
         plugin.finalize_gradients();
         w.grad().data().add_(at::rand_like(w.grad()), 1e-4);
       }}};
  for (const OptLevel level : {OptLevel::O0, OptLevel::O2}) {
    for (const auto& [name, disturb] : ways) {
      torch::manual_seed(rank.number);
      const at::Tensor table = seeded({400, 200}, 1).requires_grad_();
      torch::optim::SGD sgd({table}, 0.1);
      Plugin plugin(rank.world(), {{"table", table}}, {sgd}, {.opt_level = level});
      const std::string message = thrown<DivergenceError>([&, &act = disturb] {
        for (int step = 0; step < 8; ++step) {
          plugin.backward(plugin.forward([&] { return (table * table).sum(c10::kFloat); }));
          if (step == 5) act(plugin, table);
          plugin.step();
        }
      });
      EXPECT_THAT(message, mentions("'table'", "differs")) << name << " at " << to_string(level);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
