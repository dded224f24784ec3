#include "casts/operators.h"

#include <lockstep/core/detail/libtorch.h>
#include <lockstep/training/detail/gradients/graph.h>
#include <torch/library.h>

#include <algorithm>
#include <span>

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::kMasterKey;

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

bool is_view(const c10::FunctionSchema& schema) {
  return schema.hasAnyAliasInfo() && !schema.is_mutable() &&
         schema.name() != "aten::view_as_complex";
}

/// Whether it is about a tensor's shape, memory or graph rather than its values.
bool leaves_values_alone(const c10::OperatorHandle& op) {
  static const Names flagged{"aten::requires_grad_", "aten::retain_grad", "aten::record_stream"};
  const c10::FunctionSchema& schema = op.schema();
  if (schema.is_mutable())
    return op.hasTag(at::Tag::inplace_view) || flagged.contains(schema.name());
  if (schema.hasAnyAliasInfo()) return is_view(schema);
  return !op.hasTag(at::Tag::data_dependent_output) &&
         std::ranges::none_of(schema.returns(), [](const c10::Argument& result) {
           return result.type()->kind() == c10::TypeKind::TensorType ||
                  result.type()->isSubtypeOf(*c10::ListType::ofTensors());
         });
}

/// A hook on a weight is no part of it, but the host's own code.
bool in_backward() {
  const auto* node = lockstep::detail::running_node();
  return node != nullptr && lockstep::detail::leaf_of(*node) == nullptr;
}

bool is_upkeep(const c10::OperatorHandle& op, const Operands& operands) {
  const std::string& name = op.schema().name();
  if ((operands.needs_gradient && c10::GradMode::is_enabled()) || operands.has_other_halves ||
      name.starts_with("aten::new_") || name == "aten::type_as") {
    return false;
  }
  // These are a model's first layer, whose input is not half.
  return !operands.has_others || !(name.starts_with("aten::embedding") ||
                                   op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU) ||
                                   op.hasKernelForDispatchKey(c10::DispatchKey::AutocastCUDA));
}

/// Whether its other tensors are all fp32 constants of the weight's shape, as in a distance from
/// earlier weights. The result is fp32 anyway, and would be all rounding error at first.
bool meets_fp32_twin(const c10::OperatorHandle& op, Arguments arguments, const Operands& operands) {
  if (!operands.has_others || operands.has_other_halves || passes_type_on(op.schema()))
    return false;
  std::optional<c10::IntArrayRef> shape;
  bool twins = true;
  for_each_tensor(arguments, [&](const at::Tensor& one) {
    if (one.unsafeGetTensorImpl()->is_wrapped_number()) return;
    twins =
        twins && one.sizes() == shape.value_or(one.sizes()) &&
        (Master::of(one) != nullptr || (one.scalar_type() == c10::kFloat && !one.requires_grad()));
    shape = one.sizes();
  });
  return twins;
}

void go_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kMasterKey),
                     stack);
}

/// For an operator that leaves_values_alone().
void pass_weight_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack, const Master& weight, bool outside) {
  const c10::FunctionSchema& schema = op.schema();
  const std::span arguments = std::span(*stack).last(schema.arguments().size());
  if (schema.name() == "aten::set_" && arguments.size() == 2 && arguments[1].isTensor()) {
    // As torch::load does. The next scan takes the new data in.
    const at::Tensor& source = arguments[1].toTensor();
    arguments[0].toTensor().set_data(
        source.to(c10::promoteTypes(source.scalar_type(), c10::kFloat)));
    return stack->pop_back();
  }
  const bool casts = schema.name() == "aten::to";
  // cpu() names the type that the weight has, and means no cast.
  if (outside && casts && schema.overload_name() == "dtype_layout" && !arguments[1].isNone() &&
      !arguments[2].isNone() && arguments[1].toScalarType() == weight.half.scalar_type()) {
    arguments[1] = c10::IValue();
  }
  if (casts) {
    const at::Tensor& self = arguments[0].toTensor();
    const bool is_upkeep = outside || !(self.requires_grad() && c10::GradMode::is_enabled());
    const bool would_be_self = is_upkeep && !arguments[arguments.size() - 2].toBool();
    // Any copy that it makes comes here by itself.
    go_on(op, keys, stack);
    if (would_be_self && stack->back().toTensor().device() == weight.half.device())
      mark_false_view(stack->back(), weight);
    return;
  }
  if (outside) return go_on(op, keys, stack);
  const c10::impl::ExcludeDispatchKeyGuard only_outermost(kMasterKey);
  go_on(op, keys, stack);
}

