#include "capture/trace.h"

#include <lockstep/core/detail/text.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

// Streams are too slow for thousands of operators.
std::string list_numbers(c10::IntArrayRef numbers) {
  std::string text = "[";
  for (const std::int64_t number : numbers) {
    text.append(text.size() > 1 ? ", " : "").append(std::to_string(number));
  }
  return text + "]";
}

std::string name_address(const void* address) {
  return std::to_string(reinterpret_cast<std::uintptr_t>(address));
}

}  // namespace

Trace::Memory& Trace::memory_of(const at::Tensor& tensor, bool outside) {
  const c10::Storage& storage = tensor.storage();
  return memories_
      .try_emplace(storage.unsafeGetStorageImpl(),
                   Memory{storage.getWeakStorageImpl(), outside, storage.data()})
      .first->second;
}

bool Trace::is_from_device(const at::Tensor& tensor) const {
  const auto found = memories_.find(tensor.storage().unsafeGetStorageImpl());
  return found != memories_.end() && found->second.from_device;
}

std::string Trace::describe(const at::Tensor& tensor) {
  if (!tensor.defined()) return "none";
  // A launch takes these by value.
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      (tensor.is_cpu() && !device_.is_cpu() && tensor.dim() == 0 && !is_from_device(tensor))) {
    return describe(c10::IValue(tensor.item()));
  }
  std::string text = c10::toString(tensor.scalar_type()) + (' ' + list_numbers(tensor.sizes()));
  if (!tensor.has_storage()) return text;
  if (!tensor.is_contiguous()) text += " with strides " + list_numbers(tensor.strides());
  if (tensor.storage_offset() != 0) text += " at " + std::to_string(tensor.storage_offset());
  Memory& memory = memory_of(tensor, true);
  if (memory.outside) {
    return text + " from outside the body (storage " +
           name_address(tensor.storage().unsafeGetStorageImpl()) + ", data " +
           name_address(memory.data) + ")";
  }
  if (memory.number < 0) memory.number = ++numbered_;
  return text + " in the body's result " + std::to_string(memory.number);
}

std::string Trace::describe(const c10::IValue& value) {
  if (value.isTensor()) return describe(value.toTensor());
  if (value.isDouble()) return exact(value.toDouble());
  if (value.isInt()) return std::to_string(value.toInt());
  if (value.isNone()) return "none";
  if (!value.isList())
    return value.isGenerator() || value.isStorage() ? value.tagKind() : c10::str(value);
  std::string text = "[";
  for (const c10::IValue& item : value.toListRef()) {
    text.append(text.size() > 1 ? ", " : "").append(describe(item));
  }
  return text + "]";
}

void Trace::object(const std::string& obstacle) {
  if (obstacle_.empty()) obstacle_ = obstacle;
}

void Trace::check_devices(const Operation& operation) {
  const bool copies = operation.name == "aten::_to_copy" || operation.name == "aten::copy_";
  const auto check = [&](const at::Tensor& tensor) {
    const bool by_value = tensor.is_cpu() && tensor.dim() == 0 && !copies;
    if (tensor.device() == device_ || by_value || tensor.numel() == 0) return;
    object(c10::str(operation.name, " uses a tensor on ", tensor.device(), " rather than ", device_,
                    "; make or move that tensor outside the body, and pass it as an input"));
  };
  for_each_tensor_in(operation.arguments, check);
  for_each_tensor_in(operation.results, check);
}

void Trace::add(const Operation& operation) {
  if (operation.name == kCollective) {
    object("it makes a collective call, as SyncBatchNorm does; move that out of the body");
  }
  if (operation.reads_values()) {
    object(c10::str(operation.name, " reads a value from the device, as item() or a mask does; ",
                    "return the tensor from the body instead, or choose with where()"));
  }
  if (operation.op == nullptr) return;
  check_devices(operation);
  Line& line = lines_.emplace_back(Line{&operation.op->schema(), {}});
  for (const c10::IValue& argument : operation.arguments) {
    line.arguments.push_back(describe(argument));
  }
  pass_over(operation);
}

void Trace::pass_over(const Operation& operation) {
  for_each_tensor_in(operation.results, [&](const at::Tensor& result) {
    if (!result.has_storage()) return;
    bool is_new = true;
    bool from_device = false;
    for_each_tensor_in(operation.arguments, [&](const at::Tensor& given) {
      is_new = is_new && !result.is_alias_of(given);
      from_device = from_device || given.device() == device_;
    });
    if (is_new) memory_of(result, false).from_device = from_device;
  });
}

std::string Trace::change_since(const Trace& earlier) const {
  const auto name_at = [](const Trace& trace, std::size_t k) {
    return k < trace.lines_.size() ? c10::toString(trace.lines_[k].schema->operator_name())
                                   : "the end";
  };
  for (std::size_t k = 0; k < std::max(lines_.size(), earlier.lines_.size()); ++k) {
    if (k == std::min(lines_.size(), earlier.lines_.size()) ||
        lines_[k].schema != earlier.lines_[k].schema) {
      return c10::str("its operator ", k + 1, " was ", name_at(earlier, k), " and is now ",
                      name_at(*this, k));
    }
    const auto& own = lines_[k].arguments;
    const auto [now, then] = std::ranges::mismatch(own, earlier.lines_[k].arguments);
    if (now == own.end()) continue;
    return c10::str("argument '", lines_[k].schema->arguments()[now - own.begin()].name(),
                    "' of its operator ", k + 1, ", ", name_at(*this, k), ", was ", *then,
                    " and is now ", *now);
  }
  return {};
}

void Trace::close() {
  std::erase_if(memories_, [](const auto& entry) { return !entry.second.outside; });
}

bool Trace::is_intact() const {
  return std::ranges::all_of(memories_, [](const auto& entry) {
    const Memory& memory = entry.second;
    const auto storage = memory.storage.lock();
    return storage && storage->data() == memory.data;
  });
}

}  // namespace lockstep::detail
