// One process's mistakes. tests/package trains from each language on two ranks.

#include <lockstep/c_api.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/version.h>

#include <thread>

#include "support/nets.h"
#include "support/ranks.h"

namespace lockstep::test {
namespace {

void ok(int code) {
  EXPECT_EQ(code, LOCKSTEP_OK) << lockstep_error();
}

std::string refusal(int code, int expected = LOCKSTEP_USAGE_ERROR) {
  EXPECT_EQ(code, expected) << lockstep_error();
  return lockstep_error();
}

constexpr const char* kSgd = R"({"optimizer": "SGD", "groups": [{"lr": 0.1}], "opt_level": "O2"})";

struct CApi : testing::Test {
  CApi() {
    ::setenv("LOCKSTEP_DEVICE", "cpu", 1);
    ok(lockstep_world_open(TORCH_VERSION "+local", &world));
    open();
  }
  ~CApi() override {
    ok(lockstep_close(&plugin));
    ok(lockstep_world_close(&world));
  }
  void open() {
    net = Net(1);
    ok(lockstep_open(world, &plugin));
    ok(lockstep_add_tensor(plugin, "layer.w", net.weights.data(), 0));
    ok(lockstep_add_tensor(plugin, "layer.b", net.biases.data(), 0));
    ok(lockstep_add_tensor(plugin, "tied", net.weights.data(), 0));
  }
  void train(int step) {
    ok(lockstep_begin_forward(plugin));
    const at::Tensor loss = net.loss(batch(0, step));
    ok(lockstep_end_forward(plugin));
    ok(lockstep_backward(plugin, &loss, -1));
    ok(lockstep_step(plugin));
  }

  Net net{1};
  lockstep_world* world = nullptr;
  lockstep_plugin* plugin = nullptr;
};

TEST_F(CApi, RefusesAnotherLibTorchByName) {
  lockstep_world* other = nullptr;
  for (const char* version : {"1.13.1", TORCH_VERSION "1", ""})
    EXPECT_THAT(refusal(lockstep_world_open(version, &other)), mentions(version, TORCH_VERSION));
  EXPECT_EQ(other, nullptr);
}

TEST_F(CApi, RefusesNullPointersAndBadTensors) {
  EXPECT_EQ(refusal(lockstep_step(nullptr)), "lockstep_step: argument 1 is null");
  EXPECT_THAT(refusal(lockstep_world_open(nullptr, &world)), mentions("argument 1 is null"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "x", nullptr, 0)), mentions("argument 3"));
  const at::Tensor none, fresh = at::ones({2}), computed = net.biases[0] * 2;
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "x", &none, 0)), mentions("undefined"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "x", &computed, 0)), mentions("detach"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "layer.w", &fresh, -1)), mentions("already"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "a..b", &fresh, 0)), mentions("empty part"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "x", net.biases.data(), 1)),
              mentions("another group"));
  lockstep_plugin* closed = nullptr;
  EXPECT_THAT(refusal(lockstep_close(&closed)), mentions("closed already"));
}

