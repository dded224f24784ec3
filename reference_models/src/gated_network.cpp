#include "gated_network.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>

#include "fused/launch.h"
#include "matrix_product.h"

namespace lockstep::reference_models::detail {

/// The matrices' numbers, and the shapes. A graph may outlive its model, so it shares this.
struct GatedNetwork::Plan : torch::CustomClassHolder {
  JoinedWeights weights;
  size_t front = 0, condition = 0, skip = 0, output = 0;
  std::optional<size_t> final;
  std::vector<size_t> hidden, residual;
  int64_t width = 0, front_kernel = 0, kernel = 0;
  double residual_scale = 1;

  int64_t layers() const { return std::ssize(hidden); }
};

namespace {

using fused::array_of;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Plan = GatedNetwork::Plan;

/// What backward needs. Signals are [channels, batch * time]. Taps are made again rather than kept.
struct Kept {
  at::Tensor input, condition, gated, sum{}, last{};
  variable_list hidden{}, halves{}, matrices, parameters;

  variable_list pack() const {
    variable_list all{input, condition, gated, sum, last};
    for (const auto* list : {&hidden, &halves, &matrices, &parameters}) {
      all.insert(all.end(), list->begin(), list->end());
    }
    return all;
  }

  static Kept unpack(const variable_list& all, const Plan& plan) {
    auto next = all.begin() + 5;
    const auto take = [&](size_t count) {
      const auto first = std::exchange(next, next + static_cast<std::ptrdiff_t>(count));
      return variable_list(first, next);
    };
    return {all[0],
            all[1],
            all[2],
            all[3],
            all[4],
            take(plan.layers()),
            take(plan.layers()),
            take(plan.weights.size()),
            variable_list(next, all.end())};
  }
};

/// The launches on signals of one batch size and length.
class Signals {
 public:
  explicit Signals(const at::Tensor& like)
      : device_(like.device()), batch_(like.size(1)), time_(like.size(2)) {}

  int64_t positions() const { return batch_ * time_; }
  at::Tensor make(int64_t channels, at::ScalarType dtype) const {
    return at::empty({channels, positions()}, at::device(device_).dtype(dtype));
  }
  at::Tensor unflatten(const at::Tensor& signal) const { return signal.view({-1, batch_, time_}); }

  /// The convolution that reads a signal.
  struct Reader {
    int64_t kernel = 1;
    int64_t dilation = 1;
  };

  /// Runs `body`, which leaves `signal`, and returns the taps of that for `reader`.
  at::Tensor activate(fused::Activate body, const at::Tensor& signal, Reader reader) const {
    body.shape = {signal.size(0), batch_, time_, reader.kernel, reader.dilation};
    body.signal = array_of(signal);
    at::Tensor taps = signal;
    if (reader.kernel > 1) {
      taps = make(signal.size(0) * reader.kernel, signal.scalar_type());
      body.taps = array_of(taps);
    }
    if (body.product.data != nullptr || reader.kernel > 1) fused::launch(device_, body);
    return taps;
  }

  /// Adds the bias to a product, as `dtype`.
  at::Tensor finish(const at::Tensor& product, fused::Bias bias, bool relu,
                    at::ScalarType dtype) const {
    return activate({.product = array_of(product), .bias = bias, .relu = relu},
                    product.scalar_type() == dtype ? product : make(product.size(0), dtype),
                    {1, 1});
  }

  /// The adjoint of activate(), as `dtype`. It may overwrite `taps_grad`.
  at::Tensor deactivate(fused::ActivateBackward body, const at::Tensor& taps_grad, Reader reader,
                        at::ScalarType dtype) const {
    const int64_t channels = taps_grad.size(0) / reader.kernel;
    const bool in_place = reader.kernel == 1 && taps_grad.scalar_type() == dtype;
    at::Tensor grad = in_place ? taps_grad : make(channels, dtype);
    body.shape = {channels, batch_, time_, reader.kernel, reader.dilation};
    body.taps_grad = array_of(taps_grad);
    body.product_grad = array_of(grad);
    fused::launch(device_, body);
    return grad;
  }

