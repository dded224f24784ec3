// A sharded run's ranks each write and read their own part.

#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "checkpoints/learner.h"
#include "storage/written.h"

namespace lockstep::test {
namespace {

/// One tensor spans several windows on each rank, one is not contiguous, and two are tiny. The
/// gradients are the same on any number of ranks.
struct Wide {
  Wide(const World& world, const PluginOptions& options, std::int64_t length = 1'300'007)
      : tensors{seeded({length}, 1),
                seeded({5, 7, 9, 11}, 2).contiguous(at::MemoryFormat::ChannelsLast), seeded({}, 3),
                seeded({0}, 4)},
        adam(trainable(), torch::optim::AdamOptions(0.01).amsgrad(true)),
        plugin(world,
               {{"long", tensors[0]},
                {"images", tensors[1]},
                {"one", tensors[2]},
                {"none", tensors[3]}},
               {adam}, options) {}

  const std::vector<at::Tensor>& trainable() const {
    for (const at::Tensor& tensor : tensors) tensor.requires_grad_();
    return tensors;
  }
  void train_to(int last) {
    while (plugin.steps() < last) {
      at::Tensor loss = at::zeros({}, test_device());
      for (const at::Tensor& tensor : tensors)
        loss = loss + (tensor * (8 * seeded(tensor.sizes(), plugin.steps())).round()).sum();
      plugin.backward(loss);
      plugin.step();
    }
  }

