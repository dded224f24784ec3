// How an operator runs in fp32. Note [Operators on weights] says when.

#include <lockstep/core/detail/operator_watch.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <span>
#include <unordered_map>

#include "casts/operators.h"

namespace lockstep::amp::detail {
namespace {

/// The precise values of all that one call's arguments view of their weights. Arguments that share
/// memory share it here too.
class MasterCopies {
 public:
  void include(const at::Tensor& tensor, bool written) {
    Master* master = Master::of(tensor);
    if (master == nullptr || tensor.numel() == 0) return;
    std::int64_t last = tensor.storage_offset();
    for (std::int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
    Run& run = runs_[master];
    run.first = std::min(run.first, tensor.storage_offset());
    run.end = std::max(run.end, last + 1);
    run.written = run.written || written;
  }

  /// Undefined for any other tensor.
  at::Tensor view_of(const at::Tensor& tensor) {
    Master* master = Master::of(tensor);
    if (master == nullptr || tensor.numel() == 0) return {};
    Run& run = runs_.at(master);
    if (!run.values.defined())
      run.values = master->read(run.first, run.end - run.first, run.written);
    return run.values.as_strided(tensor.sizes(), tensor.strides(),
                                 tensor.storage_offset() - run.first);
  }

  /// Null unless `tensor` is a view of one of these.
  const Master* source_of(const at::Tensor& tensor) const {
    for (const auto& [master, run] : runs_) {
      if (tensor.has_storage() && run.values.is_alias_of(tensor)) return master;
    }
    return nullptr;
  }

  void write_back() const {
    for (const auto& [master, run] : runs_) {
      if (!run.written) continue;
      ++master->writes;
      master->write(run.first, run.values);
    }
  }

 private:
  struct Run {
    std::int64_t first = std::numeric_limits<std::int64_t>::max();
    std::int64_t end = 0;
    bool written = false;
    at::Tensor values;
  };
  std::unordered_map<Master*, Run> runs_;
};

c10::IValue in_fp32(const c10::IValue& argument, MasterCopies& masters) {
  if (argument.isTensorList()) {
    c10::List<at::Tensor> list;
    for (const c10::IValue& item : argument.toListRef())
      list.push_back(in_fp32(item, masters).toTensor());
    return list;
  }
  if (!argument.isTensor() || !argument.toTensor().defined()) return argument;
  const at::Tensor& tensor = argument.toTensor();
  const at::Tensor values = masters.view_of(tensor);
  if (!values.defined()) {
    return is_half(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
  }
  const bool records = tensor.requires_grad() && c10::GradMode::is_enabled();
  return records ? with_gradient_to(tensor, values) : values.variable_data();
}

}  // namespace

void call_in_fp32(const c10::OperatorHandle& op, Arguments given, torch::jit::Stack& stack) {
  const auto& formals = op.schema().arguments();
  const auto writes = [&](std::size_t k) { return lockstep::detail::is_written_to(formals[k]); };
  // Threads may write to different parts of one weight, which their copies would undo.
  static std::mutex writing;
  const auto lock =
      op.schema().is_mutable() ? std::unique_lock(writing) : std::unique_lock<std::mutex>();
  MasterCopies masters;
  for (std::size_t k = 0; k < given.size(); ++k) {
    for_each_tensor(given[k], [&](const at::Tensor& own) { masters.include(own, writes(k)); });
  }
  std::vector<c10::IValue> copies;
  for (const c10::IValue& argument : given) copies.push_back(in_fp32(argument, masters));
  stack.insert(stack.end(), copies.begin(), copies.end());
  op.callBoxed(stack);

  for (std::size_t k = 0; k < given.size(); ++k) {
    if (!writes(k)) continue;
    std::vector<at::Tensor> results;
    for_each_tensor(copies[k], [&](const at::Tensor& tensor) { results.push_back(tensor); });
    auto result = results.begin();
    for_each_tensor(given[k], [&](const at::Tensor& own) {
      const at::Tensor& fresh = *result++;
      if (own.is_same(fresh)) return;
      if (own.sizes() != fresh.sizes()) own.resize_(fresh.sizes());
      // This is the write that autograd sees, and may refuse.
      (is_written(formals[k]) ? own : own.variable_data()).copy_(fresh);
      std::ranges::replace_if(
          stack.end() - std::ssize(op.schema().returns()), stack.end(),
          [&](const c10::IValue& out) { return out.isTensor() && out.toTensor().is_same(fresh); },
          c10::IValue(own));
    });
  }
  masters.write_back();
  for (c10::IValue& result : std::span(stack).last(op.schema().returns().size())) {
    const Master* source = result.isTensor() ? masters.source_of(result.toTensor()) : nullptr;
    if (source != nullptr) mark_false_view(result, *source);
  }
}

}  // namespace lockstep::amp::detail
