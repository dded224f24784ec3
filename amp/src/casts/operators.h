#pragma once

// Note [Operators on weights]
//
// One fallback in LibTorch's dispatcher sees each operator on a weight that has a master, and each
// operator in a precision scope at O2. It decides which of them run in fp32, on the masters:
//
//  - Any write to a weight does, and is then rounded into the half values.
//  - Outside forwards and backwards, any read does.
//  - In a forward, a cast to a wider type does. So does arithmetic that records no gradient and has
//    no half activation in it, since that is the host's upkeep, as when a teacher follows a
//    student; and arithmetic between a weight and an fp32 constant of its shape.
//  - Under autocast to fp32, anything but a view or a copy does.
//  - The rest try in half. Autocast has lists of operators and leaves the others alone, of which
//    many refuse: mv() a half matrix beside an fp32 vector, or slogdet() any half matrix. No list
//    of those would hold for every device and version, so one that throws is called again in fp32.

#include <ATen/core/dispatch/Dispatcher.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/model/deferred.h>
#include <lockstep/training/detail/model/master.h>

#include <unordered_set>

namespace lockstep::amp::detail {

/// Registers the fallback, once.
void watch_weights();

/// For this thread, and for the work that it starts through LibTorch.
bool is_in_half_scope();
void set_in_half_scope(bool on);

using lockstep::detail::is_half;
using lockstep::detail::Master;
using Names = std::unordered_set<std::string_view>;
using Arguments = c10::ArrayRef<c10::IValue>;

template <typename Visit>
void for_each_tensor(Arguments arguments, const Visit& visit) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList()) for_each_tensor(argument.toListRef(), visit);
    if (argument.isTensor() && argument.toTensor().defined()) visit(argument.toTensor());
  }
}

inline bool is_written(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

/// An alias of `tensor` on which each operator comes to the fallback.
at::Tensor with_master_key(const at::Tensor& tensor);

/// For a result that would be the weight itself in fp32, and is a copy of its master here. A write
/// to it may be meant for either, so the second call then throws UsageError.
void mark_false_view(c10::IValue& result, const Master& of);
void refuse_if_false_view(const at::Tensor& written);

/// What an operator is given.
struct Operands {
  Operands(const c10::FunctionSchema& schema, Arguments arguments) {
    for (std::size_t k = 0; k < arguments.size(); ++k) {
      for_each_tensor(arguments[k], [&](const at::Tensor& tensor) {
        Master* master = Master::of(tensor);
        const bool half = is_half(tensor.scalar_type());
        if (half) device = tensor.device().type();
        needs_gradient = needs_gradient || tensor.requires_grad();
        if (master != nullptr) {
          (is_written(schema.arguments()[k]) ? written : read).push_back(master);
        } else if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          lockstep::detail::make_if_deferred(tensor);
          if (is_written(schema.arguments()[k])) refuse_if_false_view(tensor);
          has_others = true;
          has_other_halves = has_other_halves || half;
        }
      });
    }
  }
  const Master* weight() const {
    return !written.empty() ? written[0] : !read.empty() ? read[0] : nullptr;
  }

  c10::SmallVector<Master*, 4> read, written;
  /// Of a half tensor, if there is one.
  std::optional<c10::DeviceType> device;
  /// Tensors that are no weights.
  bool has_others = false;
  bool has_other_halves = false;
  bool needs_gradient = false;
};

/// Throws UsageError if the write to a weight would come from half values, or from a shard's.
void check_write(const c10::FunctionSchema& schema, Arguments arguments, const Operands& operands,
                 bool in_forward);
/// Throws UsageError if the host's upkeep of a weight has a half factor, which is 1 for 0.999.
void check_factor(const c10::FunctionSchema& schema, Arguments arguments, const Operands& operands);
/// For an operator that writes to another tensor. Throws UsageError if that takes weights into a
/// half tensor, or takes in the rounded values of sharded ones.
void check_target(const c10::FunctionSchema& schema, Arguments arguments, const Operands& operands);

/// A view of `values`, whose gradient goes to `source`.
at::Tensor with_gradient_to(const at::Tensor& source, const at::Tensor& values);
/// These two are for an operator that records a weight's gradient. The first may replace an
/// argument by a view of it. The second calls a lookup, or returns false for any other operator.
void sum_reuses_in_fp32(c10::IValue& argument);
bool look_up_with_fp32_sum(const c10::OperatorHandle& op, torch::jit::Stack& stack);

/// Calls `op` with masters in place of weights and fp32 copies in place of other half tensors, and
/// passes on what it writes to those. Leaves its results on `stack`.
void call_in_fp32(const c10::OperatorHandle& op, Arguments given, torch::jit::Stack& stack);

}  // namespace lockstep::amp::detail
