#include "plugin/scenario.h"

#include "support/strict_transport.h"

namespace lockstep::test {
namespace {

struct Trace {
  /// For each step and parameter; undefined where there is none.
  std::vector<std::vector<at::Tensor>> gradients;
  at::Tensor change;
};

bool takes_step(const Scenario& scenario, int rank, int step) {
  return !scenario.steps_of || step < scenario.steps_of(rank);
}

/// The gradient of the mean loss over the joined batch, one share at a time, in stock LibTorch.
std::vector<at::Tensor> oracle_gradients(const Scenario& scenario, Net& net,
                                         torch::optim::Optimizer& optimizer, int size, int step) {
  const auto parameters = unique_parameters(net);
  std::vector<at::Tensor> sums(parameters.size());
  double divisor = 0;
  for (int share = 0; share < size * scenario.accumulation_steps; ++share) {
    if (!takes_step(scenario, share % size, step)) continue;
    net.zero_grad();
    std::optional<double> samples;
    // A zero_grad() in the program forgets the samples along with their gradients.
    const auto any_gradient = [&] { return joined(grads_of(parameters)).any().item<bool>(); };
    const auto backward = [&](const at::Tensor& loss, const BackwardOptions& options) {
      if (!options.samples) return loss.backward({}, options.retain_graph);
      if (options.samples == 0) return;
      samples = (any_gradient() ? samples.value_or(0) : 0) + static_cast<double>(*options.samples);
      (loss * *options.samples).backward({}, options.retain_graph);
    };
    scenario.work({net, optimizer, share % size, size, step, share / size, nullptr, backward});
    if (any_gradient()) divisor += samples.value_or(1);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!parameters[i].grad().defined()) continue;
      const at::Tensor grad = parameters[i].grad().detach().to_dense();
      sums[i] = sums[i].defined() ? sums[i] + grad : grad.clone();
    }
  }
  if (divisor == 0) return {};
  for (at::Tensor& sum : sums) {
    if (sum.defined()) sum /= divisor;
  }
  return sums;
}

Trace run_oracle(const Scenario& scenario, int size) {
  const auto net = scenario.net();
  const auto optimizer = scenario.optimizer(*net);
  const auto parameters = unique_parameters(*net);
  const at::Tensor start = joined(parameters);
  Trace trace;
  for (int step = 0; step < scenario.steps; ++step) {
    if (scenario.prepare) scenario.prepare(*net, *optimizer, step);
    const auto gradients = oracle_gradients(scenario, *net, *optimizer, size, step);
    trace.gradients.push_back(gradients);
    if (gradients.empty()) continue;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      parameters[i].mutable_grad() = gradients[i].defined() ? gradients[i].clone() : at::Tensor();
    }
    optimizer->step();
    for (const auto& parameter : parameters) {
      if (scenario.shrink != 1) parameter.detach().mul_(scenario.shrink);
    }
  }
  trace.change = joined(parameters) - start;
  return trace;
}

void expect_gradients(const Net& net, const torch::optim::Optimizer& optimizer,
                      const std::vector<at::Tensor>& expected, int step) {
  const auto parameters = unique_parameters(net);
  std::vector<at::Tensor> actual_list;
  std::vector<at::Tensor> expected_list;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    bool optimized = false;
    for (const auto& group : optimizer.param_groups()) {
      for (const auto& tensor : group.params())
        optimized = optimized || tensor.is_same(parameters[i]);
    }
    if (!optimized) continue;
    EXPECT_EQ(parameters[i].grad().defined(), expected[i].defined())
        << "parameter " << i << " at step " << step;
    actual_list.push_back(parameters[i].grad());
    expected_list.push_back(expected[i]);
  }
  EXPECT_LE(relative_error(joined(actual_list), joined(expected_list)), 1e-5) << "at step " << step;
}

