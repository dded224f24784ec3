#include "gradients/scale_leaks.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/tensor.h>
#include <lockstep/core/detail/operator_watch.h>
#include <lockstep/training/detail/gradients/true_gradients.h>

#include <set>

namespace lockstep::detail {
namespace {

bool is_operand(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined() &&
         !argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

/// Tries an elementwise operator on made-up gradients, with and without a scale. Its result must
/// follow the scale, or if it is a test such as isnan(), ignore it.
bool commutes_with_scale(const Operation& operation) {
  constexpr double kScale = 1024;
  const auto call = [&](double scale) {
    at::Tensor probe = at::tensor({-3.0, -1e-2, -1e-5, 1e-4, 0.4, 5.0}, c10::kDouble) * scale;
    torch::jit::Stack stack;
    for (const c10::IValue& argument : operation.arguments)
      stack.push_back(is_operand(argument) ? (probe = probe.roll(1)).clone() : argument);
    operation.op->callBoxed(stack);
    return stack[0].toTensor();
  };
  try {
    const at::Tensor plain = call(1);
    const at::Tensor scaled = call(kScale);
    return plain.is_floating_point() ? at::allclose(scaled / kScale, plain, 1e-3, 1e-7)
                                     : scaled.equal(plain);
  } catch (const c10::Error&) {
    // It needs another shape, as a clone() into channels-last does.
    return true;
  }
}

struct Leaks {
  bool is_scaled(const at::Tensor& tensor) const {
    return tensor.has_storage() && scaled.contains(tensor.storage().getWeakStorageImpl());
  }

  bool leaks(const Operation& operation) const {
    const auto is_other = [&](const c10::IValue& argument) {
      return is_operand(argument) && !is_scaled(argument.toTensor());
    };
    if (std::ranges::any_of(operation.arguments, is_other)) return false;
    return operation.name == "aten::_local_scalar_dense" ||
           (operation.op->hasTag(at::Tag::pointwise) && !commutes_with_scale(operation));
  }

  void see(const Operation& operation) {
    const auto* node = running_node();
    if (node == nullptr || operation.op == nullptr || !found.empty() || TrueGradients::in_hook())
      return;
    if (node->name().starts_with("torch::autograd::CppNode")) {
      bool has_gradient = false;
      for_each_tensor_in(operation.arguments, [&](const at::Tensor& given) {
        has_gradient = has_gradient || is_scaled(given);
      });
      const std::string_view name = operation.name;
      if (!has_gradient || name.ends_with("_like") || name.starts_with("aten::new_")) return;
      if (leaks(operation)) found = c10::str(node->name(), " applies ", name, " to a gradient");
    }
    // What LibTorch's own nodes hand on is a gradient.
    for_each_tensor_in(operation.results, [&](const at::Tensor& result) {
      const bool is_view = !operation.computes();
      if (!is_view && result.is_floating_point() && result.has_storage())
        scaled.insert(result.storage().getWeakStorageImpl());
    });
  }

  std::string& found;
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> scaled{};
};

}  // namespace

Scope look_for_scale_leaks(std::string& found) {
  return watch_operators(std::bind_front(&Leaks::see, Leaks{found}));
}

}  // namespace lockstep::detail
