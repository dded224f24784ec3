// LAMB by itself. The kernels' form is in rules/lamb.h.

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/rules/lamb.h>
#include <lockstep/training/lamb.h>
#include <torch/optim/serialize.h>

#include <cmath>

namespace lockstep::optim {
namespace {

using detail::require;

void check(const LambOptions& options) {
  kernels::LambRule::visit(options, [](const char* name, double value) {
    require(value >= 0, "LAMB's ", name, " is ", value, "; it must be 0 or more");
  });
  const auto [beta1, beta2] = options.betas();
  require(beta1 < 1 && beta2 < 1, "LAMB's betas are ", beta1, " and ", beta2,
          "; they must be below 1");
  require(options.max_weight_norm() > 0 && options.min_weight_norm() <= options.max_weight_norm(),
          "LAMB's max_weight_norm must be positive, and at least its min_weight_norm");
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor.resolve_conj()) : tensor;
}

/// On the device, so nothing waits.
at::Tensor trust_ratio(const at::Tensor& weight, const at::Tensor& direction,
                       const LambOptions& options) {
  const auto norm = [](const at::Tensor& tensor) {
    return at::linalg_vector_norm(tensor, 2, std::nullopt, false, c10::kDouble);
  };
  const at::Tensor bounded =
      norm(weight).clamp(options.min_weight_norm(), options.max_weight_norm());
  const at::Tensor length = norm(direction);
  return at::where((bounded > 0).logical_and(length > 0), bounded / length, 1.0);
}

void update(const at::Tensor& parameter, LambParamState& state, const LambOptions& options) {
  const auto [beta1, beta2] = options.betas();
  const auto step = static_cast<double>(++state.step());
  const at::Tensor weight = as_real(parameter);
  const at::Tensor grad = as_real(parameter.grad().to_dense());
  const at::Tensor first = as_real(state.exp_avg()).mul_(beta1).add_(grad, 1 - beta1);
  const at::Tensor second = as_real(state.exp_avg_sq()).mul_(beta2).addcmul_(grad, grad, 1 - beta2);
  const at::Tensor spread = (second / (1 - std::pow(beta2, step))).sqrt_().add_(options.eps());
  const at::Tensor direction =
      (first / (1 - std::pow(beta1, step))).div_(spread).add_(weight, options.weight_decay());
  if (options.adapt()) direction.mul_(trust_ratio(weight, direction, options));
  weight.sub_(direction, options.lr());
}

}  // namespace

void LambOptions::serialize(torch::serialize::InputArchive& archive) {
  kernels::LambRule::visit(*this, [&]<typename T>(const char* name, T& value) {
    c10::IValue stored;
    archive.read(name, stored);
    value = stored.to<T>();
  });
}

void LambOptions::serialize(torch::serialize::OutputArchive& archive) const {
  kernels::LambRule::visit(
      *this, [&](const char* name, auto value) { archive.write(name, c10::IValue(value)); });
}

void LambParamState::serialize(torch::serialize::InputArchive& archive) {
  c10::IValue count;
  archive.read("step", count);
  step(count.toInt());
  archive.read("exp_avg", exp_avg(), /*is_buffer=*/true);
  archive.read("exp_avg_sq", exp_avg_sq(), /*is_buffer=*/true);
}

void LambParamState::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("step", c10::IValue(step()));
  archive.write("exp_avg", exp_avg(), /*is_buffer=*/true);
  archive.write("exp_avg_sq", exp_avg_sq(), /*is_buffer=*/true);
}

Lamb::Lamb(const std::vector<torch::optim::OptimizerParamGroup>& groups,
           const LambOptions& defaults)
    : Optimizer(groups, std::make_unique<LambOptions>(defaults)) {
  for (const auto& group : param_groups_) check(dynamic_cast<const LambOptions&>(group.options()));
}

at::Tensor Lamb::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode grad_mode(true);
    loss = closure();
  }
  const c10::AutoGradMode no_grad(false);
  for (const auto& group : param_groups_) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& state = state_[parameter.unsafeGetTensorImpl()];
      if (!state) {
        auto fresh = std::make_unique<LambParamState>();
        fresh->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
        state = std::move(fresh);
      }
      update(parameter, dynamic_cast<LambParamState&>(*state),
             dynamic_cast<const LambOptions&>(group.options()));
    }
  }
  return loss;
}

void Lamb::save(torch::serialize::OutputArchive& archive) const {
  torch::optim::serialize<LambParamState, LambOptions>(archive, *this);
}

void Lamb::load(torch::serialize::InputArchive& archive) {
  torch::optim::serialize<LambParamState, LambOptions>(archive, *this);
}

}  // namespace lockstep::optim