void compare_with(const Trace& oracle, const World& world, const Scenario& scenario,
                  const Variant& variant) {
  SCOPED_TRACE(c10::str(to_string(variant.front), ", strict ", variant.strict, ", inspect ",
                        variant.inspect, ", bucket_bytes ", variant.options.bucket_bytes,
                        ", overlap ", variant.options.overlap));
  std::optional<StrictScope> strict;
  // NCCL has those rules itself, and the strict transport would hide its real timing.
  if (variant.strict && world.device().is_cpu()) strict.emplace(world);
  const auto net = scenario.net();
  const auto optimizer = scenario.optimizer(*net);
  const auto parameters = unique_parameters(*net);
  const at::Tensor start = joined(parameters);
  // Attaching must undo this.
  if (!world.is_main()) parameters[0].detach().add_(1);
  std::optional<Deferral> deferral;
  if (variant.events.deferred) deferral.emplace();
  Attachment attachment(variant.front, world, *net, *optimizer, variant.options,
                        scenario.accumulation_steps);
  const auto backward = [&](const at::Tensor& loss, const BackwardOptions& options) {
    attachment.backward(loss, options);
  };
  Disturber disturber(
      variant.events, world, attachment.plugin(), *optimizer, [&] { return attachment.steps(); },
      scenario.shrink);
  const auto take_step = [&](int step) {
    disturber.before_step(step);
    const bool updates = !oracle.gradients[step].empty();
    for (int micro = 0; micro < scenario.accumulation_steps; ++micro) {
      scenario.work({*net, *optimizer, world.rank(), world.size(), step, micro, &world, backward});
      const bool last = micro + 1 == scenario.accumulation_steps;
      if (last && updates) disturber.with_gradients(step);
      if (variant.inspect) EXPECT_EQ(attachment.finalize_gradients(), last);
      if (variant.inspect && last) expect_gradients(*net, *optimizer, oracle.gradients[step], step);
      EXPECT_EQ(attachment.step(), last && updates) << "at step " << step;
    }
  };
  for (int step = 0; step < scenario.steps && takes_step(scenario, world.rank(), step); ++step) {
    if (scenario.prepare) scenario.prepare(*net, *optimizer, step);
    // A step that was dropped is taken again.
    if (!disturber.survives([&] { take_step(step); }) && attachment.steps() == step)
      take_step(step);
    ASSERT_EQ(attachment.steps(), step + 1);
  }
  disturber.survives([&] { attachment.join(); });
  disturber.expect_reported(!scenario.steps_of);
  EXPECT_LE(relative_error(joined(parameters) - start, oracle.change), 1e-4);
  expect_replicas_equal(world, parameters);
}

}  // namespace

std::string to_string(Front front) {
  return std::array{"plugin", "sharded plugin", "ddp", "sharded gradients"}.at(
      static_cast<std::size_t>(front));
}

Attachment::Attachment(Front front, const World& world, torch::nn::Module& model,
                       torch::optim::Optimizer& optimizer, const ddp::Options& options,
                       std::int64_t accumulation_steps) {
  if (front == Front::ddp) {
    ddp_.emplace(world, model, optimizer,
                 PluginOptions{.accumulation_steps = accumulation_steps, .distributed = options});
  } else {
    plugin_.emplace(world, model, optimizer,
                    PluginOptions{.accumulation_steps = accumulation_steps,
                                  .shard_optimizer = front == Front::sharded_plugin,
                                  .shard_gradients = front == Front::sharded_gradients,
                                  .distributed = options});
  }
}

void Attachment::initialize(const std::function<void()>& work) {
  plugin_ ? plugin_->initialize(work) : ddp_->initialize(work);
}

void Attachment::backward(const at::Tensor& loss, const BackwardOptions& options) {
  plugin_ ? plugin_->backward(loss, options) : ddp_->backward(loss, options);
}

bool Attachment::finalize_gradients() {
  return plugin_ ? plugin_->finalize_gradients() : ddp_->finalize_gradients();
}

bool Attachment::step() {
  return plugin_ ? plugin_->step().applied() : ddp_->step().applied();
}

void Attachment::end_accumulation() {
  plugin_ ? plugin_->end_accumulation() : ddp_->end_accumulation();
}

void Attachment::join() {
  plugin_ ? plugin_->join() : ddp_->join();
}

std::int64_t Attachment::steps() const {
  return plugin_ ? plugin_->steps() : ddp_->steps();
}

bool Attachment::flush() {
  return plugin_ ? plugin_->flush().applied() : ddp_->flush().applied();
}

OptimizerPtr make_adam(const std::vector<at::Tensor>& parameters) {
  // A larger eps keeps Adam from blowing the rounding of a tiny gradient up to a whole update.
  return std::make_unique<torch::optim::Adam>(
      parameters, torch::optim::AdamOptions(1e-2).eps(1e-4).weight_decay(1e-2));
}

void expect_equal_to_oracle(const World& world, const Scenario& scenario, const Variant& variant) {
  compare_with(run_oracle(scenario, world.size()), world, scenario, variant);
}

void expect_equal_to_oracle(const World& world, const Scenario& scenario) {
  const Trace oracle = run_oracle(scenario, world.size());
  for (const Front front : kFronts) {
    const bool flip = front == Front::sharded_plugin;
    compare_with(oracle, world, scenario, {front, false, !flip, {}});
    compare_with(oracle, world, scenario, {front, true, flip, {.bucket_bytes = 1}});
  }
  if (scenario.needs_whole_gradients) return;
  compare_with(oracle, world, scenario, {Front::sharded_gradients, false, false, {}});
  compare_with(oracle, world, scenario,
               {Front::sharded_gradients, true, false, {.bucket_bytes = 1}});
}

}  // namespace lockstep::test
