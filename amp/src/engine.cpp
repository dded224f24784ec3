#include <ATen/autocast_mode.h>
#include <lockstep/amp/autocast.h>
#include <lockstep/amp/detail/engine.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>

#include <limits>

namespace lockstep::amp::detail {
namespace {

constexpr double kNoLimit = std::numeric_limits<double>::infinity();

/// Steps run the same whatever modes the host has on.
struct PlainMath {
  c10::AutoGradMode no_grad{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace

Engine::Engine(Workspace& work)
    : work_(work),
      config_(work.config),
      parameters_(work.parameters),
      layout_(work.layout),
      gradients_(work.gradients),
      passes_(parameters_.device()),
      scaler(config_, passes_.status()),
      weights(work),
      moments(work, weights) {
  work_.manage_trained();
  prepare();
  work.updater = this;
}

void Engine::follow_replaced(const std::set<std::size_t>& indices) {
  weights.follow_replaced(indices);
  moments.follow_replaced(indices);
}

kernels::Decision Engine::step_decision(double factor, bool is_final) const {
  return {
      .factor = factor,
      .scaled = !is_final,
      .norm = config_.options.norm_type == GradNorm::l2 ? kernels::Norm::l2 : kernels::Norm::max,
      .max_norm = config_.options.max_grad_norm.value_or(kNoLimit),
      // The host may have clamped an infinity away.
      .keep_overflow = is_final,
      .policy = scaler.policy(),
      .aborted = aborted_.defined() ? aborted_.const_data_ptr<std::int32_t>() : nullptr};
}

at::Tensor Engine::cast_input(const at::Tensor& input) const {
  const auto half = config_.options.half_dtype;
  return half && !config_.autocast ? cast(input, *half) : input;
}

Scope Engine::in_fp32() const {
  return Scope([mode = std::make_shared<Autocast>(parameters_.device().type(),
                                                  c10::kFloat)]() mutable { mode.reset(); });
}

bool Engine::has_gradient(std::size_t index) const {
  return gradients_.slot(index).present() && parameters_[index].optimizer >= 0;
}

bool Engine::is_unfused(std::size_t index) const {
  return parameters_[index].optimizer >= 0 && !moments.is_fused(parameters_[index].optimizer);
}

const std::vector<kernels::Segment>& Engine::gradient_table(bool only_unfused) {
  const auto& rows = gradients_.table();
  table_.clear();
  for (const std::size_t i : layout_.managed()) {
    if (has_gradient(i) && (!only_unfused || is_unfused(i))) {
      table_.push_back(rows[i]);
    }
  }
  return table_;
}

void Engine::measure(const std::vector<kernels::Segment>& table, const kernels::Decision& decision,
                     const kernels::AddUp& add_up) {
  const at::Tensor flag = std::exchange(overflowed_, {});
  if (!flag.defined()) return passes_.measure(table, decision, add_up);
  // As one more gradient, it adds nothing to the norm, or NaN.
  std::vector<kernels::Segment> longer = table;
  longer.push_back({.grad = flag.data_ptr(), .size = 1});
  passes_.measure(longer, decision, add_up);
}

void Engine::finalize(double factor) {
  const PlainMath plain;
  gradients_.allocate_final();
  const auto& table = gradient_table();
  measure(table, {.factor = factor, .advance_scaler = false});
  if (factor != 1 || config_.scaled || layout_.has_half_buffer()) passes_.rescale(table, kNoLimit);
  gradients_.show_final(true);
}

/// A host that sees non-finite final gradients may discard them rather than step. The scale must
/// still come down, or every later batch would overflow too.
void Engine::discard() {
  passes_.measure({}, step_decision(1, true));
}

std::vector<at::Tensor> Engine::master_params() {
  const PlainMath plain;
  lockstep::detail::require(
      !weights.shards_masters(),
      "the masters are sharded over ranks; after finalize_gradients(), the "
      "model's own parameters hold the same gradients, or call unshard_masters()");
  lockstep::detail::require(
      !config_.options.compact_masters,
      "compact masters are no tensors of their own; after finalize_gradients(), "
      "the model's own parameters hold the same gradients, and weights() gives the masters' "
      "values");
  work_.refresh();
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].optimizer < 0) continue;
    const at::Tensor master = weights.expose(i);
    tensors.push_back(master.defined() ? master : parameters_[i].tensor);
    if (master.defined()) gradients_.set_mirror(i, master);
  }
  return tensors;
}

at::Tensor Engine::grad_norms() {
  const auto& rows = gradients_.table();
  std::vector<kernels::Segment> table;
  for (const std::size_t i : parameters_.present()) {
    table.push_back(gradients_.slot(i).present() ? rows[i] : kernels::Segment{});
  }
  return passes_.norms(table);
}

void Engine::prepare() {
  const PlainMath plain;
  weights.prepare();
  moments.adopt();
}

bool Engine::abort_on(const at::Tensor& flag) {
  aborted_ = flag;
  return true;
}

Engine::Update Engine::update(Peers& peers, double factor, bool is_final, std::int64_t number) {
  using lockstep::detail::Outcome;
  const PlainMath plain;
  weights.end_initialization();
  weights.forget_uses();
  const auto& [tables, recipes] = moments.plan(number);
  Update update;
  for (std::size_t o = 0; o < parameters_.optimizers().size(); ++o) {
    if (!moments.is_fused(o)) update.unfused.push_back(parameters_.optimizers()[o]);
  }
  const bool covers_all = update.unfused.empty() && !layout_.sharded() && !tables.empty();
  const kernels::AddUp add_up = [&](const at::Tensor& sums) {
    if (layout_.sharded()) peers.add_up(sums);
  };
  // With shares, whole gradients get the norm that parts would.
  const kernels::AddUp alone = [](const at::Tensor& /*sums*/) {};
  measure(covers_all && config_.options.shares == 0 ? tables[0] : gradient_table(),
          step_decision(factor, is_final),
          layout_.folds()              ? add_up
          : config_.options.shares > 0 ? alone
                                       : nullptr);
  update.outcome = std::make_shared<Outcome>(Outcome::Kind::attempted, number, status());
  moments.await(update.outcome);
  for (const auto& table : tables) {
    if (table.empty()) continue;
    passes_.update(table, recipes, config_.options.max_grad_value.value_or(kNoLimit), add_up);
  }
  if (layout_.sharded()) list_shards(update);
  if (!update.unfused.empty()) update.results = unfused();
  return update;
}

void Engine::list_shards(Update& update) {
  for (const std::size_t i : moments.planned()) {
    update.sharded.push_back(i);
    update.wholes.push_back(parameters_[i].tensor);
    const Master* master = weights.master_to_update(i);
    if (master == nullptr || master->sharded) continue;
    update.sharded.push_back(i);
    update.wholes.push_back(master->rest);
  }
}

Indices Engine::unfused() const {
  Indices indices = layout_.managed();
  std::erase_if(indices, [&](std::size_t i) { return !is_unfused(i); });
  return indices;
}

/// Meanwhile the parameters are their masters.
Scope Engine::hand_over() {
  const auto plain = std::make_shared<PlainMath>();
  gradients_.allocate_final();
  passes_.rescale(gradient_table(true), config_.options.max_grad_value.value_or(kNoLimit));

  const Indices indices = unfused();
  auto lent = std::make_shared<Scope>(weights.lend_masters(indices));
  std::vector<kernels::Flow> rounded;
  for (const std::size_t i : indices) {
    const at::Tensor& tensor = parameters_[i].tensor;
    const auto& slot = gradients_.slot(i);
    if (!slot.present()) continue;
    // A half weight without a master takes a half gradient.
    const bool rounds = slot.final_view.scalar_type() != tensor.scalar_type();
    tensor.mutable_grad() = rounds ? slot.view.to(tensor.scalar_type()) : slot.final_view;
    if (!rounds || slot.final_view.is_same(slot.view)) continue;
    rounded.push_back({.from = slot.final_view.const_data_ptr(),
                       .to = slot.view.data_ptr(),
                       .size = slot.view.numel(),
                       .to_type = kernels::type_of(slot.view.scalar_type())});
  }
  kernels::blend(rounded, {}, parameters_.device());
  return Scope([plain, end = std::move(lent)]() mutable { end.reset(); });
}

void Engine::detach(Peers& peers) {
  work_.refresh();
  moments.restore(peers);
  weights.restore(&peers);
}

const double* Engine::overflow_flag() const {
  return &static_cast<const kernels::Status*>(passes_.status().const_data_ptr())->overflow;
}

}  // namespace lockstep::amp::detail
