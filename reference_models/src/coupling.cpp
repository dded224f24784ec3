#include "coupling.h"

#include <ATen/ops/empty.h>
#include <lockstep/training/recompute.h>
#include <torch/csrc/autograd/custom_function.h>

#include "fused/launch.h"
#include "gated_pass.h"

namespace lockstep::reference_models::detail {
namespace {

using fused::array_of;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Over more positions, a weight's gradient is a long sum that cuBLAS does better to split by itself
// than to batch, and a launch costs little beside it.
constexpr int64_t kMostPositionsTogether = 16384;

struct Setup : torch::CustomClassHolder {
  std::shared_ptr<const GatedNetwork::Plan> plan;
  std::vector<int64_t> first_conditions;
  CouplingForm form;
  bool for_backward = false;

  int64_t count() const { return std::ssize(first_conditions); }
  at::Tensor rows_of(const at::Tensor& condition, int64_t k) const {
    return condition.flatten(1).narrow(0, first_conditions[k],
                                       plan->weights.columns(plan->condition));
  }
};

/// What backward needs.
struct Saved {
  GatedPass::Kept networks{};
  /// For each coupling. Without ActNorm, `locs` and `scales` are empty.
  variable_list inputs{}, outputs{}, locs{}, scales{};
  variable_list condition{};

  auto lists() {
    return std::array{&networks.parameters,
                      &networks.matrices,
                      &networks.biases,
                      &networks.inputs,
                      &networks.marks,
                      &networks.halves,
                      &inputs,
                      &outputs,
                      &locs,
                      &scales,
                      &condition};
  }

  void save(AutogradContext* context) {
    variable_list all;
    std::vector<int64_t> sizes;
    for (const variable_list* list : lists()) {
      all.insert(all.end(), list->begin(), list->end());
      sizes.push_back(std::ssize(*list));
    }
    context->save_for_backward(std::move(all));
    context->saved_data["sizes"] = sizes;
  }

