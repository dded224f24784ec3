#include "recompute/footprint.h"

#include <ATen/Context.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>

#include <algorithm>
#include <bit>

namespace lockstep::detail {
namespace {

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

/// All of an argument but a tensor's values and place.
void add_to(Hash& hash, const c10::IValue& value) {
  if (value.isInt()) hash.add(value.toInt());
  if (value.isBool()) hash.add(value.toBool());
  if (value.isDouble()) hash.add(std::bit_cast<std::uint64_t>(value.toDouble()));
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_to(hash, item);
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_nested()) return;
  const at::Tensor& tensor = value.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add_to(hash, tensor.item());
  hash.add(static_cast<int>(tensor.scalar_type())).add(hash_all(tensor.sizes()));
}

bool has_dropout_in_cudnn(const Operation& operation) {
  const auto given = [&](const char* name) {
    return operation.arguments[operation.op->schema().argumentIndexWithName(name).value_or(0)];
  };
  return operation.name == "aten::_cudnn_rnn" && given("train").toBool() &&
         given("dropout").toDouble() > 0;
}

}  // namespace

Footprint::Footprint(const std::vector<at::Tensor>& inputs, const Footprint* first)
    : first_(first) {
  for (const at::Tensor& input : inputs) {
    if (!input.defined() || !input.has_storage()) continue;
    memories_.try_emplace(input.storage().getWeakStorageImpl(),
                          Memory{Role::input, Version(input), c10::DimVector(input.sizes())});
  }
  // At once, since a rank switches to its own stream before a watch sees its dropout.
  note(at::globalContext().defaultGenerator(c10::kCPU));
}

void Footprint::run(const std::function<void()>& body) {
  {
    const Scope watch = watch_operators(std::bind_front(&Footprint::see, this),
                                        std::bind_front(&Footprint::foresee, this));
    body();
  }
  require(!communicates_,
          "a recomputed body made a collective call, as SyncBatchNorm does, which the other ranks "
          "would not repeat with it; keep that call outside recompute()");
  require(first_ == nullptr || essential_ == first_->essential_,
          "a recomputed body ran other operators the second time", kRepeatRemedy);
  const c10::impl::ExcludeDispatchKeyGuard unseen(kWatchKey);
  std::erase_if(generators_, [](const auto& one) { return state_of(one.first).equal(one.second); });
  std::erase_if(memories_, [](const auto& entry) {
    return entry.second.role == Role::made && entry.first.expired();
  });
}

void Footprint::note(const at::Generator& generator) {
  const auto is_it = [&](const auto& known) { return known.first == generator; };
  if (first_ == nullptr && std::ranges::none_of(generators_, is_it))
    generators_.emplace_back(generator, state_of(generator));
}

void Footprint::read(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  const c10::Storage& storage = tensor.storage();
  const Key key = storage.getWeakStorageImpl();
  if (memories_.contains(key)) return;
  const bool may_be_own =
      !tensor.requires_grad() && !tensor.key_set().has(kMasterKey) &&
      (storage.allocator() == nullptr || (tensor.is_cpu() && tensor.dim() == 0));
  const Memory memory{Role::read, Version(tensor), c10::DimVector(tensor.sizes()), may_be_own};
  if (first_ != nullptr) first_->require_known(key, memory);
  memories_.emplace(key, memory);
}

/// A later run reads this. It may be what the first one has left in a cache.
void Footprint::require_known(const Key& key, const Memory& memory) const {
  const auto found = memories_.find(key);
  const auto is_gone = [](const auto& entry) {
    return entry.second.role == Role::read && entry.first.expired();
  };
  const bool replaces = found != memories_.end() && found->second.role == Role::made &&
                        std::ranges::any_of(memories_, is_gone);
  require(found == memories_.end() ? memory.may_be_own : !replaces,
          "a recomputed body used another tensor of shape ", c10::IntArrayRef(memory.shape),
          " the second time", kRepeatRemedy);
}

