// A pretrained base with adapters: its names, groups, exports and checkpoints.

#include <lockstep/lockstep.h>

#include <fstream>
#include <thread>

#include "trainers/loop.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::Key;

/// Under "model.": a frozen base that is tied to the head, two trained tensors, and two buffers.
struct Adapted : torch::nn::Module {
  explicit Adapted(std::uint64_t seed = 0) {
    const auto inner = register_module("model", std::make_shared<torch::nn::Module>());
    base = inner->register_parameter("base", seeded({kWidth, kWidth}, seed), false);
    inner->register_parameter("head", base, false);
    adapter = inner->register_parameter("adapter", seeded({kWidth, kWidth}, seed + 1));
    bias = inner->register_parameter("bias", seeded({kWidth}, seed + 2));
    mask = inner->register_buffer("mask", seeded({2}, seed + 3));
    inner->register_buffer("count", at::ones({}, at::dtype(c10::kLong).device(test_device())));
  }
  at::Tensor scores(const at::Tensor& x) const { return x.mm(base).mm(adapter) + bias; }

  at::Tensor base, adapter, bias, mask;
};

struct Adapting {
  Adapting(const World& world, const PluginOptions& options, std::uint64_t seed = 0)
      : net(seed), plugin(world, net, optimizer, options) {}

  void step() {
    const at::Tensor x = batch(plugin.world().rank(), static_cast<int>(plugin.steps()));
    plugin.backward(plugin.forward([&] { return net.scores(x).square().mean(); }));
    plugin.step();
  }
  at::Tensor all() {
    auto weights = plugin.weights().tensors;
    return joined({weights["model.base"], weights["model.adapter"], weights["model.bias"]});
  }

  Adapted net;
  torch::optim::Adam optimizer{unique_parameters(net), 0.01};
  Plugin plugin;
};

const std::array<PluginOptions, 2> kForms{
    PluginOptions{}, PluginOptions{.opt_level = OptLevel::O2, .shard_optimizer = true}};

std::string without_model(const std::string& name) {
  return name.substr(6);
}

RANKS_TEST(Pretrained, NamesMapBothWaysAndATiedWeightIsWrittenOnce, .sizes = {2}) {
  const fs::path file = rank.folder / "weights";
  for (const PluginOptions& options : kForms) {
    Adapting source(rank.world(), options), target(rank.world(), options, 9);
    source.step();
    source.plugin.export_weights(file, {.rename = without_model});
    const StateDict stored = read_safetensors(file);
    EXPECT_THAT(stored.tensors,
                ElementsAre(Key("adapter"), Key("base"), Key("bias"), Key("count"), Key("mask")));
    EXPECT_EQ(stored.values.at("head"), "base");
    rank.world().barrier();

    EXPECT_THAT(thrown<CheckpointError>([&] { target.plugin.load_weights(file); }),
                mentions("adapter, base", "model.adapter", "rename"));
    const auto same = [](const std::string&) { return "model.base"; };
    EXPECT_THAT(
        thrown<CheckpointError>([&] { target.plugin.load_weights(file, {.rename = same}); }),
        mentions("'model.base' for two"));
    const auto by_rank = [&](const std::string& name) { return c10::str(rank.number, name); };
    EXPECT_THAT(thrown<UsageError>([&] { target.plugin.load_weights(file, {.rename = by_rank}); }),
                mentions("on some ranks"));
    target.plugin.load_weights(file, {.rename = [](const auto& name) { return "model." + name; }});
    EXPECT_TRUE(target.all().equal(source.all()));
    EXPECT_THAT(thrown<UsageError>([&] { source.plugin.export_weights(file, {.rename = same}); }),
                mentions("for two tensors"));

    const auto no_mask = [](const std::string& name) { return name == "model.mask" ? "" : name; };
    source.plugin.export_weights(file, {.rename = no_mask});
    rank.world().barrier();
    EXPECT_THAT(thrown<CheckpointError>([&] { target.plugin.load_weights(file); }),
                mentions("lacks model.mask on purpose", "skip"));
    EXPECT_THAT(target.plugin.load_weights(file, {.skip = {"*.mask"}}).skipped,
                ElementsAre("model.mask"));
  }
}

