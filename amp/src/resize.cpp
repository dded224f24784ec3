// Parameters that change their shape, together with all that is kept for them.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full_like.h>
#include <lockstep/amp/detail/resize.h>
#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <torch/csrc/autograd/function.h>

namespace lockstep::amp::detail {

using lockstep::detail::require;

Resize::Resize(const at::Tensor& parameter, const at::Tensor& keep, const at::Tensor& add,
               std::int64_t along)
    : dim(along < 0 ? along + parameter.dim() : along) {
  require(dim >= 0 && dim < parameter.dim(), "resize() was given dimension ", along,
          " of a parameter of shape ", parameter.sizes(), "; name one that it has");
  const std::int64_t length = parameter.size(dim);
  if (!keep.defined()) {
    kept = at::arange(length, at::dtype(c10::kLong));
  } else if (keep.scalar_type() == c10::kBool) {
    require(keep.dim() == 1 && keep.numel() == length, "resize() was given a mask of shape ",
            keep.sizes(), "; it must have shape [", length, "]");
    kept = keep.nonzero().squeeze(1);
  } else {
    require(
        keep.dim() == 1 && (keep.scalar_type() == c10::kLong || keep.scalar_type() == c10::kInt),
        "resize() was given ", keep.scalar_type(), ' ', keep.sizes(),
        " to keep; pass a 1-D tensor of Long indices, or a mask of Bool");
    require((keep >= 0).logical_and(keep < length).all().item<bool>(),
            "resize() was given an index that is out of range; they must be from 0 to ",
            length - 1);
    kept = keep;
  }
  kept = kept.to(parameter.device(), c10::kLong).contiguous();

  std::vector<std::int64_t> shape = parameter.sizes().vec();
  shape[dim] = add.defined() && add.dim() == parameter.dim() ? add.size(dim) : 0;
  require(!add.defined() || (add.sizes() == shape && (parameter.is_complex() || !add.is_complex())),
          "resize() cannot add a tensor of shape ", add.defined() ? add.sizes() : shape,
          " along dimension ", dim, " of a parameter of shape ", parameter.sizes(),
          "; all other sizes must be the same, and it may be complex only if that is");
  const auto dtype = parameter.is_floating_point()
                         ? c10::promoteTypes(parameter.scalar_type(), c10::kFloat)
                         : parameter.scalar_type();
  added = at::empty(shape, parameter.options().dtype(dtype));
  if (add.defined()) added.copy_(add.detach());
}

at::Tensor Resize::values(const at::Tensor& whole) const {
  return at::cat({whole.index_select(dim, kept), added.to(whole.scalar_type())}, dim);
}

at::Tensor Resize::moments(const at::Tensor& whole, double initial) const {
  return at::cat({whole.index_select(dim, kept), at::full_like(added, initial, whole.options())},
                 dim);
}

void check_resize(Workspace& work, Engine& engine, std::size_t index) {
  work.refresh();
  engine.prepare();
  const NamedTensor& parameter = work.parameters[index];
  if (parameter.optimizer < 0) return;
  torch::optim::Optimizer& optimizer = work.parameters.optimizers()[parameter.optimizer];
  for (const auto& [key, state] : optimizer.state()) {
    require(lockstep::detail::open_state(*state).has_value(),
            "resize() does not know the state of ", lockstep::detail::type_name(optimizer),
            "; clear its state() first, or replace the tensor and its state yourself");
  }
}

void resize(Workspace& work, Engine& engine, Peers& peers, std::size_t index, const Resize& how) {
  const c10::AutoGradMode no_grad(false);
  engine.moments.restore(peers, index);
  at::Tensor values;
  engine.weights.read(&peers, {index},
                      [&](std::size_t, const at::Tensor& whole) { values = how.values(whole); });
  if (auto* state =
          lockstep::detail::state_of(work.parameters.optimizers(), work.parameters[index])) {
    const NamedTensor& entry = work.parameters[index];
    const double initial =
        lockstep::detail::initial_moment(work.parameters.optimizers()[entry.optimizer]
                                             .get()
                                             .param_groups()[entry.groups[0]]
                                             .options());
    for (at::Tensor* moment : lockstep::detail::open_state(*state)
                                  .value_or(lockstep::detail::ParameterState{})
                                  .moments) {
      if (moment->defined()) *moment = how.moments(*moment, initial);
    }
  }
  reshape(work.parameters, index, values.sizes(),
          std::max(work.parameters[index].history, NamedTensor::History::resized));
  work.refresh();
  work.parameters.write(index, values);
  engine.prepare();
}

void reshape(Parameters& parameters, std::size_t index, c10::IntArrayRef shape,
             NamedTensor::History history) {
  const at::Tensor& tensor = parameters[index].tensor;
  const auto format = tensor.dim() == std::ssize(shape) ? tensor.suggest_memory_format()
                                                        : c10::MemoryFormat::Contiguous;
  tensor.set_data(at::empty(shape, tensor.options(), format).zero_());
  // A loss that the host still holds keeps this node alive, and it knows the old shape.
  torch::autograd::impl::set_grad_accumulator(
      tensor, lockstep::detail::libtorch::weaken(std::decay_t<decltype(tensor.grad_fn())>()));
  parameters.revise(index, history);
}

}  // namespace lockstep::amp::detail
