// Note [Recomputation]
//
// The body builds its graph as usual, but the tensors that the graph saves are let go when the body
// returns. The first that a backward asks for has the body run again, and each takes the value of
// the one that is saved in its turn. So autograd runs the very nodes that it would without this, in
// the same order, and hooks, tied weights, overlap and higher derivatives need no care of their
// own.

#include <lockstep/core/detail/libtorch.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/gradients/graph.h>
#include <lockstep/training/recompute.h>
#include <malloc.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <atomic>
#include <mutex>

#include "gradients/engine_hooks.h"
#include "recompute/footprint.h"

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;
using Tensors = std::vector<at::Tensor>;

/// What decides a thread's operators. Autocast's cache and TorchScript's optimizer are off in both
/// runs, since they would make the second differ.
struct Modes {
  static Modes for_body() {
    Modes modes;
    modes.records = true;
    modes.caches = modes.optimizes = false;
    return modes;
  }

  Scope enter() const {
    Scope leave([before = Modes()] { before.set(); });
    set();
    return leave;
  }

  void set() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    at::autocast::set_autocast_dtype(c10::kCPU, on_cpu);
    at::autocast::set_autocast_dtype(c10::kCUDA, on_gpu);
    at::autocast::set_autocast_cache_enabled(caches);
    torch::jit::setGraphExecutorOptimize(optimizes);
    c10::GradMode::set_enabled(records);
  }

  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  c10::ScalarType on_cpu = at::autocast::get_autocast_dtype(c10::kCPU);
  c10::ScalarType on_gpu = at::autocast::get_autocast_dtype(c10::kCUDA);
  bool caches = at::autocast::is_autocast_cache_enabled();
  bool optimizes = torch::jit::getGraphExecutorOptimize();
  bool records = c10::GradMode::is_enabled();
};

/// A tensor that the graph has saved.
struct Saved {
  at::Tensor value{};
  Version version{};
  std::uint64_t place = 0;
  /// It waits for a later run, and is let go again when it has been used.
  bool is_dropped = false;
};

using SavedList = std::vector<std::weak_ptr<Saved>>;

/// The graph's small nodes stay between the freed activations, whose places the C library then
/// often cannot reuse. Giving pages back has its price when they are next used, so it is rare.
void note_freed(std::size_t bytes) {
  constexpr std::size_t kBytesBetweenTrims = std::size_t{128} << 20;
  static std::atomic<std::size_t> freed = 0;
  if ((freed += bytes) < kBytesBetweenTrims) return;
  freed = 0;
  ::malloc_trim(0);
}

class Recomputation : public std::enable_shared_from_this<Recomputation> {
 public:
  Recomputation(const Tensors& inputs, std::function<void(const Tensors&)> again)
      : again_(std::move(again)), first_(inputs, nullptr) {
    inputs_.reserve(inputs.size());
    for (const at::Tensor& input : inputs) {
      const auto twin =
          std::ranges::find(inputs, input.unsafeGetTensorImpl(), &at::Tensor::unsafeGetTensorImpl);
      const bool can_save = input.defined() && !input.is_inference();
      inputs_.push_back({{can_save ? input.tensor_data() : at::Tensor(), false},
                         can_save ? at::Tensor() : input,
                         input.defined() && input.requires_grad(),
                         static_cast<std::size_t>(twin - inputs.begin())});
    }
  }

  void run_first(const std::function<void()>& body) {
    run(first_, body, [&](const std::shared_ptr<Saved>& saved) { saved_.push_back(saved); });
    for (const auto& weak : saved_) {
      const auto saved = weak.lock();
      // What a later run writes to such a buffer is undone before autograd can read it.
      if (!saved || first_.has_written(saved->value)) continue;
      const at::Tensor value = std::exchange(saved->value, {});
      saved->is_dropped = true;
      if (value.is_cpu() && value.has_storage() && value.storage().use_count() == 1)
        freed_bytes_ += value.storage().nbytes();
    }
    note_freed(freed_bytes_);
  }