 private:
  c10::Device device_;
  int64_t batch_, time_;
};

Signals::Reader reader_of_layer(const Plan& plan, int64_t n) {
  return {plan.kernel, int64_t{1} << n};
}

struct Network : torch::autograd::Function<Network> {
  static at::Tensor forward(AutogradContext* context, const c10::intrusive_ptr<Plan>& shared,
                            const at::Tensor& x, const at::Tensor& condition,
                            at::TensorList parameters, bool for_backward) {
    const Plan& plan = *shared;
    const Signals signals(x);
    const auto dtype = condition.scalar_type();
    const auto wide = x.scalar_type();
    const bool relu = plan.final.has_value();
    const int64_t layer_size = plan.width * signals.positions();
    const auto joined = plan.weights.join(parameters, dtype, wide);
    const auto times = [&](size_t matrix, const at::Tensor& signal) {
      return matrix_product(joined.matrices[matrix], signal);
    };
    const auto bias = [&](size_t matrix) { return plan.weights.bias(joined, matrix); };

    Kept kept{.input = signals.make(x.size(0), dtype),
              .condition = condition,
              .gated = signals.make(plan.layers() * plan.width, dtype),
              .matrices = joined.matrices,
              .parameters = parameters.vec()};
    const at::Tensor conditions = times(plan.condition, condition.flatten(1));
    at::Tensor hidden = times(
        plan.front, signals.activate({.product = array_of(x)}, kept.input, {plan.front_kernel, 1}));
    for (int64_t n = 0; n < plan.layers(); ++n) {
      const at::Tensor halves = times(
          plan.hidden[n],
          signals.activate({.product = array_of(hidden),
                            .bias = bias(n == 0 ? plan.front : plan.residual[n - 1]),
                            .previous = n == 0 ? fused::Array{} : array_of(kept.hidden.back()),
                            .scale = plan.residual_scale,
                            .relu = relu && n == 0},
                           hidden, reader_of_layer(plan, n)));
      fused::launch(x.device(), fused::Gate{.tiles = {plan.width, signals.positions()},
                                            .halves = array_of(halves),
                                            .bias = bias(plan.hidden[n]),
                                            .condition = array_of(conditions, 2 * n * layer_size),
                                            .condition_bias = plan.weights.bias(
                                                joined, plan.condition, 2 * n * plan.width),
                                            .gated = array_of(kept.gated, n * layer_size)});
      if (for_backward) kept.halves.push_back(halves);
      if (!for_backward) kept.hidden.clear();
      kept.hidden.push_back(hidden);
      if (n + 1 == plan.layers()) break;
      hidden = times(plan.residual[n], kept.gated.narrow(0, n * plan.width, plan.width));
    }
    kept.last = kept.sum =
        signals.finish(times(plan.skip, kept.gated), bias(plan.skip), relu, relu ? dtype : wide);
    if (plan.final) {
      kept.last = signals.finish(times(*plan.final, kept.sum), bias(*plan.final), true, wide);
    }
    context->save_for_backward(kept.pack());
    context->saved_data["plan"] = c10::IValue::make_capsule(shared);
    return signals.unflatten(
        signals.finish(times(plan.output, kept.last), bias(plan.output), false, wide));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    fused::require_first_derivative();
    const auto shared =
        c10::static_intrusive_pointer_cast<Plan>(context->saved_data["plan"].toCapsule());
    const Plan& plan = *shared;
    const Kept kept = Kept::unpack(context->get_saved_variables(), plan);
    const Signals signals(grads[0]);
    const auto dtype = kept.condition.scalar_type();
    const int64_t layer_size = plan.width * signals.positions();

    std::vector<JoinedWeights::Gradient> gradients(plan.weights.size());
    // From the gradient of matrix * signal: notes the matrix's, and returns the signal's.
    const auto through = [&](size_t matrix, const at::Tensor& signal, const at::Tensor& grad) {
      gradients[matrix] = {matrix_product(grad, signal.t()), grad};
      return matrix_product(kept.matrices[matrix].t(), grad);
    };
    const auto through_relu = [&](const at::Tensor& signal, const at::Tensor& grad) {
      return signals.deactivate({.rectified = array_of(signal)}, grad, {1, 1}, dtype);
    };

    at::Tensor grad = through(plan.output, kept.last, grads[0].contiguous().flatten(1));
    if (plan.final) {
      grad = through_relu(kept.sum, through(*plan.final, kept.sum, through_relu(kept.last, grad)));
    }
    const at::Tensor skip_grads = through(plan.skip, kept.gated, grad.to(dtype));
    const at::Tensor halves_grads = signals.make(2 * plan.layers() * plan.width, dtype);
    // That of the product which made the next layer's h.
    grad.reset();
    for (int64_t n = plan.layers() - 1; n >= 0; --n) {
      const at::Tensor residual_grad =
          grad.defined()
              ? through(plan.residual[n], kept.gated.narrow(0, n * plan.width, plan.width), grad)
              : at::Tensor();
      const at::Tensor halves_grad = halves_grads.narrow(0, 2 * n * plan.width, 2 * plan.width);
      fused::launch(halves_grad.device(),
                    fused::GateBackward{.tiles = {plan.width, signals.positions()},
                                        .halves = array_of(kept.halves[n]),
                                        .skip_grad = array_of(skip_grads, n * layer_size),
                                        .residual_grad = array_of(residual_grad),
                                        .halves_grad = array_of(halves_grad)});
      const auto reader = reader_of_layer(plan, n);
      const at::Tensor taps_grad =
          through(plan.hidden[n], signals.activate({}, kept.hidden[n], reader), halves_grad);
      grad = signals.deactivate(
          {.signal_grad = array_of(grad),
           .rectified = plan.final && n == 0 ? array_of(kept.hidden[n]) : fused::Array{},
           .scale = n == 0 ? 1 : plan.residual_scale},
          taps_grad, reader, dtype);
    }
    const Signals::Reader front{plan.front_kernel, 1};
    const at::Tensor x_grad =
        signals.deactivate({}, through(plan.front, signals.activate({}, kept.input, front), grad),
                           front, grads[0].scalar_type());
    const at::Tensor condition_grad =
        through(plan.condition, kept.condition.flatten(1), halves_grads);

    variable_list all = plan.weights.split(kept.parameters, gradients);
    all.insert(all.begin(), {{}, signals.unflatten(x_grad), signals.unflatten(condition_grad)});
    all.emplace_back();
    return all;
  }
};

}  // namespace

GatedNetwork::GatedNetwork(const Parts& parts)
    : plan_(c10::make_intrusive<Plan>()), any_weight_(parts.layers[0].hidden[0].conv.weight) {
  Plan& plan = *plan_;
  plan.width = parts.front.weight.size(0);
  plan.front_kernel = parts.front.weight.size(2);
  plan.kernel = any_weight_.size(2);
  plan.residual_scale = parts.residual_scale;
  plan.front = plan.weights.stack({parts.front});
  plan.condition = plan.weights.stack(parts.condition);
  std::vector<Rows> skips;
  for (const Layer& layer : parts.layers) {
    plan.hidden.push_back(plan.weights.stack(layer.hidden));
    if (layer.residual) plan.residual.push_back(plan.weights.stack({*layer.residual}));
    skips.push_back(layer.skip);
  }
  plan.skip = plan.weights.sum(skips);
  if (parts.final) plan.final = plan.weights.stack({*parts.final});
  plan.output = plan.weights.stack({parts.output});
}

GatedNetwork::GatedNetwork(GatedNetwork&&) noexcept = default;
GatedNetwork::~GatedNetwork() = default;

at::Tensor GatedNetwork::operator()(const at::Tensor& x, const at::Tensor& condition) const {
  const auto parameters = plan_->weights.parameters(x.device(), condition.scalar_type());
  return Network::apply(plan_, x.contiguous(), condition, at::TensorList(parameters),
                        at::GradMode::is_enabled());
}

}  // namespace lockstep::reference_models::detail
