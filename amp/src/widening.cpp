#include "widening.h"

#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/tensors.h>
#include <torch/library.h>

#include <algorithm>
#include <unordered_set>

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::is_half;
using Arguments = c10::ArrayRef<c10::IValue>;

// A key that lies above autocast and autograd, and that only Python's torchdistx uses.
constexpr auto kKey = c10::DispatchKey::DeferredInit;

template <typename Visit>
void for_each_tensor(Arguments arguments, const Visit& visit) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList()) for_each_tensor(argument.toListRef(), visit);
    if (argument.isTensor() && argument.toTensor().defined()) visit(argument.toTensor());
  }
}

c10::IValue widened(const c10::IValue& argument) {
  if (argument.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : argument.toListRef()) list.push_back(widened(item).toTensor());
    return list;
  }
  if (!argument.isTensor()) return argument;
  const at::Tensor& tensor = argument.toTensor();
  return tensor.defined() && is_half(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
}

/// Whether its result is meant to have its argument's type or memory.
bool passes_type_on(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  return schema.hasAnyAliasInfo() || name.ends_with("_like") || name.starts_with("aten::new_") ||
         name == "aten::clone" || name == "aten::type_as" || name == "aten::_to_copy" ||
         name == "aten::result_type" || name.starts_with("aten::is_");
}

/// Whether trying it in half would do harm. It would return garbage, throw only in its backward,
/// make a complex half, or throw with a part of its list written.
bool fails_late(const c10::FunctionSchema& schema, Arguments arguments) {
  static const std::unordered_set<std::string_view> always{
      "aten::matrix_exp", "aten::linalg_matrix_exp", "aten::special_i1", "aten::complex",
      "aten::view_as_complex"};
  const std::string& name = schema.name();
  if (always.contains(name)) return true;
  if (name != "aten::addr" && !name.starts_with("aten::_fake_quantize_learnable") &&
      !name.starts_with("aten::_foreach_")) {
    return false;
  }
  bool mixed = false;
  for_each_tensor(
      arguments, [&](const at::Tensor& one) { mixed = mixed || one.scalar_type() == c10::kFloat; });
  return mixed;
}

void call_widened(const c10::OperatorHandle& op, Arguments given, torch::jit::Stack& stack) {
  std::vector<c10::IValue> wide;
  std::ranges::transform(given, std::back_inserter(wide), widened);
  stack.insert(stack.end(), wide.begin(), wide.end());
  op.callBoxed(stack);
  const auto& schema = op.schema();
  for (std::size_t k = 0; k < given.size(); ++k) {
    const c10::Argument& formal = schema.arguments()[k];
    // The norms write to their statistics without saying so.
    const bool written = (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
                         formal.name().starts_with("running_");
    if (!written) continue;
    std::vector<at::Tensor> results;
    for_each_tensor(wide[k], [&](const at::Tensor& tensor) { results.push_back(tensor); });
    auto result = results.begin();
    for_each_tensor(given[k], [&](const at::Tensor& own) {
      const at::Tensor& fresh = *result++;
      if (own.is_same(fresh)) return;
      if (own.sizes() != fresh.sizes()) own.resize_(fresh.sizes());
      (formal.alias_info() != nullptr ? own : own.variable_data()).copy_(fresh);
      std::ranges::replace_if(
          stack.end() - std::ssize(schema.returns()), stack.end(),
          [&](const c10::IValue& out) { return out.isTensor() && out.toTensor().is_same(fresh); },
          c10::IValue(own));
    });
  }
}

/// The operator, with its arguments' types and devices.
std::uint64_t signature(const c10::OperatorHandle& op, Arguments arguments) {
  lockstep::detail::Hash hash;
  hash.add(reinterpret_cast<std::uintptr_t>(&op.schema()));
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    hash.add(2 * static_cast<std::uint64_t>(tensor.scalar_type()) + (tensor.is_cpu() ? 1 : 0));
  });
  return hash.value();
}

void widen_if_needed(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  // Each exception would cost as much as many operators.
  thread_local std::unordered_set<std::uint64_t> refused;
  const c10::impl::ExcludeDispatchKeyGuard only_outermost(kKey);
  const auto call = [&] {
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  };
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  std::optional<c10::DeviceType> device;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_half(tensor.scalar_type())) device = tensor.device().type();
  });
  if (device != c10::kCPU && device != c10::kCUDA) return call();

  const c10::SmallVector<c10::IValue, 8> given(arguments.begin(), arguments.end());
  const std::size_t below = stack->size() - given.size();
  const bool in_fp32 = at::autocast::is_autocast_enabled(device.value_or(c10::kCPU)) &&
                       at::autocast::get_autocast_dtype(device.value_or(c10::kCPU)) == c10::kFloat;
  const bool at_once = (in_fp32 && !passes_type_on(op.schema())) ||
                       fails_late(op.schema(), given) ||
                       (!refused.empty() && refused.contains(signature(op, given)));
  if (!at_once) {
    try {
      return call();
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      // A view of a copy would be no view.
      if (op.schema().hasAnyAliasInfo() && !op.schema().is_mutable()) throw;
    }
  }
  stack->resize(below);
  call_widened(op, given, *stack);
  if (!at_once) refused.insert(signature(op, given));
}

}  // namespace

bool is_widening() {
  return c10::impl::tls_is_dispatch_key_included(kKey);
}

void set_widening(bool on) {
  if (on) {
    static const auto fallback = [] {
      auto library = MAKE_TORCH_LIBRARY_IMPL(_, DeferredInit);
      library.fallback(torch::CppFunction::makeFromBoxedFunction<&widen_if_needed>());
      return library;
    }();
  }
  c10::impl::tls_set_dispatch_key_included(kKey, on);
}

}  // namespace lockstep::amp::detail
