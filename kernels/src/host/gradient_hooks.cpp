// How gradients get from autograd into the store. See Note [Gradient store].

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <lockstep/kernels/detail/gradient_store.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

// Autograd carries debug info into its threads and into nested backward passes, so a hook can
// tell whose backward it runs in without any global.
c10::DebugInfoKind owner_kind() {
  return c10::DebugInfoKind::PRODUCER_INFO;
}

bool all_finite(const at::Tensor& tensor) {
  return (tensor.is_sparse() ? tensor._values() : tensor).isfinite().all().item<bool>();
}

bool all_zero(const at::Tensor& tensor) {
  return !(tensor.is_sparse() ? tensor._values() : tensor).any().item<bool>();
}

}  // namespace

struct GradientStore::Owner : c10::DebugInfoBase {
  /// The running backward is of no sample, and runs only because other ranks need it.
  bool empty = false;
};

/// A tensor has room for one such hook, so this one also runs the host's.
class GradientStore::PostHook : public autograd::PostAccumulateGradHook {
 public:
  PostHook(GradientStore& store, std::size_t index, std::unique_ptr<PostAccumulateGradHook> host)
      : store_(store), index_(index), host_(std::move(host)) {}

  void operator()(const at::Tensor& tensor) override {
    if (host_) (*host_)(tensor);
    store_.after_gradient(index_);
  }

  bool has_host() const { return host_ != nullptr; }
  std::unique_ptr<PostAccumulateGradHook> release_host() { return std::move(host_); }

  static PostHook* of(const at::Tensor& tensor) {
    if (autograd::impl::get_autograd_meta(tensor) == nullptr) return nullptr;
    return dynamic_cast<PostHook*>(autograd::impl::post_acc_grad_hooks(tensor).get());
  }

  static void require_none(const NamedTensor& parameter) {
    require(parameter.optimizer < 0 || of(parameter.tensor) == nullptr, "parameter '",
            parameter.name,
            "' already belongs to a Plugin, Amp or DistributedDataParallel; detach or destroy that "
            "first. One Plugin gives both mixed precision and data parallelism");
  }

 private:
  GradientStore& store_;
  std::size_t index_;
  std::unique_ptr<PostAccumulateGradHook> host_;
};

GradientStore::GradientStore(ParameterSet& parameters, StoreOptions options)
    : parameters_(parameters),
      options_(std::move(options)),
      streams_(parameters.device()),
      owner_(std::make_shared<Owner>()) {
  require(options_.accumulation_steps >= 1, "accumulation_steps is ", options_.accumulation_steps,
          "; it must be 1 or more");
  for (const auto& parameter : parameters_.parameters()) {
    PostHook::require_none(parameter);
    // Whichever came first has cast, or would cast, the other's weights without their masters.
    require(PostHook::of(parameter.tensor) == nullptr ||
                !(options_.masters || is_half(parameter.tensor.scalar_type())),
            "this model has '", parameter.name,
            "', which another plugin trains, and half weights can have only one owner; give each "
            "plugin only its own submodules");
  }
  clear();
  for (const auto& parameter : parameters_.parameters()) {
    if (parameter.groups.size() < 2) continue;
    options_.log(c10::str("'", parameter.name, "' is listed ", parameter.groups.size(),
                          " times in its optimizer and is updated that often a step, as in "
                          "torch::optim; to update a tied weight once, build the optimizer from "
                          "lockstep::unique_parameters(model)"));
    break;
  }
}

GradientStore::~GradientStore() {
  clear();
  for (std::size_t i = 0; i < slots_.size(); ++i) unhook(i);
}

void GradientStore::hook(std::size_t index) {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (slots_[index].pre_hook) return;
  PostHook::require_none(parameters_[index]);
  slots_[index].pre_hook =
      tensor.register_hook([this, index](const at::Tensor&) { before_gradient(index); });
  auto host = std::move(autograd::impl::post_acc_grad_hooks(tensor));
  autograd::impl::set_post_acc_grad_hooks(
      tensor, std::make_unique<PostHook>(*this, index, std::move(host)));
}

