#include "support/nets.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "support/ranks.h"

namespace lockstep::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Piece = std::function<at::Tensor(const at::Tensor&)>;

struct Held : torch::CustomClassHolder {
  explicit Held(Piece given) : piece(std::move(given)) {}
  Piece piece;
};

void hold(AutogradContext* context, const Piece& piece) {
  context->saved_data["piece"] = c10::IValue::make_capsule(c10::make_intrusive<Held>(piece));
}

Piece held(AutogradContext* context) {
  return c10::static_intrusive_pointer_cast<Held>(context->saved_data["piece"].toCapsule())->piece;
}

struct Recompute : torch::autograd::Function<Recompute> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Piece& piece) {
    hold(context, piece);
    context->save_for_backward({x});
    return piece(x);
  }
  static variable_list backward(AutogradContext* context, variable_list grads) {
    const at::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const c10::AutoGradMode grad_mode(true);
    held(context)(x).backward(grads[0]);
    return {x.grad(), {}};
  }
};

struct Intercept : torch::autograd::Function<Intercept> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Piece& piece) {
    hold(context, piece);
    return x.clone();
  }
  static variable_list backward(AutogradContext* context, variable_list grads) {
    return {held(context)(grads[0]), {}};
  }
};

}  // namespace

at::Tensor seeded(c10::IntArrayRef shape, std::uint64_t seed) {
  // Uniform values, since normal ones depend on the instruction set.
  return (at::rand(shape, at::detail::createCPUGenerator(seed)) * 2 - 1).to(test_device());
}

at::Tensor batch(int rank, int step, int part, std::int64_t rows) {
  return seeded({rows, kWidth}, 1000003 + rank + 16 * (part + 1024 * std::uint64_t(step)));
}

Net::Net(int layers, std::uint64_t seed) {
  for (int i = 0; i < layers; ++i) {
    const std::uint64_t own = 1000 * seed + 2 * std::uint64_t(i);
    weights.push_back(
        register_parameter("w" + std::to_string(i), seeded({kWidth, kWidth}, own) * 0.7));
    biases.push_back(register_parameter("b" + std::to_string(i), seeded({kWidth}, own + 1) * 0.3));
  }
}

at::Tensor Net::layer(int index, const at::Tensor& x) const {
  return at::linear(x, weights[index], biases[index]).tanh();
}

at::Tensor Net::loss(const std::vector<int>& path, at::Tensor x) const {
  for (const int index : path) x = layer(index, x);
  return x.to(c10::kFloat).square().mean();
}

at::Tensor Net::loss(const at::Tensor& x) const {
  std::vector<int> path(weights.size());
  std::iota(path.begin(), path.end(), 0);
  return loss(path, x);
}

at::Tensor recomputed(const Piece& piece, const at::Tensor& x) {
  return Recompute::apply(x.requires_grad() ? x : x.detach().requires_grad_(), piece);
}

at::Tensor during_backward(const at::Tensor& x, const std::function<void()>& action) {
  return Intercept::apply(x, Piece([action](const at::Tensor& grad) {
                            action();
                            return grad;
                          }));
}

at::Tensor joined(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> parts{at::empty({0}, c10::kDouble)};
  for (const auto& tensor : tensors) {
    if (!tensor.defined()) continue;
    const at::Tensor dense = tensor.detach().to_dense().cpu();
    parts.push_back((dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense)
                        .to(c10::kDouble)
                        .reshape(-1));
  }
  return at::cat(parts);
}

std::vector<at::Tensor> grads_of(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> grads;
  grads.reserve(parameters.size());
  for (const auto& parameter : parameters) grads.push_back(parameter.grad());
  return grads;
}

double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor a = joined({actual});
  const at::Tensor e = joined({expected});
  if (a.equal(e)) return 0;
  const double error = a.sizes() == e.sizes() ? ((a - e).norm() / e.norm()).item<double>() : NAN;
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

void expect_replicas_equal(const World& world, const std::vector<at::Tensor>& tensors) {
  const auto all = world.all_gather(joined(tensors).view(c10::kLong));
  for (const auto& other : all) EXPECT_TRUE(other.equal(all[0])) << "the replicas differ";
}

}  // namespace lockstep::test
