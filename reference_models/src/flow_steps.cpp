#include "flow_steps.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "fused/launch.h"

namespace lockstep::reference_models::detail {
namespace {

using fused::array_of;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

fused::Channels channels_of(const at::Tensor& x) {
  return {x.size(0), x.size(1) * x.size(2), array_of(x).type};
}

at::Tensor fresh(const at::Tensor& like) {
  return at::empty(like.sizes(), like.options());
}

fused::Array half_of(const at::Tensor& tensor, bool first) {
  return array_of(tensor, first ? 0 : tensor.numel() / 2);
}

struct ActNormStep : torch::autograd::Function<ActNormStep> {
  static variable_list forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& loc,
                               const at::Tensor& scale) {
    variable_list results{fresh(x), at::empty({x.size(0)}, x.options())};
    fused::launch(x.device(),
                  fused::Normalize{channels_of(x), array_of(x), array_of(loc), array_of(scale),
                                   array_of(results[0]), array_of(results[1])});
    context->save_for_backward({x, loc, scale});
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    fused::require_first_derivative();
    const auto inputs = context->get_saved_variables();
    const at::Tensor y_grad = grads[0].contiguous();
    const at::Tensor logdet_grad = grads[1].contiguous();
    variable_list results{fresh(inputs[0]), fresh(inputs[1]), fresh(inputs[2])};
    fused::launch(
        y_grad.device(),
        fused::NormalizeBackward{channels_of(y_grad), array_of(inputs[0]), array_of(inputs[1]),
                                 array_of(inputs[2]), array_of(y_grad), array_of(logdet_grad),
                                 array_of(results[0]), array_of(results[1]), array_of(results[2])});
    return results;
  }
};

struct CouplingStep : torch::autograd::Function<CouplingStep> {
  static variable_list forward(AutogradContext* context, const at::Tensor& kept,
                               const at::Tensor& x, const at::Tensor& affine, CouplingForm form) {
    variable_list results{fresh(affine), at::empty({x.size(0)}, x.options())};
    fused::launch(
        x.device(),
        fused::Couple{channels_of(x), form.inverse, array_of(kept), array_of(x),
                      half_of(affine, form.log_scale_first), half_of(affine, !form.log_scale_first),
                      half_of(results[0], form.kept_first), half_of(results[0], !form.kept_first),
                      array_of(results[1])});
    context->save_for_backward({x, affine});
    context->saved_data["form"] = std::array{form.inverse, form.log_scale_first, form.kept_first};
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    fused::require_first_derivative();
    const auto saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const at::Tensor& affine = saved[1];
    const auto flags = context->saved_data["form"].toBoolList();
    const CouplingForm form{flags[0], flags[1], flags[2]};
    const at::Tensor grad = grads[0].contiguous();
    const at::Tensor logdet_grad = grads[1].contiguous();
    const at::Tensor x_grad = fresh(x);
    const at::Tensor affine_grad = fresh(affine);
    fused::launch(x.device(), fused::CoupleBackward{channels_of(x), form.inverse, array_of(x),
                                                    half_of(affine, form.log_scale_first),
                                                    half_of(affine, !form.log_scale_first),
                                                    half_of(grad, !form.kept_first),
                                                    array_of(logdet_grad), array_of(x_grad),
                                                    half_of(affine_grad, form.log_scale_first),
                                                    half_of(affine_grad, !form.log_scale_first)});
    return {grad.narrow(0, form.kept_first ? 0 : x.size(0), x.size(0)), x_grad, affine_grad, {}};
  }
};

struct FoldStep : torch::autograd::Function<FoldStep> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, int64_t factor,
                            bool back) {
    at::Tensor y =
        back ? at::empty({x.size(0) / factor, x.size(1), x.size(2) * factor}, x.options())
             : at::empty({x.size(0) * factor, x.size(1), x.size(2) / factor}, x.options());
    const at::Tensor& signal = back ? y : x;
    const at::Tensor& taps = back ? x : y;
    fused::launch(x.device(), fused::Fold{{signal.size(0), x.size(1), taps.size(2), factor},
                                          back,
                                          array_of(signal),
                                          array_of(taps)});
    context->saved_data["factor"] = factor;
    context->saved_data["back"] = back;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& saved = context->saved_data;
    return {apply(grads[0].contiguous(), saved["factor"].toInt(), !saved["back"].toBool()), {}, {}};
  }
};

struct DeterminantStep : torch::autograd::Function<DeterminantStep> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& matrix) {
    at::Tensor logdet = at::empty({1}, matrix.options());
    const at::Tensor gradient = fresh(matrix);
    const at::Tensor work = at::empty({4 * matrix.numel()}, matrix.options().dtype(at::kDouble));
    fused::launch(matrix.device(),
                  fused::LogDeterminant{matrix.size(0), array_of(matrix), array_of(logdet),
                                        array_of(gradient), work.data_ptr<double>()});
    context->save_for_backward({gradient});
    return logdet;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    fused::require_first_derivative();
    return {context->get_saved_variables()[0] * grads[0]};
  }
};

}  // namespace

Transformed normalize(const at::Tensor& x, const at::Tensor& loc, const at::Tensor& scale) {
  fused::check_operand(loc, x.device(), x.size(0));
  fused::check_operand(scale, x.device(), x.size(0));
  const auto results = ActNormStep::apply(x.contiguous(), loc.contiguous(), scale.contiguous());
  return {results[0], results[1]};
}

Transformed couple(const at::Tensor& kept, const at::Tensor& x, const at::Tensor& affine,
                   CouplingForm form) {
  const auto results =
      CouplingStep::apply(kept.contiguous(), x.contiguous(), affine.contiguous(), form);
  return {results[0], results[1]};
}

at::Tensor fold_time(const at::Tensor& x, int64_t factor) {
  TORCH_INTERNAL_ASSERT(x.size(2) % factor == 0);
  return FoldStep::apply(x.contiguous(), factor, false);
}

at::Tensor unfold_time(const at::Tensor& x, int64_t factor) {
  TORCH_INTERNAL_ASSERT(x.size(0) % factor == 0);
  return FoldStep::apply(x.contiguous(), factor, true);
}

at::Tensor log_determinant(const at::Tensor& matrix) {
  fused::check_operand(matrix, matrix.device(), matrix.size(0) * matrix.size(0));
  return DeterminantStep::apply(matrix.contiguous());
}

}  // namespace lockstep::reference_models::detail