RANKS_TEST(Pretrained, MetadataGoesWithTheWeights, .sizes = {2}) {
  for (const PluginOptions& options : kForms) {
    Adapting run(rank.world(), options);
    run.plugin.set_metadata({{"rate", "24000"}});
    run.step();
    const fs::path saved = run.plugin.save(rank.folder / "run");
    run.plugin.export_weights(rank.folder / "weights");
    rank.world().barrier();
    for (const fs::path& file : {saved / "model.safetensors", rank.folder / "weights"}) {
      EXPECT_EQ(read_safetensors(file).values.at("rate"), "24000");
      EXPECT_EQ(read_safetensors(file).values.at("format"), "pt");
    }
    rank.world().barrier();
  }
}

RANKS_TEST(Pretrained, ALinkThatLeadsNowhereIsNoEmptyFolder, .sizes = {1}) {
  Adapting run(rank.world(), {});
  fs::create_symlink(rank.folder / "unmounted", rank.folder / "disk");
  for (const char* root : {"disk", "disk/", "disk/runs/a"}) {
    EXPECT_THAT(thrown<CheckpointError>([&] { run.plugin.resume(rank.folder / root); }),
                mentions("unmounted, which is not there"));
  }
}

RANKS_TEST(Pretrained, AnExportChoosesItsTypeAndLeavesOutWhatIsFrozen, .sizes = {2}) {
  const fs::path file = rank.folder / "weights";
  for (const PluginOptions& options : kForms) {
    Adapting run(rank.world(), options);
    run.step();
    run.plugin.export_weights(file, {.dtype = c10::kHalf, .frozen = false});
    const auto stored = read_safetensors(file).tensors;
    EXPECT_THAT(stored, ElementsAre(Key("model.adapter"), Key("model.bias"), Key("model.count"),
                                    Key("model.mask")));
    EXPECT_TRUE(stored.at("model.adapter")
                    .equal(run.plugin.weights().tensors.at("model.adapter").to(c10::kHalf)));
    EXPECT_EQ(stored.at("model.count").scalar_type(), c10::kLong);
    run.net.mask.fill_(-1e9);
    EXPECT_THAT(
        thrown<CheckpointError>([&] { run.plugin.export_weights(file, {.dtype = c10::kHalf}); }),
        mentions("'model.mask'", "cannot hold"));
    EXPECT_THAT(thrown<UsageError>([&] { run.plugin.export_weights(file, {.dtype = c10::kInt}); }),
                mentions("dtype"));
    rank.world().barrier();
  }
}

RANKS_TEST(Pretrained, CheckpointsShareAFrozenBaseWhileItIsTheSame, .sizes = {2}) {
  const World& world = rank.world();
  for (const PluginOptions& options : kForms) {
    const fs::path root = rank.folder / to_string(options.opt_level);
    Adapting run(world, options);
    const auto step_and_save = [&](int keep_last) {
      run.step();
      const fs::path saved = run.plugin.save(
          root, {.keep_last = keep_last, .background = keep_last == 2, .link_frozen = true});
      run.plugin.wait_for_save();
      Adapting resumed(world, options, 9);
      resumed.plugin.load(saved);
      EXPECT_TRUE(resumed.all().equal(run.all()));
      EXPECT_EQ(read_saved_weights(saved).tensors.size(), 6);
      return saved / "frozen.safetensors";
    };
    const fs::path first = step_and_save(2), second = step_and_save(2);
    EXPECT_TRUE(fs::equivalent(first, second));
    EXPECT_FALSE(
        read_safetensors(first.parent_path() / "model.safetensors").tensors.contains("model.base"));
    EXPECT_THAT(thrown<CheckpointError>(
                    [&] { run.plugin.load_weights(first.parent_path() / "model.safetensors"); }),
                mentions("give its folder"));
    const fs::path alone = step_and_save(1);
    EXPECT_FALSE(fs::exists(second.parent_path()));

    world.barrier();
    world.on_main([&] { std::fstream(alone).seekp(-9, std::ios::end) << "spoilt"; });
    const fs::path mended = step_and_save(0);
    EXPECT_FALSE(fs::equivalent(alone, mended));
    run.plugin.unshard_masters();
    run.net.base.mul_(1.0001);
    EXPECT_FALSE(fs::equivalent(mended, step_and_save(0)));
  }
}

