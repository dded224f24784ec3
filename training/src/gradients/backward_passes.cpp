// How gradients get from autograd into the slots. See Note [Gradients].

#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/gradients/backward_passes.h>
#include <lockstep/training/detail/gradients/graph.h>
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

/// As opposed to autograd::grad, which only passes a parameter's hook.
bool is_accumulating() {
  const auto* plan = autograd::get_current_graph_task_exec_info();
  return plan == nullptr || plan->empty() || plan->at(autograd::get_current_node().get()).needed_;
}

}  // namespace

struct BackwardPasses::Owner : c10::DebugInfoBase {
  /// The running backward is of no sample, and runs only because other ranks need it.
  bool empty = false;
  std::vector<std::shared_ptr<Visit>> visits;
};

/// A tensor has room for one such hook, so this one also runs the host's.
class BackwardPasses::PostHook : public autograd::PostAccumulateGradHook {
 public:
  PostHook(BackwardPasses& passes, std::size_t index, std::unique_ptr<PostAccumulateGradHook> host)
      : passes_(passes), index_(index), host_(std::move(host)) {}

  void operator()(const at::Tensor& tensor) override {
    if (host_) (*host_)(tensor);
    passes_.after_gradient(index_);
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
  BackwardPasses& passes_;
  std::size_t index_;
  std::unique_ptr<PostAccumulateGradHook> host_;
};

BackwardPasses::BackwardPasses(const Parameters& parameters, const Layout& layout,
                               Gradients& gradients, const Config& config)
    : parameters_(parameters),
      layout_(layout),
      gradients_(gradients),
      owner_(std::make_shared<Owner>()) {
  for (const auto& parameter : parameters_.parameters()) {
    PostHook::require_none(parameter);
    // Whichever came first has cast, or would cast, the other's weights without their masters.
    require(PostHook::of(parameter.tensor) == nullptr ||
                !(config.masters || is_half(parameter.tensor.scalar_type())),
            "this model has '", parameter.name,
            "', which another plugin trains, and half weights can have only one owner; give each "
            "plugin only its own submodules");
  }
}

BackwardPasses::~BackwardPasses() {
  end_visits();
  if (visit_) visit_->end();
  for (std::size_t i = 0; i < hooked_.size(); ++i) unhook(i);
}

void BackwardPasses::clear() {
  reached_plainly_.clear();
  first_non_finite.clear();
  end_visits();
}

void BackwardPasses::end_visits() {
  for (const auto& visit : std::exchange(owner_->visits, {})) visit->end();
}

void BackwardPasses::unhook(std::size_t index) {
  const auto [tensor, pre_hook] = std::exchange(hooked_[index], {});
  if (!tensor.defined()) return;
  tensor.remove_hook(pre_hook);
  if (auto* ours = PostHook::of(tensor)) {
    autograd::impl::set_post_acc_grad_hooks(tensor, ours->release_host());
  }
}

void BackwardPasses::follow_replaced(std::size_t index) {
  if (index < hooked_.size() && !hooked_[index].tensor.is_same(parameters_[index].tensor))
    unhook(index);
}

void BackwardPasses::hook(std::size_t index) {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (index >= hooked_.size()) hooked_.resize(parameters_.size());
  if (hooked_[index].tensor.defined()) return;
  PostHook::require_none(parameters_[index]);
  hooked_[index] = {tensor, tensor.register_hook([this, index](const at::Tensor& gradient) {
                      return before_gradient(index, gradient);
                    })};
  auto host = std::move(autograd::impl::post_acc_grad_hooks(tensor));
  autograd::impl::set_post_acc_grad_hooks(
      tensor, std::make_unique<PostHook>(*this, index, std::move(host)));
}

bool BackwardPasses::has_host_hook(std::size_t index) const {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (index >= hooked_.size() || !hooked_[index].tensor.defined()) return false;
  const PostHook* ours = PostHook::of(tensor);
  const auto node = autograd::impl::try_get_grad_accumulator(tensor);
  return ours == nullptr || ours->has_host() || has_tensor_hook(tensor) ||
         (node && !(node->pre_hooks().empty() && node->post_hooks().empty()));
}

bool BackwardPasses::is_hooked(const at::Tensor& leaf) {
  return PostHook::of(leaf) != nullptr;
}

bool BackwardPasses::has_tensor_hook(const at::Tensor& leaf) {
  const auto* meta = autograd::impl::get_autograd_meta(leaf);
  if (meta == nullptr || !meta->cpp_hooks_list_) return false;
  const auto count = std::ranges::count_if(*meta->cpp_hooks_list_,
                                           [](const auto& hook) { return hook != nullptr; });
  return count > (meta->post_acc_grad_hooks_ && is_hooked(leaf) ? 1 : 0);
}

bool BackwardPasses::is_in_graph(std::size_t index) const {
  const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
  const auto node = autograd::impl::try_get_grad_accumulator(parameters_[index].tensor);
  return node && nodes != nullptr && nodes->contains(node.get());
}

std::vector<std::int64_t> BackwardPasses::expected_times() const {
  std::vector<std::int64_t> times(parameters_.size());
  const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
  if (nodes == nullptr) return times;
  // Autograd runs the newest node first.
  const std::uint64_t newest = autograd::get_current_node()->sequence_nr();
  for (const autograd::Node* node : *nodes) {
    for (const autograd::Edge& edge : node->next_edges()) {
      const at::Tensor* leaf = edge.function ? leaf_of(*edge.function) : nullptr;
      const auto index = leaf != nullptr ? parameters_.index_of(*leaf) : std::nullopt;
      const auto time = static_cast<std::int64_t>(newest - std::min(newest, node->sequence_nr()));
      if (index) times[*index] = std::max(times[*index], time);
    }
  }
  return times;
}

/// Null unless the running backward is another plugin's.
BackwardPasses::Owner* BackwardPasses::visitor() const {
  return in_backward_ ? nullptr
                      : dynamic_cast<Owner*>(c10::ThreadLocalDebugInfo::get(owner_kind()));
}

void BackwardPasses::before_own_gradient(std::size_t index) {
  const Gradients::Slot& slot = gradients_.slot(index);
  if (layout_.folds() && !slot.in_round()) {
    if (is_accumulating()) gradients_.make_room(index);
    return;
  }
  if (gradients_.continue_in_fp32(index) || !slot.shown.defined()) return;
  // Hidden, the sum is left to one launch for many slots. A host's hook may want to see it, and
  // create_graph needs its history.
  if (!c10::GradMode::is_enabled() && grad_of(index).is_same(slot.view) && !has_host_hook(index)) {
    gradients_.hide(index);
  } else {
    gradients_.streams().join();
  }
}

/// Returns what is to take the gradient's place, if anything.
at::Tensor BackwardPasses::before_gradient(std::size_t index, const at::Tensor& gradient) {
  if (recording_) return {};
  if (gradients_.holds(index)) gradients_.gather();
  if (in_backward_) {
    before_own_gradient(index);
    return {};
  }
  // Also runs for autograd::grad, so it changes nothing that the host could notice.
  if (const int task = autograd::get_current_graph_task_id(); task > last_task_) {
    last_task_ = task;
    plain_weight_.reset();
    plain_listener_->before_plain_backward();
  }
  if (visitor() != nullptr) {
    gradients_.stash(index);
    return {};
  }
  if (!gradient.defined() || !is_accumulating()) return {};
  if (!plain_weight_) plain_weight_ = plain_listener_->weigh_plain_backward();
  if (layout_.folds()) gradients_.make_room(index);
  return plain_weight_ == 1 ? at::Tensor() : gradient * *plain_weight_;
}

void BackwardPasses::discard_visitors(std::size_t index, Owner& visitor) {
  const bool reached = grad_of(index).defined();
  gradients_.unstash(index);
  if (!reached) return;
  // Within one backward, the visitor's own gradients may be hidden for their round.
  if (std::ranges::count(visitor.visits, visit_) > 0) visit_->went_on_to.reset();
  if (!visit_ || !visit_->is_open())
    visit_ = visitor.visits.emplace_back(std::make_shared<Visit>(parameters_[index].name));
  visit_->leave_witness(parameters_[index].tensor);
  plain_listener_->visited();
}

void BackwardPasses::after_gradient(std::size_t index) {
  const Gradients::Slot& slot = gradients_.slot(index);
  at::Tensor& grad = grad_of(index);
  gradients_.streams().note();
  for (const auto& visit : owner_->visits) visit->went_on_to = parameters_[index].tensor;
  if (recording_) return listener_->arrived(index);
  if (in_backward_) {
    if (watching && first_non_finite.empty() && grad.defined() && !all_finite(grad)) {
      first_non_finite = parameters_[index].name;
    }
    // Zeros would make an unused parameter count as used, and it would then decay.
    if (owner_->empty && !slot.present() && grad.defined() && all_zero(grad)) grad.reset();
    if (grad.defined() && !slot.in_round()) gradients_.take(index, /*keeps_sum=*/true);
    if (listener_ != nullptr) listener_->arrived(index);
    if (gradients_.holds_too_much()) gradients_.gather();
    return;
  }
  if (Owner* other = visitor()) return discard_visitors(index, *other);
  // The gradient of a parameter that was resized waits for its new slot.
  if (!grad.defined() || grad.sizes() != slot.view.sizes()) return;
  plain_listener_->before_plain_gradient();
  gradients_.take(index);
  if (reached_plainly_.empty()) {
    autograd::Engine::get_default_engine().queue_callback(
        [this] { plain_listener_->after_plain_backward(); });
  }
  if (!gradients_.visible()) reached_plainly_ = gradients_.show_all();
  reached_plainly_.push_back(index);
  if (gradients_.holds_too_much()) gradients_.gather();
}

Indices BackwardPasses::end_plain_backward() {
  gradients_.gather();
  return std::exchange(reached_plainly_, {});
}

void BackwardPasses::run(const Pass& pass, BackwardListener* listener) {
  gradients_.streams().clear();
  {
    listener_ = listener;
    in_backward_ = true;
    owner_->empty = pass.empty;
    const auto leave = c10::make_scope_exit([this] {
      listener_ = nullptr;
      in_backward_ = false;
    });
    run_pass(pass);
  }
  for (const std::size_t i : layout_.managed()) {
    const at::Tensor& grad = grad_of(i);
    if (!gradients_.slot(i).in_round() && grad.defined() && !grad.is_same(gradients_.slot(i).shown))
      gradients_.take(i);
  }
  if (listener != nullptr) return;
  gradients_.gather();
  // Those that were hidden for a gradient that did not come.
  gradients_.show_all();
}

void BackwardPasses::run_pass(const Pass& pass) {
  const c10::DebugInfoGuard owner(owner_kind(), owner_);
  const unsigned begin = pass.root.register_hook([this, &pass](const at::Tensor&) {
    // The host's function may look at `.grad` as soon as its backward returns.
    if (pass.run && in_backward_) {
      autograd::Engine::get_default_engine().queue_callback([this] { gradients_.gather(); });
    }
    if (listener_ != nullptr) listener_->begin();
  });
  const auto remove = c10::make_scope_exit([&] { pass.root.remove_hook(begin); });
  pass.run ? pass.run(pass.root) : pass.root.backward({}, pass.retain_graph);
}

}  // namespace lockstep::detail
