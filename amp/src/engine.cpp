// From the loss to the new weights. Saving and loading are in engine_io.cpp.

#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>
#include <torch/csrc/autograd/autograd.h>

#include <limits>

#include "engine_impl.h"

namespace lockstep::amp::detail {
namespace {

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// Reads `gradient`; rescale() writes to `target`.
kernels::Segment gradient_segment(const at::Tensor& gradient, const at::Tensor& target) {
  return {.grad = gradient.data_ptr(),
          .weight = target.data_ptr(),
          .size = gradient.numel(),
          .grad_type = kernels::type_of(gradient.scalar_type()),
          .weight_type = kernels::type_of(target.scalar_type())};
}

kernels::Decision step_decision(const Config& config, double factor, bool is_final) {
  const LossScale& scale = config.scale;
  return {.factor = factor,
          .scaled = !is_final,
          .norm = config.options.norm_type == GradNorm::l2 ? kernels::Norm::l2 : kernels::Norm::max,
          .max_norm = config.options.max_grad_norm.value_or(kNoLimit),
          // The host may have clamped an infinity away.
          .keep_overflow = is_final,
          .policy = {.dynamic = scale.dynamic,
                     .growth = scale.growth_factor,
                     .backoff = scale.backoff_factor,
                     .min_scale = scale.min,
                     .max_scale = scale.max,
                     .interval = scale.growth_interval}};
}

/// Steps run the same whatever modes the host has on.
struct PlainMath {
  c10::AutoGradMode no_grad{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace

Engine::Engine(const Config& config, ParameterSet& parameters, GradientStore& store, Shards shards)
    : impl_(std::make_unique<Impl>(config, parameters, store, std::move(shards))) {
  const PlainMath plain;
  impl_->scaler()[0].fill_(config.scale.initial);
  impl_->weights.cast();
  store.refresh();
  impl_->fused.adopt();
  impl_->set_skips(0);
}

Engine::~Engine() {
  impl_->store.clear();
}

void Engine::Impl::refresh() {
  store.refresh();
  weights.refresh();
}

void Engine::Impl::set_skips(std::int64_t count) {
  skips = count;
  // Two steps early, since on a GPU the count is known a step late.
  const std::int64_t limit = config.options.max_consecutive_skips;
  store.watch(limit > 0 && skips + 2 >= limit);
}

void Engine::before_forward() {
  impl_->weights.refresh();
}

at::Tensor Engine::cast_input(const at::Tensor& input) const {
  const Config& config = impl_->config;
  return config.half && !config.autocast ? cast(input, *config.half) : input;
}

/// A host that sees non-finite final gradients may discard them rather than step. The scale must
/// still come down, or every later batch would overflow too.
void Engine::Impl::close_abandoned() {
  if (store.is_final() || !std::exchange(finalized, false)) return;
  passes.measure({}, step_decision(config, 1, true));
}

/// A copy, since the step moves the scale while a graph may still hold this one.
at::Tensor Engine::Impl::scale_like(const at::Tensor& tensor) {
  return scaler()[0].to(tensor.device(), c10::promoteTypes(tensor.scalar_type(), c10::kFloat),
                        /*non_blocking=*/false, /*copy=*/true);
}

lockstep::detail::BackwardPass Engine::pass(const at::Tensor& loss, const BackwardOptions& options,
                                            std::function<void(const at::Tensor&)> run) {
  lockstep::detail::BackwardPass pass{.loss = loss, .options = options, .run = std::move(run)};
  if (impl_->config.scaled) {
    pass.scale = [this](const at::Tensor& root) { return root * impl_->scale_like(root); };
  }
  return pass;
}

std::vector<at::Tensor> Engine::grad(const std::vector<at::Tensor>& outputs,
                                     const std::vector<at::Tensor>& inputs,
                                     const GradOptions& options) const {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const bool scaled = impl_->config.scaled;
  std::vector<at::Tensor> roots;
  roots.reserve(outputs.size());
  for (const auto& output : outputs) {
    const at::Tensor root = output.sum(c10::promoteTypes(output.scalar_type(), c10::kFloat));
    roots.push_back(scaled ? root * impl_->scale_like(root) : root);
  }
  auto grads = torch::autograd::grad(roots, inputs, {}, options.retain_graph, options.create_graph,
                                     options.allow_unused);
  for (at::Tensor& grad : grads) {
    if (!scaled || !grad.defined()) continue;
    const at::Tensor scale = impl_->scale_like(grad);
    grad = grad.to(scale.scalar_type()) / scale;
  }
  return grads;
}

std::vector<kernels::Segment> Engine::Impl::gradient_table() const {
  std::vector<kernels::Segment> table;
  table.reserve(store.managed().size());
  for (const std::size_t i : store.managed()) {
    if (!store.slot(i).present || parameters[i].optimizer < 0) continue;
    table.push_back(gradient_segment(store.gradient(i), store.slot(i).wide));
  }
  return table;
}

void Engine::finalize(double factor) {
  const PlainMath plain;
  impl_->close_abandoned();
  impl_->store.allocate_wide();
  const auto table = impl_->gradient_table();
  impl_->passes.measure(table, {.factor = factor, .advance_scaler = false});
  if (factor != 1 || impl_->config.scaled || impl_->store.has_half_slots()) {
    impl_->passes.rescale(table, kNoLimit);
  }
  impl_->store.make_final(true);
  impl_->finalized = true;
}

std::vector<at::Tensor> Engine::master_params() {
  Impl& self = *impl_;
  const PlainMath plain;
  lockstep::detail::require(!self.weights.sharded() || !self.config.masters,
                            "the masters are sharded over ranks; after finalize_gradients(), the "
                            "model's own parameters hold the same gradients");
  self.refresh();
  std::vector<at::Tensor> tensors;
  std::vector<std::size_t> mastered;
  for (std::size_t i = 0; i < self.parameters.size(); ++i) {
    if (self.parameters[i].optimizer < 0) continue;
    if (!self.weights.master(i).defined()) {
      tensors.push_back(self.parameters[i].tensor);
      continue;
    }
    mastered.push_back(i);
    tensors.push_back(self.weights.expose(i));
    self.store.set_mirror(i, tensors.back());
  }
  self.weights.take_writes(mastered);
  return tensors;
}

at::Tensor Engine::grad_norms() {
  Impl& self = *impl_;
  if (self.store.is_final()) self.store.audit();
  lockstep::detail::require(self.store.is_final(),
                            "the gradients are not final; call finalize_gradients() first, or use "
                            "an on_gradients hook");
  std::vector<kernels::Segment> table(self.parameters.size());
  for (const std::size_t i : self.store.managed()) {
    const at::Tensor& gradient = self.store.gradient(i);
    if (self.store.slot(i).present) table[i] = gradient_segment(gradient, gradient);
  }
  return self.passes.norms(table);
}

StepResult Engine::accumulating(std::int64_t number) const {
  return StepResult(
      std::make_shared<Outcome>(Outcome::Kind::accumulating, number, impl_->passes.status()));
}

StepResult Engine::step(double factor, std::int64_t number) {
  Impl& self = *impl_;
  const PlainMath plain;
  self.weights.refresh();
  if (factor == 0) {
    return StepResult(
        std::make_shared<Outcome>(Outcome::Kind::dropped, number, self.passes.status()));
  }
  const FusedState::Plan plan = self.fused.plan(number);
  self.close_abandoned();
  self.finalized = false;
  self.passes.measure(self.gradient_table(),
                      step_decision(self.config, factor, self.store.is_final()));
  self.unsettled = std::make_shared<Outcome>(Outcome::Kind::measured, number, self.passes.status());
  self.fused.await(self.unsettled);
  for (const auto& table : plan.tables) {
    self.passes.update(table, self.config.options.max_grad_value.value_or(kNoLimit));
  }
  // The kernels bypass autograd, which must still notice a graph that saved the old weights.
  for (const std::size_t i : plan.updated) {
    torch::autograd::impl::bump_version(self.parameters[i].tensor);
  }
  self.weights.share(plan.updated);
  self.step_unfused();
  return StepResult(self.unsettled);
}

/// Any other optimizer takes its own step, while its parameters are the masters.
void Engine::Impl::step_unfused() {
  const auto& optimizers = parameters.optimizers();
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    if (lockstep::detail::fused_rule(optimizers[o]) || unsettled->overflowed()) continue;
    store.allocate_wide();
    std::vector<std::size_t> indices;
    std::vector<kernels::Segment> table;
    for (const std::size_t i : store.managed()) {
      if (parameters[i].optimizer != static_cast<int>(o) || !store.slot(i).present) continue;
      indices.push_back(i);
      table.push_back(gradient_segment(store.gradient(i), store.slot(i).wide));
    }
    passes.rescale(table, config.options.max_grad_value.value_or(kNoLimit));

    std::vector<std::size_t> mastered;
    std::vector<kernels::Flow> narrowed;
    for (const std::size_t i : indices) {
      const auto& slot = store.slot(i);
      if (weights.master(i).defined()) {
        mastered.push_back(i);
      } else if (!slot.wide.is_same(slot.view)) {
        narrowed.push_back({.from = slot.wide.const_data_ptr(),
                            .to = slot.view.data_ptr(),
                            .size = slot.view.numel(),
                            .to_type = kernels::type_of(slot.view.scalar_type())});
      }
    }
    weights.take_writes(mastered);
    kernels::blend(narrowed, {}, parameters.device());

    std::vector<std::pair<at::Tensor, at::Tensor>> halves;
    const Scope swap_back([&] {
      for (const auto& [tensor, half] : halves) tensor.set_data(half);
      weights.publish(mastered);
    });
    std::vector<at::Tensor> updated;
    for (const std::size_t i : indices) {
      const at::Tensor& tensor = updated.emplace_back(parameters[i].tensor);
      if (weights.master(i).defined()) {
        halves.emplace_back(tensor, tensor.variable_data());
        tensor.set_data(lockstep::detail::shaped(weights.master(i), tensor));
        tensor.mutable_grad() = store.slot(i).wide;
      } else {
        tensor.mutable_grad() = store.slot(i).view.to(tensor.scalar_type());
      }
    }
    optimizers[o].get().step();
    if (align) align(updated);
  }
}

std::optional<StepResult> Engine::settle() {
  Impl& self = *impl_;
  if (!self.unsettled) return std::nullopt;
  StepResult result(std::exchange(self.unsettled, nullptr));
  const bool overflowed = result.overflowed();
  self.fused.settle(overflowed);
  self.updates += overflowed ? 0 : 1;
  self.set_skips(overflowed ? self.skips + 1 : 0);
  return result;
}

const double* Engine::unsettled_overflow() const {
  if (!impl_->unsettled) return nullptr;
  return &static_cast<const kernels::Status*>(impl_->passes.status().const_data_ptr())->overflow;
}

bool Engine::at_skip_limit() const {
  const std::int64_t limit = impl_->config.options.max_consecutive_skips;
  return limit > 0 && impl_->skips + 1 >= limit;
}

void Engine::fail_overflows(const std::vector<std::string>& findings) {
  std::string where = "each rank's own gradients were finite, or came from a plain backward";
  for (std::size_t rank = findings.size(); rank-- > 0;) {
    if (findings[rank].empty()) continue;
    where = (findings.size() > 1 ? c10::str("on rank ", rank, ' ') : "") + findings[rank];
  }
  const std::int64_t skips = impl_->skips;
  impl_->set_skips(0);
  throw TrainingError(
      c10::str("gradients were not finite in ", skips, " steps in a row (the loss scale is now ",
               loss_scale(), "): ", where,
               ". Check the data for NaN, lower the learning rate, or keep that layer in fp32; "
               "max_consecutive_skips sets this limit"));
}

std::int64_t Engine::updates() const {
  return impl_->updates;
}

double Engine::loss_scale() const {
  return impl_->scaler()[0].item<double>();
}

}  // namespace lockstep::amp::detail