RANKS_TEST(Pretrained, FilesOfOtherKindsAreNamed, .sizes = {1}) {
  Adapting run(rank.world(), {});
  const auto refusal = [&](const char* name, const std::string& bytes, bool by_folder = false) {
    std::ofstream(rank.folder / name) << bytes << std::string(99, ' ');
    return thrown<CheckpointError>(
        [&] { run.plugin.load_weights(by_folder ? rank.folder : rank.folder / name); });
  };
  const auto says_how = mentions("lockstep-convert FILE", "torch::load");
  EXPECT_THAT(refusal("x.pth", std::string("PK\3\4\0\0\b\b", 8)), says_how);
  EXPECT_THAT(refusal("old.pt", "\x80\x02\x8a\x0al\xfc\x9c"), says_how);
  EXPECT_THAT(refusal("x.safetensors", "version 1"), mentions("git lfs pull"));
  EXPECT_THAT(refusal("pytorch_model.bin", "", true), says_how);
}

TEST(Pretrained, GroupsGoByTheFirstRuleThatNamesThem) {
  using Options = torch::optim::AdamWOptions;
  Adapted net;
  torch::optim::AdamW optimizer(
      parameter_groups(net, {{{"*.bias", "*.head"}, Options(2).weight_decay(0)}}), 1);
  const auto& groups = optimizer.param_groups();
  ASSERT_EQ(groups.size(), 2);
  EXPECT_TRUE(joined(groups[0].params()).equal(joined({net.adapter})));
  EXPECT_TRUE(joined(groups[1].params()).equal(joined({net.base, net.bias})));
  EXPECT_EQ(groups[0].options().get_lr(), 1);
  EXPECT_EQ(static_cast<const Options&>(groups[1].options()).weight_decay(), 0);
  EXPECT_EQ(
      parameter_groups(net, {{{"*.bias"}, Options()}, {{"model"}, Options()}})[1].params().size(),
      2);
  EXPECT_THAT(thrown<UsageError>([&] {
                parameter_groups(net, {{{"bias"}, Options()}});
              }),
              mentions("'bias' names no parameter", "model.bias"));
  EXPECT_THAT(thrown<UsageError>([&] {
                parameter_groups(net, {{{"model"}, Options()}, {{"*.bias"}, Options()}});
              }),
              mentions("narrower rule first"));
}

RANKS_TEST(Actors, ComputeInThePluginsPrecisionOnTheirOwnThreads, .sizes = {2}) {
  for (const OptLevel level : {OptLevel::O0, OptLevel::O1, OptLevel::O2}) {
    Adapting run(rank.world(), {.opt_level = level});
    const at::Tensor x = batch(rank.number, 0);
    for (int step = 0; step < 3; ++step) {
      run.step();
      const auto act = [&] {
        const c10::NoGradGuard no_gradients;
        return run.net.scores(x);
      };
      const at::Tensor expected = run.plugin.forward(act);
      std::array<at::Tensor, 3> results;
      std::vector<std::jthread> actors;
      actors.reserve(results.size());
      for (at::Tensor& result : results) {
        actors.emplace_back([&] {
          const auto precision = run.plugin.autocast();
          for (int turn = 0; turn < 20; ++turn) result = act();
        });
      }
      actors.clear();
      for (const at::Tensor& result : results) EXPECT_TRUE(result.equal(expected));
      EXPECT_EQ(act().equal(expected), level == OptLevel::O0);
    }
  }
}

}  // namespace
}  // namespace lockstep::test
