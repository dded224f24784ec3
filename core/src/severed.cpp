#include <lockstep/core/detail/severed.h>
#include <lockstep/core/detail/text.h>
#include <torch/csrc/autograd/custom_function.h>

namespace lockstep::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Severed : torch::autograd::Function<Severed> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& result,
                            const std::string& message, bool may_be_loss) {
    context->mark_dirty({result});
    context->saved_data["message"] = message;
    if (may_be_loss) context->saved_data["may_be_loss"] = true;
    return result;
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    require(context->saved_data.count("is_loss") > 0, context->saved_data["message"].toStringRef());
    return {gradients[0], {}, {}};
  }
};

}  // namespace

void sever(const at::Tensor& result, std::string message, bool may_be_loss) {
  Severed::apply(result, std::move(message), may_be_loss);
}

void admit_as_loss(const at::Tensor& loss) {
  const at::Tensor whole = loss.is_view() ? at::Tensor(loss._base()) : loss;
  auto* node = dynamic_cast<torch::autograd::CppNode<Severed>*>(whole.grad_fn().get());
  if (node != nullptr && node->ctx_.saved_data.count("may_be_loss") > 0)
    node->ctx_.saved_data["is_loss"] = true;
}

}  // namespace lockstep::detail
