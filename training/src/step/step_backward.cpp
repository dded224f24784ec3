// A step's collecting phase: forward scopes, our own backward passes, and their rounds.

#include <ATen/autocast_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <lockstep/core/detail/severed.h>
#include <lockstep/training/detail/step/step.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include "gradients/scale_leaks.h"
#include "step/step_errors.h"

namespace lockstep::detail {

/// A backward may open a scope too, to recompute a part of its forward.
void Step::begin_forward() {
  if (busy()) return;
  if (!c10::GradMode::is_enabled()) intake_.note_validation();
  work_.refresh(Look::replacements);
  updater_.before_forward();
  // The host may have discarded them, for an overflow that has spoilt the buffers.
  has_final_gradients();
  buffers_.before_forward();
  writes_before_forward_ = work_.parameters.host_writes();
  ++work_.parameters.open_forwards;
}

void Step::end_forward() {
  int& open = work_.parameters.open_forwards;
  if (busy() || open == 0) return;
  const Scope closed([&] { --open; });
  work_.refresh(Look::tensors);
}

Scope Step::no_sync() {
  ++*no_sync_depth_;
  return Scope([depth = no_sync_depth_] { --*depth; });
}

void Step::backward(const BackwardPass& pass, const CallSite& site) {
  refuse_reentry("backward");
  peers_.check();
  hooks_.begin_backward();
  postponing([&] { keep_sums_exact(); });
  intake_.note_thread();
  const Intake::Share share = take_share(pass.options.samples);
  // Gradients that are folded have nowhere to wait.
  const bool sync =
      work_.layout.folds() || (pass.options.sync && *no_sync_depth_ == 0 && last_micro_batch());
  if (!has_shares() && (work_.config.ranks == 1 || (sync && peers_.overlaps()))) {
    return run_round(site, pass.options.samples.value_or(0),
                     [&](BackwardListener* listener) { run_backward(pass, share, listener); });
  }
  try {
    refresh();
    run_backward(pass, share, nullptr);
    auditor_.record();
  } catch (...) {
    // The others learn of it in a round, which then throws here too.
    abandon();
    add_shares(site, std::current_exception());
    run_round(site, 0, [](BackwardListener*) { throw; });
  }
  if (sync && !has_shares()) run_round(site, 0, {});
}

void Step::run_round(const CallSite& site, std::int64_t samples,
                     const std::function<void(BackwardListener*)>& backward) {
  const StepSummary sum = meet(Occasion::round, site, std::max<std::int64_t>(samples, 0)).sum;
  guarded([&] { require(sum.is_final == 0, kBackwardAfterFinal); });
  // With nothing stored yet, this makes `.grad` the true mean when backward returns.
  if (sum.tally.units == 0 && sum.opening_samples > 0) {
    progress_.reference = static_cast<double>(sum.opening_samples) / work_.config.ranks;
  }
  average(backward);
}

void Step::average(const std::function<void(BackwardListener*)>& backward) {
  guarded([&] { peers_.average(backward); });
  auditor_.record();
}

void Step::run_backward(const BackwardPass& pass, const Intake::Share& share,
                        BackwardListener* listener) {
  const at::Tensor& loss = pass.loss;
  auto samples = pass.options.samples;
  // A sum has its weight already.
  if (work_.config.options.summed_loss && samples > 0) samples.reset();
  const bool differentiable = loss.defined() && loss.requires_grad();
  require(!is_final(), kBackwardAfterFinal);
  require(samples.value_or(0) >= 0, "samples is ", samples.value_or(0), "; it must be 0 or more");
  if (!pass.replay && samples != 0) {
    require_loss(loss);
    if (passes_.watching && passes_.first_non_finite.empty() && !loss.isfinite().item<bool>()) {
      current_.loss_not_finite = true;
    }
  }
  const Scope done([this] { updater_.after_backward(); });
  gradients_.show_all();
  const double weight =
      samples ? static_cast<double>(*samples) / progress_.reference : share.weight;
  count(samples, {weight, share.first_weight});
  if (pass.replay) {
    return passes_.replay(std::bind_front(pass.replay, weight), listener);
  }
  // Without overlap, other ranks' backward passes may wait for this one.
  if (samples == 0 && (peers_.overlaps() || !differentiable)) return;

  const c10::AutoGradMode grad_mode(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  admit_as_loss(loss);
  at::Tensor root = loss.sum();
  if (weight != 1) root = root.to(c10::promoteTypes(root.scalar_type(), c10::kFloat)) * weight;
  root = updater_.scale(root);
  std::optional<TrueGradients> for_the_host;
  if (work_.config.scaled || weight != 1)
    for_the_host.emplace(work_, updater_, overflows_, std::vector{root}, weight == 0 ? 1 : weight,
                         true);
  std::string leak;
  {
    const bool looks = work_.config.scaled && auditor_.thorough && !host_unscales_;
    const Scope watch = looks ? look_for_scale_leaks(leak) : Scope(nullptr);
    const Scope exact = keep_zeros(samples == 0 ? nodes_below(edges_of({root})) : Nodes());
    passes_.run({root, pass.run, pass.options.retain_graph, samples == 0}, listener);
  }
  if (for_the_host) for_the_host->finish();
  require(leak.empty() || host_unscales_, leak, kScaleLeaks);
}

std::vector<at::Tensor> Step::grad(const std::vector<at::Tensor>& outputs,
                                   const std::vector<at::Tensor>& inputs,
                                   const GradOptions& options) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> roots;
  roots.reserve(outputs.size());
  for (const at::Tensor& output : outputs)
    roots.push_back(
        updater_.scale(output.sum(c10::promoteTypes(output.scalar_type(), c10::kFloat))));
  const auto differentiate = [&] {
    return torch::autograd::grad(roots, inputs, {}, options.retain_graph, options.create_graph,
                                 options.allow_unused);
  };
  const Scope unweighted([this, was = std::exchange(in_grad_, true)] { in_grad_ = was; });
  if (!work_.config.scaled) return differentiate();
  TrueGradients for_the_host(work_, updater_, overflows_, roots, 1, false);
  std::vector<at::Tensor> gradients = differentiate();
  for (at::Tensor& gradient : gradients) gradient = for_the_host.unscaled(gradient, true);
  for_the_host.finish();
  return gradients;
}

at::Tensor Step::gradient_scale() const {
  const bool is_inside = passes_.in_backward() || torch::autograd::get_current_graph_task_id() >= 0;
  const bool is_true = !is_inside || TrueGradients::in_hook();
  if (!is_true) host_unscales_ = true;
  const at::Tensor weight =
      at::scalar_tensor(is_true || in_grad_ ? 1 : current_.weight,
                        at::dtype(c10::kFloat).device(work_.parameters.device()));
  return is_true ? weight : updater_.scale(weight);
}

/// A refusal waits for the next meeting.
Intake::Share Step::take_share(std::optional<std::int64_t> samples) {
  using Loss = Intake::Loss;
  const bool needs_none = samples == 0 || work_.config.options.summed_loss;
  Intake::Share share;
  postponing([&] {
    share = intake_.take(needs_none ? Loss::needs_no_weight
                         : samples  ? Loss::counted
                                    : Loss::mean,
                         current_.picks_data);
  });
  return share;
}

/// An empty batch says nothing about whether the loop counts its samples.
void Step::count(std::optional<std::int64_t> samples, const Intake::Share& share) {
  auditor_.record_optimizers();
  has_had_backward_ = true;
  if (samples == 0) return;
  note_visit();
  current_.weight = share.weight;
  Tally& tally = current_.tally;
  (samples ? tally.declared : tally.undeclared) = 1;
  tally.samples += samples.value_or(0);
  if (std::exchange(current_.counted, true)) return;
  ++tally.units;
  tally.shares += std::llround(share.first_weight * Tally::kWhole);
}

}  // namespace lockstep::detail
