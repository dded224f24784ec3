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

/// Undefined for a tensor of a kind that has none.
at::Tensor memory_of(const at::Tensor& tensor) {
  if (tensor.has_storage()) return tensor;
  const c10::impl::ExcludeDispatchKeyGuard unseen(kWatchKey);
  if (tensor.is_sparse()) return tensor.tensor_data()._values();
  return tensor.is_sparse_csr() ? tensor.tensor_data().values() : at::Tensor();
}

/// Of so many words from across memory that the host can read without a wait, or of all of them.
std::uint64_t hash_words(const c10::StorageImpl& storage, std::size_t most) {
  if (!storage.device().is_cpu() || storage.data() == nullptr) return 0;
  const std::string_view bytes(static_cast<const char*>(storage.data()), storage.nbytes());
  if (bytes.size() <= 8 * most) return Hash().add(bytes).value();
  Hash hash;
  for (std::size_t k = 0; k < most; ++k)
    hash.add(bytes.substr((bytes.size() - 8) * k / (most - 1), 8));
  return hash.value();
}

constexpr std::size_t kSampleWords = 32;

bool has_dropout_in_cudnn(const Operation& operation) {
  const auto given = [&](const char* name) {
    return operation.arguments[operation.op->schema().argumentIndexWithName(name).value_or(0)];
  };
  return operation.name == "aten::_cudnn_rnn" && given("train").toBool() &&
         given("dropout").toDouble() > 0;
}

}  // namespace

std::uint64_t hash_place(const at::Tensor& tensor) {
  if (tensor.is_nested()) return 0;
  Hash hash;
  hash.add(static_cast<int>(tensor.scalar_type())).add(hash_all(tensor.sizes()));
  if (tensor.has_storage()) hash.add(tensor.storage_offset()).add(hash_all(tensor.strides()));
  return hash.value();
}

Footprint::Footprint(const std::vector<at::Tensor>& inputs, const Footprint* first)
    : first_(first) {
  for (const at::Tensor& input : inputs) {
    const at::Tensor memory = input.defined() ? memory_of(input) : input;
    if (!memory.defined()) continue;
    const c10::Storage& storage = memory.storage();
    memories_.try_emplace(storage.getWeakStorageImpl(),
                          Memory{Role::input, Version(input),
                                 hash_words(*storage.unsafeGetStorageImpl(), kSampleWords),
                                 c10::DimVector(input.sizes()),
                                 static_cast<std::uint64_t>(&input - inputs.data()) + 1});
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
  std::erase_if(memories_,
                [](const auto& entry) { return entry.second.is_made() && entry.first.expired(); });
}

void Footprint::note(const at::Generator& generator) {
  const auto is_it = [&](const auto& known) { return known.first == generator; };
  if (first_ == nullptr && std::ranges::none_of(generators_, is_it))
    generators_.emplace_back(generator, state_of(generator));
}

void Footprint::read(const at::Tensor& tensor) {
  const at::Tensor dense = memory_of(tensor);
  if (!dense.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  const c10::Storage& storage = dense.storage();
  const Key key = storage.getWeakStorageImpl();
  if (memories_.contains(key)) return;
  const bool may_be_own = !tensor.requires_grad() && !tensor.key_set().has(kMasterKey) &&
                          tensor.is_cpu() && (storage.allocator() == nullptr || tensor.dim() == 0);
  Memory memory{Role::read,
                Version(tensor),
                hash_words(*storage.unsafeGetStorageImpl(), kSampleWords),
                c10::DimVector(tensor.sizes()),
                may_be_own ? 0 : reinterpret_cast<std::uintptr_t>(storage.unsafeGetStorageImpl()),
                may_be_own};
  if (first_ != nullptr && first_->memories_.contains(key)) {
    const Memory& known = first_->memories_.at(key);
    memory.identity = known.identity;
    memory.may_be_own = known.may_be_own || known.role == Role::blank;
  }
  if (first_ != nullptr) first_->require_known(key, memory);
  memories_.emplace(key, memory);
}

/// A later run reads this. It may be what the first one has left in a cache.
void Footprint::require_known(const Key& key, const Memory& memory) const {
  const auto found = memories_.find(key);
  const auto is_gone = [](const auto& entry) {
    return entry.second.role == Role::read && entry.first.expired();
  };
  const bool replaces = found != memories_.end() && found->second.is_made() &&
                        std::ranges::any_of(memories_, is_gone);
  require(found == memories_.end() ? memory.may_be_own : !replaces,
          "a recomputed body used another tensor of shape ", c10::IntArrayRef(memory.shape),
          " the second time", kRepeatRemedy);
}

void Footprint::write(const at::Tensor& tensor, std::string_view by) {
  if (!tensor.has_storage()) return;
  Role& role = memories_.at(tensor.storage().getWeakStorageImpl()).role;
  if (role == Role::blank) role = Role::made;
  if (role == Role::made) return;
  const bool in_graph =
      tensor.requires_grad() && (!tensor.is_leaf() || c10::GradMode::is_enabled());
  require(
      role != Role::input && !in_graph && !tensor.key_set().has(kMasterKey),
      "a recomputed body wrote to its input, to a half weight or to another tensor of the graph, "
      "of shape ",
      tensor.sizes(), ", with ", by,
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

/// All of an argument but the values that the run has computed.
void Footprint::add_to(Hash& hash, const c10::IValue& value, bool reads_values) const {
  if (value.isInt()) hash.add(value.toInt());
  if (value.isBool()) hash.add(value.toBool());
  if (value.isDouble()) hash.add(std::bit_cast<std::uint64_t>(value.toDouble()));
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_to(hash, item, reads_values);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const at::Tensor& tensor = value.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add_to(hash, tensor.item(), false);
  hash.add(hash_place(tensor));
  const at::Tensor dense = memory_of(tensor);
  if (!dense.defined()) return;
  const Memory& memory = memories_.at(dense.storage().getWeakStorageImpl());
  hash.add(memory.identity);
  // The host has put its values there by itself.
  constexpr std::size_t kMostWords = 1 << 12;
  if (reads_values && (memory.may_be_own || memory.role == Role::blank))
    hash.add(hash_words(*dense.storage().unsafeGetStorageImpl(), kMostWords));
}

void Footprint::see(const Operation& operation) {
  communicates_ = communicates_ || operation.name == kCollective;
  for_each_tensor_in(operation.results, [&](const at::Tensor& result) {
    // A custom function's own kernels may leave a part unwritten.
    const bool is_blank = operation.name == "aten::empty" && c10::GradMode::is_enabled();
    if (const at::Tensor dense = memory_of(result); dense.defined())
      memories_.try_emplace(dense.storage().getWeakStorageImpl(),
                            Memory{is_blank ? Role::blank : Role::made});
  });
  // A half weight that has been used often gets views and zeros for an fp32 sum.
  if (operation.op == nullptr || !operation.computes() || operation.name == "aten::zeros") return;
  Hash hash;
  hash.add(reinterpret_cast<std::uintptr_t>(&operation.op->schema()));
  const bool reads_values =
      !operation.name.ends_with("_like") && !operation.name.starts_with("aten::new_");
  for (const c10::IValue& argument : operation.arguments) add_to(hash, argument, reads_values);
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
    const auto storage =
        memory.role == Role::read || memory.role == Role::input ? key.lock() : nullptr;
    const bool has_changed =
        storage &&
        (memory.version.has_changed() ||
         (storage->allocator() != nullptr && hash_words(*storage, kSampleWords) != memory.sample));
    require(!is_gone && !has_changed, "a recomputed body has read a tensor of shape ",
            c10::IntArrayRef(memory.shape),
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
