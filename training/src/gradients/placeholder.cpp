#include "gradients/placeholder.h"

#include <c10/core/InferenceMode.h>
#include <lockstep/core/detail/operator_watch.h>
#include <lockstep/core/detail/text.h>
#include <torch/library.h>

#include "step/step_errors.h"

namespace lockstep::detail {
namespace {

/// It lies above autograd, and LibTorch keeps it for its own tests.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

/// What the storage owns, so that data() shares it.
struct Facts {
  std::string name;
  bool zeroed = false;
};

void delete_facts(void* facts) {
  delete static_cast<Facts*>(facts);
}

Facts& facts_of(const at::Tensor& tensor) {
  return *tensor.storage().data_ptr().cast_context<Facts>(&delete_facts);
}

/// The three that pass return their argument, which is on the stack already.
void refuse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const bool passes = name == "aten::zero_" || name == "aten::detach" || name == "aten::detach_";
  const std::size_t count = op.schema().arguments().size();
  for_each_tensor_in(std::span(*stack).last(count), [&](const at::Tensor& given) {
    if (!is_placeholder(given)) return;
    Facts& facts = facts_of(given);
    require(passes, name, " of the gradient of '", facts.name, "'", kNeedsWholeGradients);
    facts.zeroed = facts.zeroed || name == "aten::zero_";
  });
}

}  // namespace

at::Tensor placeholder(const std::string& name, const at::Tensor& like) {
  static const auto fallback = [] {
    auto library = MAKE_TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper);
    library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse>());
    return library;
  }();
  const c10::InferenceMode ordinary(false);
  c10::Storage storage({}, 0, {nullptr, new Facts{name}, &delete_facts, like.device()});
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(like.options().computeDispatchKey()).add(kKey),
      like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  return tensor;
}

bool is_placeholder(const at::Tensor& tensor) {
  return tensor.key_set().has(kKey);
}

bool take_zeroing(const at::Tensor& placeholder) {
  return std::exchange(facts_of(placeholder).zeroed, false);
}

}  // namespace lockstep::detail