void Footprint::write(const at::Tensor& tensor, std::string_view by) {
  if (!tensor.has_storage()) return;
  Role& role = memories_.at(tensor.storage().getWeakStorageImpl()).role;
  if (role == Role::made) return;
  const bool in_graph =
      tensor.requires_grad() && (!tensor.is_leaf() || c10::GradMode::is_enabled());
  require(role != Role::input && !in_graph && !tensor.key_set().has(kMasterKey),
          "a recomputed body wrote to its input or to a weight, with ", by,
          "; use the operator that is not in place, or keep it outside recompute()");
  role = Role::written;
  if (first_ == nullptr) writes_.emplace_back(tensor.tensor_data(), tensor.tensor_data().clone());
}

bool Footprint::has_written(const at::Tensor& tensor) const {
  const auto found = tensor.has_storage() ? memories_.find(tensor.storage().getWeakStorageImpl())
                                          : memories_.end();
  return found != memories_.end() && found->second.role == Role::written;
}

void Footprint::foresee(const Operation& operation) {
  require(!has_dropout_in_cudnn(operation),
          "a recomputed body has a recurrent layer with dropout, whose masks cuDNN cannot draw "
          "again; use single layers with Dropout between them, or keep it outside recompute()");
  const auto note_device = [&](c10::Device device) {
    if (device.is_cuda()) note(at::globalContext().defaultGenerator(device));
  };
  for (std::size_t k = 0; k < operation.arguments.size(); ++k) {
    const c10::IValue& argument = operation.arguments[k];
    if (argument.isGenerator()) note(argument.toGenerator());
    if (argument.isDevice()) note_device(argument.toDevice());
    for_each_tensor_in({&argument, 1}, [&](const at::Tensor& tensor) {
      note_device(tensor.device());
      read(tensor);
      if (is_written_to(operation.op->schema().arguments()[k])) write(tensor, operation.name);
    });
  }
}

void Footprint::see(const Operation& operation) {
  communicates_ = communicates_ || operation.name == kCollective;
  for_each_tensor_in(operation.results, [&](const at::Tensor& result) {
    if (result.has_storage())
      memories_.try_emplace(result.storage().getWeakStorageImpl(), Memory{Role::made});
  });
  // A half weight that has been used often gets views and zeros for an fp32 sum.
  if (operation.op == nullptr || !operation.computes() || operation.name == "aten::zeros") return;
  Hash hash;
  hash.add(reinterpret_cast<std::uintptr_t>(&operation.op->schema()));
  for (const c10::IValue& argument : operation.arguments) add_to(hash, argument);
  require(first_ == nullptr || first_->operators_.contains(hash.value()), "a recomputed body ran ",
          operation.name, " only the second time, or with other arguments", kRepeatRemedy);
  operators_.insert(hash.value());

  bool is_essential = operation.op->hasTag(at::Tag::nondeterministic_seeded);
  for_each_tensor_in(operation.arguments, [&](const at::Tensor& given) {
    is_essential = is_essential || (given.requires_grad() && c10::GradMode::is_enabled());
  });
  if (is_essential) essential_ += hash.value();
}

Scope Footprint::rewind() const {
  for (const auto& [key, memory] : memories_) {
    const bool is_gone = memory.role == Role::read && key.expired() && !memory.may_be_own;
    require(!is_gone && (memory.role == Role::written || !memory.version.has_changed()),
            "a recomputed body has read a tensor of shape ", c10::IntArrayRef(memory.shape),
            is_gone ? " that is gone" : " that has been written to since", kRepeatRemedy);
  }
  const c10::impl::ExcludeDispatchKeyGuard unseen(kWatchKey);
  auto writes = writes_;
  auto generators = generators_;
  std::vector<Version> versions;
  for (auto& [target, values] : writes) {
    versions.emplace_back(target);
    values = target.clone();
  }
  for (auto& [generator, state] : generators) state = state_of(generator);
  const auto put = [](const decltype(writes)& tensors, const decltype(generators)& states) {
    const c10::impl::ExcludeDispatchKeyGuard still_unseen(kWatchKey);
    for (auto one = tensors.rbegin(); one != tensors.rend(); ++one) one->first.copy_(one->second);
    for (const auto& [generator, state] : states) set_state(generator, state);
  };
  Scope forward([=]() mutable {
    put(writes, generators);
    for (Version& version : versions) version.restore();
  });
  put(writes_, generators_);
  return forward;
}

}  // namespace lockstep::detail
