#include "layers.h"

#include <lockstep/core/detail/libtorch.h>

#include <cmath>

namespace lockstep::reference_models::detail {
namespace {

at::ScalarType compute_type(const at::Tensor& weight) {
  const auto device = weight.device().type();
  const bool autocast =
      at::autocast::is_autocast_enabled(device) && weight.scalar_type() != at::kDouble;
  return autocast ? at::autocast::get_autocast_dtype(device) : weight.scalar_type();
}

}  // namespace

Scope Scope::operator/(const std::string& path) const {
  const size_t dot = path.find('.');
  const std::string name = path.substr(0, dot);
  const auto children = module_->named_children();
  const auto* existing = children.find(name);
  const Scope child(existing != nullptr
                        ? **existing
                        : *module_->register_module(name, std::make_shared<torch::nn::Module>()));
  return dot == std::string::npos ? child : child / path.substr(dot + 1);
}

Precision::Precision(const at::Tensor& weight)
    : compute(compute_type(weight)),
      likelihood(compute == at::kDouble ? at::kDouble : at::kFloat),
      no_autocast_(c10::autocast_dispatch_keyset) {}

Conv normalized_conv(const Scope& scope, at::IntArrayRef shape) {
  const int64_t fan_in = c10::multiply_integers(shape.slice(1));
  const auto v = default_init(shape, fan_in);
  const auto bias = scope.parameter("bias", default_init({shape[0]}, fan_in));
  const auto g = scope.parameter("weight_g", at::norm_except_dim(v, 2, 0).clone());
  return {scope.parameter("weight_v", v), bias, g, fused::Scaling::normalized};
}

Conv zero_conv(const Scope& scope, int64_t in, int64_t out) {
  return {scope.parameter("weight", at::zeros({out, in, 1})),
          scope.parameter("bias", at::zeros({out}))};
}

at::Tensor default_init(at::IntArrayRef shape, int64_t fan_in) {
  const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
  return at::empty(shape).uniform_(-bound, bound);
}

}  // namespace lockstep::reference_models::detail
