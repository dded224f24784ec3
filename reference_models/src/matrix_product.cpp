#include "matrix_product.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/Version.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>

#include "fused/launch.h"

// at::mm gives fp32 to MKL, which on AMD's AVX-512 processors runs at under half of oneDNN's speed.
// LibTorch reaches oneDNN's fp32 product only through the operators that torch.compile emits, so
// those are looked up by name, and at::mm serves wherever they are missing.
//
// A processor without instructions for a half type multiplies in it at a fifth of fp32's speed, or
// less. Widening the operands first gives the same result, since both ways sum in fp32.

namespace lockstep::reference_models::detail {
namespace {

// Below this many multiplications, oneDNN's cost for each call outweighs its speed.
constexpr int64_t kOneDnnFrom = int64_t{1} << 21;

#ifdef __x86_64__
bool is_intel() {
  return __builtin_cpu_is("intel");
}

bool is_emulated(at::ScalarType dtype) {
  return dtype == at::kHalf || (dtype == at::kBFloat16 && !__builtin_cpu_supports("avx512bf16"));
}
#else
bool is_intel() {
  return false;
}

bool is_emulated(at::ScalarType /*dtype*/) {
  return false;
}
#endif

const std::optional<c10::OperatorHandle>& onednn_linear() {
  static const auto handle =
      at::get_cpu_capability() == "AVX512" && !is_intel()
          ? c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""})
          : std::nullopt;
  return handle;
}

bool suits_onednn(const at::Tensor& left, const at::Tensor& right) {
  return left.is_cpu() && left.scalar_type() == at::kFloat &&
         left.numel() * right.size(1) >= kOneDnnFrom && at::globalContext().userEnabledMkldnn() &&
         onednn_linear().has_value();
}

/// `right` may be transposed at no cost; `left` is copied if it is.
at::Tensor onednn_product(const at::Tensor& left, const at::Tensor& right) {
  const bool dense = right.is_non_overlapping_and_dense();
  torch::jit::Stack stack{
      left.contiguous(),     (dense ? right : right.contiguous()).t(), /*bias*/ std::nullopt,
      /*activation*/ "none", c10::List<std::optional<at::Scalar>>(),   /*algorithm*/ ""};
  onednn_linear()->callBoxed(stack);
  return std::move(stack.front()).toTensor();
}

}  // namespace

at::Tensor matrix_product(const at::Tensor& left, const at::Tensor& right) {
  if (left.is_cpu() && is_emulated(left.scalar_type())) {
    return fused::convert(
        matrix_product(fused::convert(left, at::kFloat), fused::convert(right, at::kFloat)),
        left.scalar_type());
  }
  if (!suits_onednn(left, right)) return at::mm(left, right);
  // A large transposed weight on a short signal: transposing the two signals moves less.
  const bool swap =
      !left.is_contiguous() && left.numel() > right.numel() + left.size(0) * right.size(1);
  return swap ? onednn_product(right.t(), left.t()).t().contiguous() : onednn_product(left, right);
}

}  // namespace lockstep::reference_models::detail