  static Saved load(AutogradContext* context) {
    const variable_list all = context->get_saved_variables();
    const auto sizes = context->saved_data["sizes"].toIntVector();
    Saved saved;
    auto next = all.begin();
    auto size = sizes.begin();
    for (variable_list* list : saved.lists()) {
      list->assign(next, next + *size);
      next += *size++;
    }
    return saved;
  }
};

fused::Array half_of(const at::Tensor& tensor, bool first) {
  return array_of(tensor, first ? 0 : tensor.numel() / 2);
}

fused::Half half_of(const Saved& saved, int64_t k, bool first) {
  fused::Half half{half_of(saved.inputs[k], first), {}};
  if (!saved.locs.empty())
    half.actnorm = {half_of(saved.locs[k], first), half_of(saved.scales[k], first)};
  return half;
}

fused::Coupling coupling_of(const Setup& setup, const GatedPass& pass, const Saved& saved,
                            int64_t k) {
  const CouplingForm form = setup.form;
  const auto bias = [&](bool first) {
    return pass.bias(k, setup.plan->output, first ? 0 : saved.inputs[k].size(0) / 2);
  };
  return {.shape = pass.shape(setup.plan->front),
          .kept = half_of(saved, k, form.keeps_first),
          .moved = half_of(saved, k, !form.keeps_first),
          .log_scale = half_of(saved.outputs[k], form.log_scale_first),
          .shift = half_of(saved.outputs[k], !form.log_scale_first),
          .log_scale_bias = bias(form.log_scale_first),
          .shift_bias = bias(!form.log_scale_first),
          .inverse = form.inverse};
}

struct CouplingSteps : torch::autograd::Function<CouplingSteps> {
  static variable_list forward(AutogradContext* context, const c10::intrusive_ptr<Setup>& setup,
                               const at::Tensor& x, const at::Tensor& condition,
                               at::TensorList parameters, at::TensorList locs,
                               at::TensorList scales) {
    const CouplingForm form = setup->form;
    const bool copy_first = form.keeps_first != form.swaps;
    GatedPass pass(*setup->plan, setup->count(), x, condition.scalar_type(), {parameters.vec()});
    Saved saved{.locs = locs.vec(), .scales = scales.vec(), .condition = {condition}};
    const int64_t lines = pass.shape(setup->plan->front).tiles.lines();
    const at::Tensor logdet = at::empty({setup->count() * lines}, x.options());
    at::Tensor y = x;
    for (int64_t k = 0; k < setup->count(); ++k) {
      saved.inputs.push_back(std::exchange(y, at::empty(x.sizes(), x.options())));
      const fused::Half kept = half_of(saved, k, form.keeps_first);
      saved.outputs.push_back(pass.forward(k, {.product = kept.x, .actnorm = kept.actnorm},
                                           setup->rows_of(condition, k), setup->for_backward));
      fused::launch(x.device(),
                    fused::Couple{coupling_of(*setup, pass, saved, k), half_of(y, copy_first),
                                  half_of(y, !copy_first), array_of(logdet, k * lines)});
    }
    saved.networks = pass.kept();
    saved.save(context);
    context->saved_data["setup"] = c10::IValue::make_capsule(setup);
    return {y, condition, logdet};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    fused::require_first_derivative();
    const auto setup =
        c10::static_intrusive_pointer_cast<Setup>(context->saved_data["setup"].toCapsule());
    const CouplingForm form = setup->form;
    const bool copy_first = form.keeps_first != form.swaps;
    Saved saved = Saved::load(context);
    const at::Tensor& x = saved.inputs[0];
    const at::Tensor& condition = saved.condition[0];
    GatedPass pass(*setup->plan, setup->count(), x, condition.scalar_type(),
                   std::move(saved.networks));
    const int64_t lines = pass.shape(setup->plan->front).tiles.lines();
    // The terms of the gradients of every loc, and then of every scale.
    const at::Tensor sums =
        at::empty({2 * std::ssize(saved.locs), x.size(0), 2 * lines / x.size(0)}, x.options());

    at::Tensor grad = grads[0].contiguous();
    const at::Tensor condition_grad = grads[1].contiguous();
    const at::Tensor logdet_grad = grads[2].contiguous();
    for (int64_t k = setup->count() - 1; k >= 0; --k) {
      const at::Tensor y_grad = std::exchange(grad, at::empty(x.sizes(), x.options()));
      const fused::Coupling coupling = coupling_of(*setup, pass, saved, k);
      const fused::Array direct = array_of(logdet_grad, k * lines);
      const GatedPass::Gradient output = pass.output_gradient(k);
      fused::launch(x.device(),
                    fused::CoupleBackward{
                        coupling, half_of(y_grad, copy_first), half_of(y_grad, !copy_first), direct,
                        half_of(grad, form.keeps_first), half_of(grad, !form.keeps_first),
                        half_of(output.product, form.log_scale_first),
                        half_of(output.product, !form.log_scale_first),
                        half_of(output.sums, form.log_scale_first),
                        half_of(output.sums, !form.log_scale_first)});
      const at::Tensor taps_grad =
          pass.backward(k, setup->rows_of(condition, k), setup->rows_of(condition_grad, k));
      const auto side = [&](bool first) {
        const auto terms = [&](int64_t row) {
          return saved.locs.empty() ? fused::Array{}
                                    : array_of(sums, (2 * row + (first ? 0 : 1)) * lines);
        };
        return fused::NormalizeBackward::Side{half_of(saved, k, first), half_of(grad, first),
                                              terms(k), terms(setup->count() + k)};
      };
      fused::launch(x.device(),
                    fused::NormalizeBackward{coupling.shape, side(form.keeps_first),
                                             side(!form.keeps_first), array_of(taps_grad), direct});
    }

    variable_list all = pass.parameter_grads();
    all.insert(all.begin(), {{}, grad, condition_grad});
    if (saved.locs.empty()) return all;
    const at::Tensor totals = sums.sum(2);
    for (int64_t row = 0; row < totals.size(0); ++row) {
      const at::Tensor& like =
          (row < setup->count() ? saved.locs : saved.scales)[row % setup->count()];
      all.push_back(totals[row].view_as(like));
    }
    return all;
  }
};

}  // namespace

Coupled couple(std::span<const Coupling> couplings, const at::Tensor& x,
               const at::Tensor& condition, CouplingForm form) {
  const auto setup = c10::make_intrusive<Setup>();
  setup->plan = couplings[0].network->plan();
  setup->form = form;
  setup->for_backward = at::GradMode::is_enabled();
  TORCH_INTERNAL_ASSERT(x.size(0) == setup->plan->weights.rows(setup->plan->output));
  variable_list parameters, locs, scales;
  for (const Coupling& coupling : couplings) {
    setup->first_conditions.push_back(coupling.first_condition);
    const auto own =
        coupling.network->plan()->weights.parameters(x.device(), condition.scalar_type());
    parameters.insert(parameters.end(), own.begin(), own.end());
    if (!coupling.loc.defined()) continue;
    fused::check_operand(coupling.loc, x.device(), x.size(0));
    fused::check_operand(coupling.scale, x.device(), x.size(0));
    locs.push_back(coupling.loc.contiguous());
    scales.push_back(coupling.scale.contiguous());
  }
  const auto results = CouplingSteps::apply(setup, x.contiguous(), condition.contiguous(),
                                            at::TensorList(parameters), at::TensorList(locs),
                                            at::TensorList(scales));
  return {results[0], results[1], results[2]};
}

Coupled couple_for_loss(bool recomputes, const std::vector<Coupling>& couplings,
                        const at::Tensor& x, const at::Tensor& condition, CouplingForm form) {
  const auto body = [couplings, form](const at::Tensor& signal, const at::Tensor& given) {
    return couple(couplings, signal, given, form);
  };
  return recomputes ? recompute(body, x, condition) : body(x, condition);
}

bool couples_together(const at::Tensor& x) {
  return !x.is_cpu() && at::GradMode::is_enabled() &&
         x.size(1) * x.size(2) <= kMostPositionsTogether;
}

}  // namespace lockstep::reference_models::detail