void GradientStore::unhook(std::size_t index) {
  const auto position = slots_[index].pre_hook;
  if (!position) return;
  const at::Tensor& tensor = parameters_[index].tensor;
  tensor.remove_hook(*position);
  if (auto* ours = PostHook::of(tensor)) {
    autograd::impl::set_post_acc_grad_hooks(tensor, ours->release_host());
  }
}

bool GradientStore::has_host_hook(std::size_t index) const {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (!slots_[index].pre_hook) return false;
  const PostHook* ours = PostHook::of(tensor);
  const auto& before = autograd::impl::get_autograd_meta(tensor)->cpp_hooks_list_;
  const auto node = autograd::impl::try_get_grad_accumulator(tensor);
  return ours == nullptr || ours->has_host() || !before ||
         std::ranges::count_if(*before, [](const auto& hook) { return hook != nullptr; }) > 1 ||
         (node && !(node->pre_hooks().empty() && node->post_hooks().empty()));
}

bool GradientStore::in_foreign_backward() const {
  return !in_backward_ &&
         dynamic_cast<Owner*>(c10::ThreadLocalDebugInfo::get(owner_kind())) != nullptr;
}

void GradientStore::before_gradient(std::size_t index) {
  if (recording_ != nullptr) return;
  const Slot& slot = slots_[index];
  if (slot.held.defined()) gather();
  if (in_backward_) {
    if (!slot.shown.defined()) return;
    // Hidden, the sum is left to one launch for many slots. A host's hook may want to see it, and
    // create_graph needs its history.
    if (!c10::GradMode::is_enabled() && grad_of(index).is_same(slot.view) &&
        !has_host_hook(index)) {
      hide(index);
    } else {
      streams_.join();
    }
    return;
  }
  // Also runs for autograd::grad, so it changes nothing that the host could notice.
  if (const int task = autograd::get_current_graph_task_id(); task > last_task_) {
    last_task_ = task;
    audit();
    if (urgent_) {
      const std::string problem = problem_;
      clear();
      throw UsageError(problem);
    }
  }
  if (in_foreign_backward() && slots_[index].shown.defined()) {
    hide(index);
    slots_[index].stashed = true;
  }
}

void GradientStore::after_gradient(std::size_t index) {
  Slot& slot = slots_[index];
  at::Tensor& grad = grad_of(index);
  if (recording_ != nullptr) return record_gradient(index);
  if (in_backward_) {
    streams_.note();
    if (watching_ && first_non_finite_.empty() && grad.defined() && !all_finite(grad)) {
      first_non_finite_ = c10::str("the loss was finite, and the first non-finite gradient was '",
                                   parameters_[index].name, "'");
    }
    // Zeros would make an unused parameter count as used, and it would then decay.
    if (owner_->empty && !slot.present && grad.defined() && all_zero(grad)) grad.reset();
    if (grad.defined() && !slot.in_flight) take(index);
    if (listener_ != nullptr) listener_->arrived(index);
    gather_if_full();
    return;
  }
  if (in_foreign_backward()) {
    if (grad.defined() && !std::exchange(logged_foreign_, true)) {
      options_.log(c10::str("another plugin's backward reached '", parameters_[index].name,
                            "'; such gradients are discarded"));
    }
    show(index, slot.stashed ? gradient(index) : at::Tensor());
    return;
  }
  if (grad.defined()) after_plain_gradient(index);
}

void GradientStore::after_plain_gradient(std::size_t index) {
  if (options_.scaled || final_) {
    const bool was_final = final_;
    clear();
    throw UsageError(was_final ? "backward ran after finalize_gradients(); call step() first"
                               : "a plain loss.backward() ran while loss scaling is on, so its "
                                 "gradients would be unscaled twice; call backward(loss) or "
                                 "scale_loss(loss, ...) on the plugin instead");
  }
  take(index);
  if (!visible_) show_all();
  count_backward(std::nullopt);
  if (unsealed_.empty()) {
    autograd::Engine::get_default_engine().queue_callback([this] { end_plain_backward(); });
  }
  unsealed_.push_back(index);
  gather_if_full();
}