  std::vector<at::Tensor> tensors;
  torch::optim::Adam adam;
  Plugin plugin;
};

PluginOptions o2(bool sharded, bool compact = false) {
  return {.opt_level = OptLevel::O2,
          .half_dtype = at::kBFloat16,
          .shard_optimizer = sharded,
          .compact_masters = compact,
          .compact_moments = compact};
}

std::string bytes_in(const fs::path& file) {
  return c10::str(std::ifstream(file).rdbuf());
}

// It is of the first three of these steps, on 2 sharded ranks at O2. Each rank added its number.
RANKS_TEST(Parts, AStoredOneLoadsWholeAndTrainsOn, .sizes = {1, 2, 3}) {
  const at::Tensor slope = at::arange(200, test_device()) % 7 - 3;
  const at::Tensor stock = at::ones({200}, test_device()).requires_grad_();
  const at::Tensor own = at::zeros_like(stock).requires_grad_();
  torch::optim::Adam plain({stock}, 0.01), adam({own}, 1.0);
  Plugin plugin(rank.world(), {{"w", own}}, {adam}, o2(rank.size > 1));
  const fs::path stored = fs::path(STORED_CHECKPOINT).replace_filename("version-3");
  plugin.load(stored);
  for (int step = 0; step < 5; ++step) {
    plain.zero_grad();
    (stock * slope * (step + 1)).sum().backward();
    plain.step();
    if (step < plugin.steps()) continue;
    plugin.backward((own * slope * (step + 1)).sum());
    plugin.step();
  }
  EXPECT_LE(relative_error(weights_of(plugin) - 1, joined({stock}) - 1), 1e-5);
  for (const int saved : {0, 1})
    EXPECT_EQ(read_saved_state(stored, "rank", saved).tensors.at("number").item<int>(), saved);
}

RANKS_TEST(Parts, HoldWhatOneFileWouldAndLoadOnAnyRanks, .sizes = {2}) {
  for (const bool compact : {false, true}) {
    const fs::path root = rank.folder / c10::str(compact);
    Wide whole(alone(), o2(false, compact)), sharded(rank.world(), o2(true, compact));
    for (Wide* run : {&whole, &sharded}) run->train_to(2);
    const fs::path one_file = whole.plugin.save(root / c10::str("whole", rank.number));
    const fs::path in_parts = sharded.plugin.save(root, {.background = compact});
    for (Wide* run : {&whole, &sharded}) run->train_to(4);
    sharded.plugin.wait_for_save();
    EXPECT_TRUE(bytes_in(in_parts / "model.safetensors") ==
                bytes_in(one_file / "model.safetensors"));
    EXPECT_LT(fs::file_size(in_parts / "part-1.safetensors"),
              0.51 * fs::file_size(one_file / "state.safetensors"));
    const StateDict assembled = detail::read_checkpoint(in_parts, {"moments/"});
    for (const auto& [name, tensor] : detail::read_checkpoint(one_file, {"moments/"}).tensors)
      EXPECT_TRUE(assembled.tensors.at(name).equal(tensor)) << name;

    Wide single(alone(), o2(false, compact)), again(rank.world(), o2(true, compact));
    for (const auto& [run, path] : {std::pair{&single, in_parts},
                                    {&again, in_parts},
                                    {&again, one_file},
                                    {&sharded, in_parts}}) {
      run->plugin.load(path);
      run->train_to(4);
      EXPECT_TRUE(weights_of(run->plugin).equal(weights_of(whole.plugin)));
    }
  }
}

RANKS_TEST(Parts, ABackgroundSaveBlocksIfOneRankHasNoRoomForItsCopy, .sizes = {2}) {
  if (!test_device().is_cpu()) GTEST_SKIP() << "needs the CPU";
  Wide run(rank.world(), o2(true), 12'000'000);
  run.train_to(1);
  std::ifstream status("/proc/self/status");
  rlim_t peak_kib = 0;
  for (std::string word; status >> word && word != "VmPeak:";) {
  }
  status >> peak_kib;
  rlimit before{};
  ASSERT_EQ(::getrlimit(RLIMIT_AS, &before), 0);
  const Scope restored([&] { ::setrlimit(RLIMIT_AS, &before); });
  // A rank's copy would take over 100 MB.
  const rlimit tight{(peak_kib << 10U) + (32U << 20U), before.rlim_max};
  if (rank.number == 1) ASSERT_EQ(::setrlimit(RLIMIT_AS, &tight), 0);
  const fs::path saved = run.plugin.save(rank.folder, {.background = true});
  EXPECT_TRUE(fs::exists(saved / "part-1.safetensors"));
}

RANKS_TEST(Parts, NeedNoSharedFolder, .sizes = {3}) {
  fs::create_directory(rank.folder / c10::str(rank.number));
  fs::current_path(rank.folder / c10::str(rank.number));
  Wide run(rank.world(), o2(true)), resumed(rank.world(), o2(true));
  run.train_to(2);
  const fs::path shared = run.plugin.save(rank.folder / "shared");
  const fs::path own = run.plugin.save("run", {.background = true});
  EXPECT_EQ(fs::exists(own), rank.number == 0);
  EXPECT_EQ(bytes_in(rank.folder / "0" / own / "manifest.json"),
            bytes_in(shared / "manifest.json"));
  // A copy on another host is not to be trusted.
  if (rank.number == 1) {
    fs::create_directory("run");
    fs::copy(shared, own);
    std::fstream(own / "model.safetensors").seekp(-9, std::ios::end) << "spoilt";
  }
  resumed.plugin.resume("run");
  for (Wide* one : {&run, &resumed}) one->train_to(4);
  EXPECT_TRUE(weights_of(resumed.plugin).equal(weights_of(run.plugin)));
  fs::current_path("/");
}

RANKS_TEST(Parts, DamageAnywhereChangesNothing, .sizes = {2}) {
  Wide run(rank.world(), o2(true));
  run.train_to(2);
  const fs::path saved = run.plugin.save(rank.folder);
  Wide fresh(rank.world(), o2(true)), untouched(rank.world(), o2(true));
  for (const char* name : {"part-0.safetensors", "part-1.safetensors", "model.safetensors"}) {
    for (const double place : {0.00001, 0.3, 0.99}) {
      const auto flip = [&] {
        std::fstream file(saved / name);
        const auto offset = static_cast<std::streamoff>(place * fs::file_size(saved / name));
        const int byte = file.seekg(offset).get();
        file.seekp(offset).put(static_cast<char>(byte ^ 1));
      };
      rank.world().on_main(flip);
      EXPECT_THAT(thrown<CheckpointError>([&] { fresh.plugin.load(saved); }), mentions(name));
      EXPECT_TRUE(fresh.adam.state().empty());
      rank.world().on_main(flip);
    }
  }
  for (Wide* one : {&fresh, &untouched}) one->train_to(2);
  EXPECT_TRUE(weights_of(fresh.plugin).equal(weights_of(untouched.plugin)));
}

RANKS_TEST(Parts, ARankThatCannotWriteIsNamed, .sizes = {2}) {
  Wide run(rank.world(), o2(true), 100'000);
  run.train_to(1);
  const fs::path good = run.plugin.save(rank.folder);
  run.train_to(2);
  for (const bool background : {false, true}) {
    rlimit before{};
    ::getrlimit(RLIMIT_FSIZE, &before);
    const Scope room([&, handler = std::signal(SIGXFSZ, SIG_IGN)] {
      ::setrlimit(RLIMIT_FSIZE, &before);
      std::signal(SIGXFSZ, handler);
    });
    const rlimit full{rank.number == 1 ? 100'000 : before.rlim_cur, before.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &full);
    const auto save = [&] {
      run.plugin.save(rank.folder, {.keep_last = 1, .background = background});
      run.plugin.wait_for_save();
    };
    EXPECT_THAT(thrown<CheckpointError>(save), mentions("rank 1's part", "make room"));
  }
  EXPECT_THAT(list_saved(rank.folder), testing::ElementsAre(good));
}

}  // namespace
}  // namespace lockstep::test
