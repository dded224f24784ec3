#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace lockstep::detail {

/// For the result of a collective call that carries no gradient. From now on, a backward that
/// reaches `result` throws UsageError with that message. It is neither a leaf nor a view.
void sever(const at::Tensor& result, std::string message, bool may_be_loss = false);

/// A loss that was reduced in place, as for a log, still has this rank's own gradient.
void admit_as_loss(const at::Tensor& loss);

}  // namespace lockstep::detail
