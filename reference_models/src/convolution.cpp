#include "convolution.h"

#include <ATen/Functions.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "matrix_product.h"

namespace lockstep::reference_models::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The part of time in which one tap reads signal rather than padding.
struct TapRange {
  TapRange(int64_t time, int64_t tap, int64_t kernel, int64_t dilation) {
    const int64_t shift = std::clamp((tap - kernel / 2) * dilation, -time, time);
    length = time - std::abs(shift);
    input = std::max<int64_t>(shift, 0);
    output = std::max<int64_t>(-shift, 0);
  }
  int64_t input, output, length;
};

/// [in, batch, time] -> [in * kernel, batch * time]: one shifted copy for each tap, in the order
/// in which a Conv1d weight stores them.
at::Tensor gather_taps(const at::Tensor& x, int64_t kernel, int64_t dilation) {
  if (kernel == 1) return x.flatten(1);
  const int64_t time = x.size(2);
  auto taps = at::empty({x.size(0), kernel, x.size(1), time}, x.options());
  for (int64_t tap = 0; tap < kernel; ++tap) {
    const TapRange range(time, tap, kernel, dilation);
    const auto row = taps.select(1, tap);
    row.narrow(2, range.output, range.length).copy_(x.narrow(2, range.input, range.length));
    if (range.length < time) {
      row.narrow(2, range.output > 0 ? 0 : range.length, time - range.length).zero_();
    }
  }
  return taps.view({x.size(0) * kernel, -1});
}

/// The adjoint of gather_taps.
at::Tensor scatter_taps(const at::Tensor& taps, at::IntArrayRef shape, int64_t dilation) {
  const auto rows = taps.reshape({shape[0], -1, shape[1], shape[2]});
  const int64_t kernel = rows.size(1);
  if (kernel == 1) return taps.view(shape);
  auto x = rows.select(1, kernel / 2).clone(at::MemoryFormat::Contiguous);
  for (int64_t tap = 0; tap < kernel; ++tap) {
    if (tap == kernel / 2) continue;
    const TapRange range(shape[2], tap, kernel, dilation);
    x.narrow(2, range.input, range.length)
        .add_(rows.select(1, tap).narrow(2, range.output, range.length));
  }
  return x;
}

void require_first_derivative() {
  TORCH_CHECK(!at::GradMode::is_enabled(), "the vocoders' layers have no second derivative");
}

/// `addend` is a bias, or a signal of the output's shape.
struct Convolution : torch::autograd::Function<Convolution> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& weight,
                            const at::Tensor& addend) {
    context->save_for_backward({x, weight});
    context->saved_data["is_bias"] = addend.dim() == 1;
    const auto output = matrix_product(weight, gather_taps(x, weight.size(1) / x.size(0), 1),
                                       addend.reshape({weight.size(0), -1}));
    // Not a view, so that an activation may work on it in place.
    return at::_unsafe_view(output, {-1, x.size(1), x.size(2)});
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require_first_derivative();
    const auto saved = context->get_saved_variables();
    const auto& x = saved[0];
    const auto& weight = saved[1];
    const auto grad = grads[0].flatten(1);
    return {scatter_taps(matrix_product(weight.t(), grad), x.sizes(), 1),
            matrix_product(grad, gather_taps(x, weight.size(1) / x.size(0), 1).t()),
            context->saved_data["is_bias"].toBool() ? grad.sum(1) : grads[0]};
  }
};

/// Keeps only the two activations, and gathers the taps again in backward: that copy is cheaper
/// than holding them.
struct GatedConvolution : torch::autograd::Function<GatedConvolution> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& hidden,
                            const at::Tensor& condition, const at::Tensor& hidden_weight,
                            const at::Tensor& condition_weight, const at::Tensor& bias,
                            int64_t dilation) {
    const int64_t kernel = hidden_weight.size(1) / hidden.size(0);
    const auto both =
        matrix_product(hidden_weight, gather_taps(hidden, kernel, dilation),
                       matrix_product(condition_weight, condition.flatten(1), bias.unsqueeze(1)));
    const auto halves = both.view({2, -1, hidden.size(1), hidden.size(2)});
    auto output = halves[0].tanh_() * halves[1].sigmoid_();
    context->save_for_backward({hidden, condition, hidden_weight, condition_weight, halves});
    context->saved_data["dilation"] = dilation;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    require_first_derivative();
    const auto saved = context->get_saved_variables();
    const auto& hidden = saved[0];
    const auto& condition = saved[1];
    const auto& hidden_weight = saved[2];
    const auto& condition_weight = saved[3];
    const auto filter = saved[4][0];
    const auto gate = saved[4][1];
    const int64_t dilation = context->saved_data["dilation"].toInt();
    const int64_t kernel = hidden_weight.size(1) / hidden.size(0);

    const auto halves = at::empty_like(saved[4]);
    auto filter_grad = halves[0];
    auto gate_grad = halves[1];
    at::tanh_backward_out(filter_grad, at::mul_out(filter_grad, grads[0], gate), filter);
    at::sigmoid_backward_out(gate_grad, at::mul_out(gate_grad, grads[0], filter), gate);
    const auto both = halves.view({hidden_weight.size(0), -1});

    return {scatter_taps(matrix_product(hidden_weight.t(), both), hidden.sizes(), dilation),
            matrix_product(condition_weight.t(), both).view(condition.sizes()),
            matrix_product(both, gather_taps(hidden, kernel, dilation).t()),
            matrix_product(both, condition.flatten(1).t()),
            both.sum(1),
            {}};
  }
};

}  // namespace

at::Tensor convolve(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return Convolution::apply(x, weight, bias);
}

at::Tensor add_convolved(const at::Tensor& sum, const at::Tensor& x, const at::Tensor& weight) {
  return Convolution::apply(x, weight, sum);
}

at::Tensor gated_convolve(const at::Tensor& hidden, const at::Tensor& condition,
                          const GateWeights& weights, int64_t dilation) {
  return GatedConvolution::apply(hidden, condition, weights.hidden, weights.condition, weights.bias,
                                 dilation);
}

}  // namespace lockstep::reference_models::detail
