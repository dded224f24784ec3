#include "capture/observation.h"

#include <lockstep/training/detail/gradients/backward_passes.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

namespace lockstep::detail {

Scope Observation::watch_forward() {
  return watch_operators([this](const Operation& operation) { see(operation, true); });
}

void Observation::run_backward(const at::Tensor& root, const at::Tensor& loss) {
  // The body's part starts when the gradient reaches its loss, and ends with autograd's last node.
  bool begun = false;
  const unsigned hook = loss.register_hook([&](const at::Tensor&) { begun = true; });
  const Scope unhook([&] { loss.remove_hook(hook); });
  const Scope watch = watch_operators([&](const Operation& operation) {
    see(operation, begun && torch::autograd::get_current_node() != nullptr);
  });
  root.backward();
}

void Observation::see(const Operation& operation, bool in_body) {
  const auto node = torch::autograd::get_current_node();
  auto* accumulator = dynamic_cast<torch::autograd::AccumulateGrad*>(node.get());
  if (accumulator == nullptr) return in_body ? trace.add(operation) : trace.pass_over(operation);

  // What happens to a leaf's gradient is the plugin's business, and depends on what it holds.
  trace.pass_over(operation);
  leaves_.emplace_back(accumulator->variable.getIntrusivePtr());
  // A node runs on the stream that it was made on, and the default one cannot be recorded.
  if (const auto stream = accumulator->stream();
      stream && stream->device().is_cuda() && stream->id() == 0) {
    trace.object(
        "an autograd graph from before its first call is still alive; drop earlier losses, and "
        "tensors that a module has cached with their history");
  }
}

std::string Observation::find_stray_leaf(const Parameters& parameters, const Layout& layout) const {
  std::unordered_set<const c10::TensorImpl*> own;
  for (const std::size_t i : layout.managed())
    own.insert(parameters[i].tensor.unsafeGetTensorImpl());
  for (const auto& weak : leaves_) {
    const auto leaf = weak.lock();
    if (!leaf || own.contains(leaf.get()) || !leaf->grad().defined()) continue;
    // Another plugin's has only a witness. See Note [Visits].
    if (BackwardPasses::is_hooked(at::Tensor(leaf))) continue;
    return c10::str("its backward reaches a tensor of shape ", leaf->sizes(),
                    " that has a gradient and that this plugin does not train; add it to an "
                    "optimizer or freeze it, or if another plugin trains it, step that one first");
  }
  return {};
}

}  // namespace lockstep::detail
