#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <lockstep/core/detail/cpu_copy.h>
#include <lockstep/core/detail/operator_watch.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

namespace lockstep::detail {
namespace {

// Autograd carries debug info, like dispatch keys and callbacks, into its own threads.
const auto kKind = c10::DebugInfoKind::MOBILE_RUNTIME_INFO;

struct Watcher : c10::DebugInfoBase, std::enable_shared_from_this<Watcher> {
  static Watcher* current() {
    return dynamic_cast<Watcher*>(c10::ThreadLocalDebugInfo::get(kKind));
  }

  static void show(const Operation& operation, SeeOperation Watcher::*to = &Watcher::see) {
    for (Watcher* watcher = current(); watcher != nullptr; watcher = watcher->outer.get()) {
      const std::lock_guard lock(watcher->mutex);
      if (watcher->*to) (watcher->*to)(operation);
    }
  }

  std::mutex mutex;
  /// Emptied when the watch ends, since a back end's thread may keep this for longer.
  SeeOperation see, foresee;
  std::shared_ptr<Watcher> outer;
};

void show_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_outermost(kWatchKey);
  const auto& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  Watcher::show({schema.name(), &op, arguments}, &Watcher::foresee);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWatchKey), stack);
  const auto results = torch::jit::last(*stack, schema.returns().size());
  Watcher::show(
      {schema.name(), &op, {arguments.data(), arguments.size()}, {results.data(), results.size()}});
}

std::unique_ptr<at::ObserverContext> show_own(const at::RecordFunction& scope) {
  const std::string_view name = scope.name();
  if (name.starts_with("lockstep::"))
    Watcher::show({name, nullptr, {scope.inputs().data(), scope.inputs().size()}});
  return nullptr;
}

struct Watch {
  Watch(SeeOperation see, SeeOperation foresee) {
    static const auto fallback = [] {
      auto library = MAKE_TORCH_LIBRARY_IMPL(_, Fake);
      library.fallback(torch::CppFunction::makeFromBoxedFunction<&show_operator>());
      return library;
    }();
    watcher->see = std::move(see);
    watcher->foresee = std::move(foresee);
    if (Watcher* outer = Watcher::current()) {
      watcher->outer = outer->shared_from_this();
    } else {
      callback =
          at::addThreadLocalCallback(at::RecordFunctionCallback(show_own).needsInputs(true).scopes(
              {at::RecordScope::USER_SCOPE}));
    }
    info.emplace(kKind, watcher);
  }

  ~Watch() {
    if (callback) at::removeCallback(*callback);
    const std::lock_guard lock(watcher->mutex);
    watcher->see = watcher->foresee = nullptr;
  }

  std::shared_ptr<Watcher> watcher = std::make_shared<Watcher>();
  std::optional<at::CallbackHandle> callback;
  std::optional<c10::DebugInfoGuard> info;
  c10::impl::IncludeDispatchKeyGuard key{kWatchKey};
};

bool has_mask(const c10::IValue& indices) {
  return std::ranges::any_of(indices.toListRef(), [](const c10::IValue& index) {
    return index.isTensor() && index.toTensor().defined() && index.toTensor().element_size() == 1;
  });
}

}  // namespace

bool Operation::computes() const {
  if (op == nullptr)
    return name != kCollective && name != CpuCopy::kQueue && name != CpuCopy::kWait;
  const auto& returns = op->schema().returns();
  const bool view =
      !returns.empty() && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
  return !view && name != "aten::_unsafe_view" && name.find("empty") == std::string_view::npos;
}

bool Operation::reads_values() const {
  if (op == nullptr) return name == CpuCopy::kWait;
  // These have the tag, or would need it, only for some of their arguments.
  if (name == "aten::index") return has_mask(arguments[1]);
  if (name == "aten::index_put" || name == "aten::index_put_" || name == "aten::_index_put_impl_") {
    // Only one value from the host makes it a masked_fill.
    const at::Tensor& values = arguments[2].toTensor();
    return has_mask(arguments[1]) &&
           (values.numel() > 1 || !values.is_cpu() || arguments[3].toBool());
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  return op->hasTag(at::Tag::data_dependent_output) || op->hasTag(at::Tag::dynamic_output_shape) ||
         name == "aten::_linalg_check_errors";
}

Scope watch_operators(SeeOperation see, SeeOperation foresee) {
  return Scope([watch = std::make_shared<Watch>(std::move(see), std::move(foresee))]() mutable {
    watch.reset();
  });
}

}  // namespace lockstep::detail