  at::Tensor unpack(Saved& saved) {
    const std::scoped_lock lock(mutex_);
    if (!saved.value.defined()) run_again();
    require(!saved.version.has_changed(), "a tensor of shape ", saved.value.sizes(),
            " that a recomputed body needs for its gradients has been written to since; use an "
            "operator that is not in place");
    return saved.is_dropped ? std::exchange(saved.value, {}) : saved.value;
  }

 private:
  class Hooks;
  struct Input {
    autograd::SavedVariable values;
    /// In place of that, one from inference mode.
    at::Tensor constant;
    bool requires_grad;
    /// The first that is the same tensor.
    std::size_t twin;
  };
  using OnSave = std::function<void(const std::shared_ptr<Saved>&)>;

  void run(Footprint& footprint, const std::function<void()>& body, const OnSave& on_save);

  void run_again() {
    // The body before this one has freed about as much.
    note_freed(freed_bytes_);
    const Scope as_before = first_.rewind();
    // They are cut off from the graph, so that hooks which the body adds to them stay single.
    Tensors inputs;
    for (const Input& input : inputs_) {
      at::Tensor value = input.twin < inputs.size() ? inputs[input.twin] : input.values.unpack();
      if (value.defined() && input.twin == inputs.size())
        value = value.tensor_data().set_requires_grad(input.requires_grad);
      inputs.push_back(value.defined() ? value : input.constant);
    }
    std::vector<Saved> fresh;
    Footprint second(inputs, &first_);
    const Scope forward = leave_running_node();
    run(
        second, [&] { again_(inputs); }, [&](const auto& saved) { fresh.push_back(*saved); });

    const auto matches = [](const Saved& now, const std::weak_ptr<Saved>& weak) {
      const auto saved = weak.lock();
      return !saved || saved->place == now.place;
    };
    require(std::ranges::equal(fresh, saved_, matches),
            "a recomputed body saved other tensors the second time", kRepeatRemedy);
    for (std::size_t k = 0; k < fresh.size(); ++k) {
      const auto saved = saved_[k].lock();
      if (saved && saved->is_dropped)
        *saved = {fresh[k].value, fresh[k].version, saved->place, true};
    }
  }

  std::function<void(const Tensors&)> again_;
  std::vector<Input> inputs_;
  const Modes modes_ = Modes::for_body();
  Footprint first_;
  SavedList saved_;
  std::size_t freed_bytes_ = 0;
  /// Autograd has a thread for each device, and a body may take a gradient of its own.
  std::recursive_mutex mutex_;
};

class Recomputation::Hooks final : public autograd::SavedVariableHooks {
 public:
  Hooks(std::shared_ptr<Recomputation> owner, OnSave on_save)
      : owner_(std::move(owner)), on_save_(std::move(on_save)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    *saved_ = {tensor.tensor_data(), Version(tensor), hash_place(tensor)};
    std::exchange(on_save_, nullptr)(saved_);
  }
  at::Tensor call_unpack_hook() override { return owner_->unpack(*saved_); }

 private:
  std::shared_ptr<Recomputation> owner_;
  OnSave on_save_;
  std::shared_ptr<Saved> saved_ = std::make_shared<Saved>();
};

void Recomputation::run(Footprint& footprint, const std::function<void()>& body,
                        const OnSave& on_save) {
  const Scope modes = modes_.enter();
  const Scope hooked = hook_saved_tensors([&] {
    return std::make_unique<Hooks>(shared_from_this(), [&](const std::shared_ptr<Saved>& saved) {
      footprint.read(saved->value);
      on_save(saved);
    });
  });
  footprint.run(body);
}

}  // namespace

void run_recomputed(const Tensors& inputs, const std::function<void()>& first,
                    std::function<void(const Tensors&)> again) {
  std::make_shared<Recomputation>(inputs, std::move(again))->run_first(first);
}

}  // namespace lockstep::detail