/// Whether a forward's or a backward's operator that only reads weights gets their masters.
bool reads_masters(const c10::OperatorHandle& op, Arguments arguments, const Operands& operands) {
  const bool casts_up = op.schema().name() == "aten::_to_copy" && !arguments[1].isNone() &&
                        !is_half(arguments[1].toScalarType());
  return casts_up ||
         ((is_upkeep(op, operands) || meets_fp32_twin(op, arguments, operands)) && !in_backward());
}

/// On a CPU these add up many gradients of a weight out of our sight, so they run wholly in fp32.
bool hides_a_sum(const std::string& name) {
  static const Names summing{"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu",
                             "aten::embedding_bag"};
  return summing.contains(name);
}

/// Has each operator on this fp32 result come here too. A custom autograd function may have saved
/// it, and may then mix it with half gradients.
void follow(const at::Tensor& result) {
  if (result.scalar_type() == c10::kFloat && result.has_storage() && !result.is_inference())
    result.set_data(with_master_key(result));
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = torch::jit::last(*stack, schema.arguments().size());
  const std::size_t below = stack->size() - arguments.size();
  const Operands operands(schema, arguments);
  const Master* weight = operands.weight();
  const auto device = operands.device.value_or(c10::kMeta);
  const bool known_device = device == c10::kCPU || device == c10::kCUDA;
  const bool autocasts = known_device && at::autocast::is_autocast_enabled(device);
  const bool in_forward =
      autocasts || is_in_half_scope() || (weight != nullptr && weight->unscoped);
  const bool outside = weight != nullptr && !in_forward && !in_backward();
  if (weight != nullptr && leaves_values_alone(op))
    return pass_weight_on(op, keys, stack, *weight, outside);

  const c10::impl::ExcludeDispatchKeyGuard only_outermost(kMasterKey);
  if (weight == nullptr && (!known_device || is_view(schema))) return go_on(op, keys, stack);

  const bool writes = !operands.written.empty();
  const bool records = weight != nullptr && operands.needs_gradient && c10::GradMode::is_enabled();
  if (writes) check_write(schema, arguments, operands, in_forward);
  if (!writes && outside && !records && operands.has_other_halves)
    check_factor(schema, arguments, operands);
  if (records && !writes)
    std::ranges::for_each(std::span(*stack).subspan(below), sum_reuses_in_fp32);
  std::optional<c10::impl::ExcludeDispatchKeyGuard> no_autocast;
  if (records && autocasts && device == c10::kCPU && hides_a_sum(schema.name()))
    no_autocast.emplace(c10::autocast_dispatch_keyset);
  const bool on_masters = weight != nullptr && (outside || writes || no_autocast ||
                                                reads_masters(op, arguments, operands));
  if (on_masters && !operands.read.empty() && schema.is_mutable())
    check_target(schema, arguments, operands);
  const bool all_fp32 = autocasts && at::autocast::get_autocast_dtype(device) == c10::kFloat;

  const c10::SmallVector<c10::IValue, 8> given(arguments.begin(), arguments.end());
  if (!on_masters && !(all_fp32 && !passes_type_on(schema)) && !fails_late(schema, given)) {
    try {
      if (records && look_up_with_fp32_sum(op, *stack)) return;
      return go_on(op, keys, stack);
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): fp32 may do, or throw it again
    }
  }
  stack->resize(below);
  call_in_fp32(op, given, *stack);
  if (on_masters && in_forward && !schema.is_mutable() && !c10::GradMode::is_enabled()) {
    for_each_tensor(Arguments(*stack).slice(below), follow);
  }
}

}  // namespace

at::Tensor with_master_key(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const c10::InferenceMode alike(tensor.is_inference());
  at::Tensor keyed = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(impl.storage()), impl.key_set().add(kMasterKey), impl.dtype());
  keyed.unsafeGetTensorImpl()->set_sizes_and_strides(impl.sizes(), impl.strides(),
                                                     impl.storage_offset());
  return keyed;
}

void watch_weights() {
  static const auto libraries = [] {
    auto all = MAKE_TORCH_LIBRARY_IMPL(_, DeferredInit);
    all.fallback(torch::CppFunction::makeFromBoxedFunction<&route>());
    // Half of a model's operators are views, which pass the key on by themselves.
    auto views = MAKE_TORCH_LIBRARY_IMPL(aten, DeferredInit);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (op && name.name.starts_with("aten::") && is_view(op->schema()) &&
          !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        views.impl(c10::toString(name).c_str(), torch::CppFunction::makeFallthrough());
      }
    }
    return std::pair(std::move(all), std::move(views));
  }();
}

bool is_in_half_scope() {
  return c10::impl::tls_is_dispatch_key_included(kMasterKey);
}

void set_in_half_scope(bool on) {
  if (on) watch_weights();
  c10::impl::tls_set_dispatch_key_included(kMasterKey, on);
}

}  // namespace lockstep::amp::detail
