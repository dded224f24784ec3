#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/gradients/visit.h>

namespace lockstep::detail {

void Visit::leave_witness(const at::Tensor& parameter) {
  if (witness_.defined() || parameter.grad().defined()) return;
  witness_ = at::empty_strided(parameter.sizes(), parameter.strides(), parameter.options()).zero_();
  version_ = version_of(witness_);
  parameter_ = parameter;
  parameter.mutable_grad() = witness_;
}

void Visit::lift_witness() {
  if (!witness_.defined()) return;
  at::Tensor& grad = parameter_.mutable_grad();
  open_ = open_ && grad.is_same(witness_) && version_of(grad) == version_;
  if (grad.is_same(witness_)) grad.reset();
  witness_.reset();
  parameter_.reset();
}

}  // namespace lockstep::detail