/// Autograd skips the callback if backward throws, so audit() calls this too.
void GradientStore::end_plain_backward() {
  gather();
  std::erase_if(unsealed_, [&](std::size_t i) { return !slots_[i].shown.defined(); });
  seal(std::exchange(unsealed_, {}));
}

void GradientStore::count_backward(std::optional<std::int64_t> samples) {
  (samples ? tally_.declared : tally_.undeclared) = 1;
  tally_.samples += samples.value_or(0);
  optimizer_entries_ = count_optimizer_entries();
  if (samples != 0 && !std::exchange(counted_unit_, true)) ++tally_.units;
}

void GradientStore::backward(const BackwardPass& pass, BackwardListener* listener) {
  const at::Tensor& loss = pass.loss;
  const auto samples = pass.options.samples;
  require(!in_backward_,
          "backward was called on a plugin from inside its own backward; a nested "
          "backward is a plain one");
  require(!final_, "backward was called after finalize_gradients(); call step() first");
  require(samples.value_or(0) >= 0, "samples is ", samples.value_or(0), "; it must be 0 or more");
  streams_.clear();
  streams_.note();
  if (pass.replay) {
    show_all();
    count_backward(samples);
    replay(pass);
    if (listener == nullptr) seal_all();
    return;
  }
  const bool differentiable = loss.defined() && loss.requires_grad();
  require(differentiable || samples == 0,
          "the loss does not depend on any trainable parameter; look for a NoGradGuard or a "
          "detach() in the forward pass, or pass {.samples = 0} for an empty batch");
  require(samples == 0 || loss.numel() == 1, "the loss has shape ",
          differentiable ? loss.sizes() : c10::IntArrayRef(),
          "; reduce it to one element, as with mean()");

  show_all();
  count_backward(samples);
  if (samples == 0 && !(pass.always_run && differentiable)) return;
  if (watching_ && first_non_finite_.empty() && !all_finite(loss)) {
    first_non_finite_ = "the loss itself was not finite";
  }
  {
    listener_ = listener;
    in_backward_ = true;
    owner_->empty = samples == 0;
    const auto leave = c10::make_scope_exit([this] {
      listener_ = nullptr;
      in_backward_ = false;
    });
    run_pass(pass);
  }
  for (const std::size_t i : managed_) {
    const at::Tensor& grad = grad_of(i);
    if (!slots_[i].in_flight && grad.defined() && !grad.is_same(slots_[i].shown)) take(i);
  }
  if (listener != nullptr) return;
  gather();
  // Those that were hidden for a gradient that did not come.
  show_all();
  seal_all();
}

void GradientStore::run_pass(const BackwardPass& pass) {
  const c10::AutoGradMode grad_mode(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const c10::DebugInfoGuard owner(owner_kind(), owner_);

  // Always a new tensor, so that the hook below does not stay on the host's loss.
  at::Tensor root = pass.loss.sum();
  if (pass.options.samples) {
    const double weight = static_cast<double>(*pass.options.samples) / reference_;
    if (weight != 1) root = root.to(c10::promoteTypes(root.scalar_type(), c10::kFloat)) * weight;
  }
  if (pass.scale) root = pass.scale(root);
  const unsigned begin = root.register_hook([this, &pass](const at::Tensor&) {
    // The host's function may look at `.grad` as soon as its backward returns.
    if (pass.run && in_backward_) {
      autograd::Engine::get_default_engine().queue_callback([this] { gather(); });
    }
    if (listener_ != nullptr) listener_->begin();
  });
  const auto remove = c10::make_scope_exit([&] { root.remove_hook(begin); });
  if (pass.run) {
    pass.run(root);
  } else {
    root.backward({}, pass.options.retain_graph);
  }
}

}  // namespace lockstep::detail
