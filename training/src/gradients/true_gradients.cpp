#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <lockstep/core/detail/operator_watch.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/gradients/true_gradients.h>

#include "gradients/engine_hooks.h"

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

thread_local bool is_in_hook = false;

}  // namespace

/// One call of a host's hook, with a list of gradients that it may change.
class TrueGradients::Call {
 public:
  Call(TrueGradients& owner, const variable_list& scaled)
      : owner_(owner), scaled_(scaled), was_in_hook_(std::exchange(is_in_hook, true)) {
    for (const at::Tensor& gradient : scaled) {
      const at::Tensor& own = shown.emplace_back(owner.unscaled(gradient));
      before_.push_back(own.defined() && !own.is_sparse() ? own.detach().clone() : at::Tensor());
      // The hook may combine it with half activations.
      if (own.defined() && own.scalar_type() != gradient.scalar_type() && !in_fp32_)
        in_fp32_.emplace(owner.updater_.in_fp32());
    }
  }
  ~Call() { is_in_hook = was_in_hook_; }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// What the hook has left alone keeps its bits.
  variable_list rescaled(variable_list results) {
    in_fp32_.reset();
    for (std::size_t k = 0; k < std::min(results.size(), scaled_.size()); ++k) {
      const at::Tensor given = results[k];
      if (!given.defined()) continue;
      const auto dtype = (scaled_[k].defined() ? scaled_[k] : given).scalar_type();
      results[k] = (given * owner_.factor_.to(given.device())).to(dtype);
      if (before_[k].defined() && !given.is_sparse() && !given.requires_grad())
        results[k] = at::where(given == before_[k], scaled_[k], results[k]);
    }
    return results;
  }

  variable_list shown;

 private:
  TrueGradients& owner_;
  const variable_list& scaled_;
  variable_list before_;
  std::optional<Scope> in_fp32_;
  bool was_in_hook_;
};

class TrueGradients::PreHook final : public autograd::FunctionPreHook {
 public:
  PreHook(TrueGradients& owner, std::unique_ptr<FunctionPreHook> of)
      : host(std::move(of)), owner_(owner) {}
  variable_list operator()(const variable_list& gradients) override {
    Call call(owner_, gradients);
    try {
      return call.rescaled((*host)(call.shown));
    } catch (const std::runtime_error& error) {
      require(!owner_.scaled_ ||
                  std::string_view(error.what()).find("changed the type") == std::string_view::npos,
              error.what(),
              ". Under a loss scale a hook gets fp32, since a true gradient would underflow in "
              "fp16; make its result from its argument, as with zeros_like(gradient)");
      throw;
    }
  }
  std::unique_ptr<FunctionPreHook> host;

 private:
  TrueGradients& owner_;
};

class TrueGradients::PostHook final : public autograd::FunctionPostHook {
 public:
  PostHook(TrueGradients& owner, std::unique_ptr<FunctionPostHook> of)
      : host(std::move(of)), owner_(owner) {}
  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    const Call given(owner_, inputs);
    Call call(owner_, outputs);
    return call.rescaled((*host)(call.shown, given.shown));
  }
  std::unique_ptr<FunctionPostHook> host;

 private:
  TrueGradients& owner_;
};

namespace {

/// The host may add hooks meanwhile, so their places are looked up anew each time.
template <typename Visit>
void for_each_hook(autograd::Node& node, const Visit& visit) {
  if (leaf_of(node) == nullptr) std::ranges::for_each(node.tensor_pre_hooks(), visit);
  for (auto& [output, hook] : node.retains_grad_hooks()) visit(hook);
  std::ranges::for_each(node.pre_hooks(), visit);
  std::ranges::for_each(node.post_hooks(), visit);
}

}  // namespace

template <typename Hook>
void TrueGradients::wrap(std::unique_ptr<Hook>& hook, bool on) {
  using Wrapper =
      std::conditional_t<std::is_same_v<Hook, autograd::FunctionPreHook>, PreHook, PostHook>;
  auto* wrapper = dynamic_cast<Wrapper*>(hook.get());
  if (on && hook && wrapper == nullptr) hook = std::make_unique<Wrapper>(*this, std::move(hook));
  if (!on && wrapper != nullptr) hook = std::exchange(wrapper->host, nullptr);
}

void TrueGradients::wrap_all(bool on) {
  const auto visit = [&](auto& hook) { wrap(hook, on); };
  for (autograd::Node* node : hooked_nodes_) for_each_hook(*node, visit);
  for (const at::Tensor& leaf : hooked_leaves_)
    std::ranges::for_each(autograd::impl::hooks(leaf), visit);
}

