// An optimizer's own archive is read as data.

#include <lockstep/training/detail/model/optimizers.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/serialize/archive.h>

#include <random>

#include "checkpoints/learner.h"

namespace lockstep::test {
namespace {

/// Saves one more value.
struct Noting : torch::optim::Adam {
  using Adam::Adam;
  void save(torch::serialize::OutputArchive& archive) const override {
    Adam::save(archive);
    archive.write("note", note);
  }
  void load(torch::serialize::InputArchive& archive) override {
    Adam::load(archive);
    archive.read("note", note);
  }
  c10::IValue note;
};

c10::IValue round_trip(const c10::IValue& note) {
  Noting optimizer(std::vector{at::ones({1})});
  optimizer.note = note;
  const at::Tensor bytes = detail::save_archive(optimizer);
  optimizer.note = "not loaded";
  detail::load_archive(optimizer, bytes, c10::kCPU);
  return optimizer.note;
}

TEST(Archives, HoldAnyPlainValue) {
  c10::Dict<std::string, std::vector<std::int64_t>> dict;
  dict.insert("a", std::vector<std::int64_t>{1, -300, 70000, std::int64_t{1} << 40});
  for (const c10::IValue& note : std::vector<c10::IValue>{{},
                                                          true,
                                                          -0.1,
                                                          "näive",
                                                          dict,
                                                          std::vector<double>{0.5},
                                                          std::vector<std::string>{"a", "a"},
                                                          std::tuple(1, 2.5, false, "x"),
                                                          c10::Device(c10::kCPU)}) {
    EXPECT_EQ(round_trip(note), note);
    EXPECT_EQ(*round_trip(note).type(), *note.type());
  }
  const at::Tensor grid = at::arange(12).view({3, 4});
  for (const at::Tensor& tensor : {grid.t()[1], grid.to(at::kBFloat16), grid > 3, at::empty({0, 2}),
                                   grid.to_sparse(), at::randn({2}, at::kComplexFloat).conj()}) {
    EXPECT_TRUE(
        round_trip(std::vector{tensor}).toTensorVector()[0].to_dense().equal(tensor.to_dense()));
  }
}

RANKS_TEST(Archives, RunNoScript, .sizes = {1}) {
  const fs::path marker = rank.folder / "marker";
  torch::jit::Module script("Note");
  script.register_attribute("training", c10::BoolType::get(), false);
  script.define(
      "def __getstate__(self) -> int:\n  return 1\n"
      "def __setstate__(self, count: int) -> None:\n  self.training = False\n"
      "  torch.save(torch.ones([count]), '" +
      marker.string() + "')\n");
  Net net, fresh;
  Noting writer(net.parameters()), reader(fresh.parameters());
  writer.note = script._ivalue();
  Plugin saving(rank.world(), net, writer), loading(rank.world(), fresh, reader);
  step_on(saving, net);
  loading.load(saving.save(rank.folder));
  EXPECT_FALSE(fs::exists(marker));
  step_on(saving, net);
  step_on(loading, fresh);
  EXPECT_TRUE(weights_of(loading).equal(weights_of(saving)));
}

TEST(Archives, TakeNoMemoryOutOfProportion) {
  EXPECT_THAT(thrown<CheckpointError>([] { round_trip(at::ones({1}).expand({1 << 30})); }),
              mentions("out of proportion"));
  c10::impl::GenericList doubling(c10::AnyType::get());
  for (int level = 0; level < 20; ++level) {
    const c10::IValue half(std::exchange(doubling, c10::impl::GenericList(c10::AnyType::get())));
    doubling.push_back(half);
    doubling.push_back(half);
  }
  EXPECT_THAT(thrown<CheckpointError>([&] { round_trip(doubling); }),
              mentions("out of proportion"));
}

TEST(Archives, ThatAreAlteredThrowOrLoad) {
  const at::Tensor weight = at::ones({3}).requires_grad_();
  Noting optimizer(std::vector{weight});
  weight.sum().backward();
  optimizer.step();
  const at::Tensor sound = detail::save_archive(optimizer);
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const at::Tensor bytes = sound.clone();
    for (int k = 0; k < 3; ++k) bytes.data_ptr<std::uint8_t>()[random() % bytes.numel()] = random();
    try {
      detail::load_archive(optimizer, bytes, c10::kCPU);
    } catch (const std::exception&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace lockstep::test