TEST_F(CApi, RefusesBadOptionsAndCanThenAttach) {
  const std::string start = R"({"optimizer": "SGD", "groups": [{"lr": 0.1)";
  for (const auto& [options, message] : std::vector<std::pair<std::string, std::string>>{
           {"", "no JSON"},
           {"{}", "need at least"},
           {std::string(200'000, '['), "too deeply"},
           {R"({"optimizer": "Lion"})", "one of Adagrad"},
           {start + R"(, "betas": [0, 0]}]})", "no option 'betas'"},
           {start + R"(, "momentum": -1}]})", "in group 0"},
           {start + R"(}, {"lr": 1}]})", "has 2 entries"},
           {start + R"(}], "shares": 1.5})", "whole numbers"},
           {start + R"(}], "max_grad_norm": "1"})", "takes numbers"},
           {start + R"(}], "keep_fp32": ["head"]})", "head"}}) {
    EXPECT_THAT(refusal(lockstep_attach(plugin, options.c_str())), mentions(message));
  }
  ok(lockstep_attach(plugin, kSgd));
  train(0);
}

TEST_F(CApi, RefusesCallsAtTheWrongMoment) {
  lockstep_result result{};
  const int64_t* items = nullptr;
  int64_t count = 0;
  EXPECT_THAT(refusal(lockstep_step(plugin)), mentions("not attached"));
  ok(lockstep_attach(plugin, kSgd));
  EXPECT_THAT(refusal(lockstep_attach(plugin, kSgd)), mentions("attached already"));
  EXPECT_THAT(refusal(lockstep_add_tensor(plugin, "x", net.biases.data(), 0)),
              mentions("before that"));
  EXPECT_THAT(refusal(lockstep_step_result(plugin, &result)), mentions("no step"));
  EXPECT_THAT(refusal(lockstep_next_batch(plugin, &items, &count)), mentions("no sampler"));
  EXPECT_THAT(refusal(lockstep_set_lr(plugin, 1, 0.1)), mentions("no group 1"));
  EXPECT_THAT(refusal(lockstep_end_forward(plugin)), mentions("no forward"));
  ok(lockstep_begin_forward(plugin));
  for (const int code :
       {lockstep_begin_forward(plugin), lockstep_step(plugin), lockstep_close(&plugin)})
    EXPECT_THAT(refusal(code), mentions("a forward is open"));
  std::jthread([&] {
    EXPECT_THAT(refusal(lockstep_end_forward(plugin)), mentions("the thread"));
  }).join();
  ok(lockstep_end_forward(plugin));
  refusal(lockstep_save(plugin, "/dev/null/run", "{}"), LOCKSTEP_CHECKPOINT_ERROR);
  train(0);
  ok(lockstep_step_result(plugin, &result));
  EXPECT_TRUE(result.applied && !result.skipped && result.grad_norm > 0);
}

TEST_F(CApi, AFlushTakesTheStepEarly) {
  ok(lockstep_attach(plugin,
                     R"({"optimizer": "SGD", "groups": [{"lr": 1}], "accumulation_steps": 3})"));
  Net reference(1);
  reference.loss(batch(0, 0)).backward();
  train(0);
  ok(lockstep_flush(plugin));
  EXPECT_LE(relative_error(joined(reference.parameters()) - joined(net.parameters()),
                           joined(grads_of(reference.parameters()))),
            1e-5);
}

TEST_F(CApi, EachOptimizerIsLibTorchs) {
  namespace stock = torch::optim;
  const auto compare = [&]<typename Optimizer>(const std::string& text, const auto& options) {
    Net reference(1);
    Optimizer optimizer(reference.parameters(), options);
    ok(lockstep_attach(plugin, (R"({"optimizer": )" + text + "}]}").c_str()));
    for (int step = 0; step < 4; ++step) {
      train(step);
      optimizer.zero_grad();
      reference.loss(batch(0, step)).backward();
      optimizer.step();
    }
    ok(lockstep_close(&plugin));
    EXPECT_LE(relative_error(joined(net.parameters()), joined(reference.parameters())), 1e-6)
        << text;
    open();
  };
  compare.operator()<stock::SGD>(
      R"("SGD", "groups": [{"lr": 0.1, "momentum": 0.5, "nesterov": true)",
      stock::SGDOptions(0.1).momentum(0.5).nesterov(true));
  compare.operator()<stock::Adam>(
      R"("Adam", "groups": [{"lr": 0.1, "betas": [0.5, 0.6], "eps": 0.1)",
      stock::AdamOptions(0.1).betas({0.5, 0.6}).eps(0.1));
  compare.operator()<stock::RMSprop>(
      R"("RMSprop", "groups": [{"lr": 0.01, "alpha": 0.5, "centered": true)",
      stock::RMSpropOptions(0.01).alpha(0.5).centered(true));
  compare.operator()<stock::Adagrad>(
      R"("Adagrad", "groups": [{"lr": 0.1, "lr_decay": 0.5, "weight_decay": 1)",
      stock::AdagradOptions(0.1).lr_decay(0.5).weight_decay(1));
}

}  // namespace
}  // namespace lockstep::test