TrueGradients::TrueGradients(Workspace& work, const Updater& updater, OverflowFlag& flag,
                             const std::vector<at::Tensor>& roots, double weight, bool accumulates)
    : work_(work),
      updater_(updater),
      flag_(flag),
      weight_(weight),
      scaled_(work.config.scaled),
      device_(work.parameters.device()) {
  const autograd::edge_list outermost = edges_of(roots);
  take_in(outermost, accumulates);
  nested_.emplace(before_each_backward([this, outermost](const auto& edges, bool writes) {
    if (edges != outermost && !is_in_hook) take_in(edges, writes);
  }));
}

void TrueGradients::take_in(const autograd::edge_list& roots, bool accumulates) {
  const std::scoped_lock lock(mutex_);
  const auto count = [&] { return hooked_nodes_.size() + hooked_leaves_.size(); };
  const std::size_t hooked = count();
  for (autograd::Node* node : nodes_below(roots)) {
    bool has_hooks = false;
    for_each_hook(*node, [&](const auto& /*hook*/) { has_hooks = true; });
    if (has_hooks) hooked_nodes_.push_back(node);
    const at::Tensor* leaf = leaf_of(*node);
    if (leaf == nullptr) continue;
    if (BackwardPasses::has_tensor_hook(*leaf)) hooked_leaves_.push_back(*leaf);
    if (!accumulates || BackwardPasses::is_hooked(*leaf)) continue;
    const auto index = work_.parameters.index_of(*leaf);
    if (index && work_.layout.manages(*index)) continue;
    if (leaves_.emplace(WeakTensor(leaf->getIntrusivePtr()), leaf->grad()).second)
      leaf->mutable_grad().reset();
  }
  if (!factor_.defined() && !(accumulates && count() == 0 && leaves_.empty())) {
    // A nested backward brings this into a capture's trace, of which it is no part.
    const c10::impl::ExcludeDispatchKeyGuard unseen(kWatchKey);
    factor_ = updater_.scale(at::scalar_tensor(weight_, at::dtype(c10::kDouble).device(device_)));
    // Now, since the audit that autograd sets off may move it.
    if (scaled_)
      scale_ = updater_.scale(at::scalar_tensor(1, at::dtype(c10::kFloat).device(device_)));
  }
  if (count() == hooked) return;
  roots_.insert(roots_.end(), roots.begin(), roots.end());
  wrap_all(true);
}

bool TrueGradients::in_hook() {
  return is_in_hook;
}

at::Tensor TrueGradients::unscaled(const at::Tensor& gradient, bool widens) {
  if (!gradient.defined()) return gradient;
  const auto own = gradient.scalar_type();
  const auto wide = c10::promoteTypes(own, c10::kFloat);
  if (scaled_) {
    const at::Tensor sum =
        (gradient.is_sparse() ? gradient._values() : gradient).detach().sum(wide);
    const std::scoped_lock lock(mutex_);
    sums_.push_back(sum);
  }
  const at::Tensor quotient =
      gradient.to(wide) / factor_.to(gradient.device(), c10::toRealValueType(wide));
  return widens || (scaled_ && own == c10::kHalf) ? quotient : quotient.to(own);
}

void TrueGradients::finish() {
  nested_.reset();
  wrap_all(false);
  hooked_nodes_.clear();
  hooked_leaves_.clear();
  for (auto& [weak, before] : std::exchange(leaves_, {})) {
    const at::Tensor leaf(weak.lock());
    if (!leaf.defined()) continue;
    const at::Tensor fresh = std::exchange(leaf.mutable_grad(), before);
    if (!fresh.defined()) continue;
    const at::Tensor term = unscaled(fresh).to(fresh.scalar_type());
    if (!before.defined()) {
      leaf.mutable_grad() = term;
    } else if (before.is_sparse()) {
      leaf.mutable_grad() = term + before;
    } else {
      leaf.mutable_grad() = before.requires_grad() ? before + term : before.add_(term);
    }
  }
  if (sums_.empty()) return;
  for (at::Tensor& sum : sums_) sum = (sum.is_complex() ? sum.abs() : sum).to(device_, c10::kFloat);
  // At a scale of 1 the scale is not to blame, and a hook may be there to mend such values.
  flag_.value.add_(at::where(scale_ > 1, at::stack(std::exchange(sums_, {})).sum() * 0, 0));
  flag_.used = true;
}

}  // namespace lockstep::detail
