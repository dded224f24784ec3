#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <lockstep/training/detail/step/updater.h>
#include <lockstep/training/detail/step/workspace.h>

namespace lockstep::detail {

namespace {

/// NCCL rounds a half sum at each rank that it passes.
constexpr int kMostRanksInHalf = 8;

Layout::Options layout_options(const Config& config, c10::Device device) {
  const PluginOptions& options = config.options;
  const bool folds = options.shard_gradients && config.ranks > 1;
  return {.fp32 = folds || options.shares > 0 || options.fp32_gradients ||
                  options.accumulation_steps > 1 ||
                  (device.is_cuda() && config.ranks > kMostRanksInHalf),
          .bucket_bytes = options.distributed.bucket_bytes,
          .shard = options.shard_optimizer ? config.rank : 0,
          .shards = options.shard_optimizer ? config.ranks : 1,
          .grain = config.needs_norms || folds ? kernels::kChunkSize : 1,
          .folds = folds,
          .pieces = options.shares > 0 && !folds ? config.ranks : 1};
}

}  // namespace

Workspace::Workspace(Parameters&& of, Config given)
    : config(std::move(given)),
      parameters(std::move(of)),
      layout(parameters, layout_options(config, parameters.device())),
      gradients(parameters, layout, config),
      passes(parameters, layout, gradients, config),
      auditor(parameters, layout, gradients, config),
      starts_in_fp32_(layout.options().fp32) {
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    if (!needs_closure(optimizer)) continue;
    require(parameters.optimizers().size() == 1, type_name(optimizer),
            " moves its parameters while it evaluates the loss, so it cannot share a step with "
            "another optimizer; attach it alone");
    require(config.options.accumulation_steps == 1, type_name(optimizer),
            " needs the whole batch at each evaluation; leave accumulation_steps at 1, and run the "
            "micro-batches inside the closure");
  }
  for (const auto& parameter : parameters.parameters()) {
    if (parameter.groups.size() < 2) continue;
    config.log(c10::str("'", parameter.name, "' is listed ", parameter.groups.size(),
                        " times in its optimizer and is updated that often a step, as in "
                        "torch::optim; to update a tied weight once, build the optimizer from "
                        "lockstep::unique_parameters(model)"));
    break;
  }
}

void Workspace::refresh(Look look) {
  ChangeSet& changes = parameters.scan(look);
  const bool replaced = !changes.replaced.empty();
  layout.extend(changes.replaced);
  if (updater != nullptr) updater->follow_replaced(changes.replaced);
  gradients.follow_replaced(changes.replaced);
  for (const std::size_t i : std::exchange(changes.replaced, {})) {
    passes.follow_replaced(i);
    parameters.note_own_write(i);
  }

  if (updater != nullptr) updater->follow_moved(changes.moved);
  // What follows may refuse, and all ranks must hear of that.
  if (look < Look::optimizers) {
    if (replaced) ignoring_errors([&] { refresh(); });
    return;
  }
  for (const auto& [i, in_forward] : changes.moved) {
    gradients.follow_moved(i);
    parameters.note_own_write(i);
  }
  changes.moved.clear();
  manage_trained();
}

void Workspace::manage_trained() {
  Indices wanted;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    // It has had no gradient of ours since it was displaced, so a backward has reached it.
    const at::Tensor& displaced = parameters[i].displaced;
    if (displaced.defined() && displaced.grad().defined()) parameters.reinstate(i);
    if (parameters[i].is_trained()) layout.manages(i) ? passes.hook(i) : wanted.push_back(i);
  }
  manage(wanted);
}

void Workspace::manage(Indices indices) {
  layout.extend();
  std::ranges::sort(indices);
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  std::erase_if(indices, [&](std::size_t i) { return layout.manages(i); });
  if (indices.empty()) return;
  for (const std::size_t i : indices) {
    if (parameters[i].tensor.requires_grad()) passes.hook(i);
  }
  gradients.manage(indices);
}

void Workspace::set_fp32_gradients(bool on) {
  if (layout.options().fp32 == (on || starts_in_fp32_)) return;
  gradients.set_fp32(on);
  auditor.record();
}

}  // namespace lockstep::detail
