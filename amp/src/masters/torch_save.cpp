#include <lockstep/amp/detail/weights.h>
#include <lockstep/core/detail/text.h>
#include <torch/csrc/jit/serialization/export.h>

namespace lockstep::amp::detail {
namespace {

/// Throws UsageError for one whose precise values are elsewhere.
bool has_master(const c10::IValue& value) {
  const Master* master = value.isTensor() ? Master::of(value.toTensor()) : nullptr;
  if (master == nullptr || !master->was_fp32) return false;
  lockstep::detail::require(!master->sharded, "'", master->name,
                            "' was to be saved, but its master is sharded over ranks, so the file "
                            "would hold rounded values. Save inside fp32_weights(), which all "
                            "ranks enter, or use the plugin's save() or export_weights()");
  return true;
}

bool contains_master(const c10::IValue& value) {
  bool found = false;
  if (value.isList() || value.isTuple() || value.isGenericDict())
    value.visit([&](const c10::IValue& part) { return found = found || has_master(part); });
  return found;
}

/// The writer reads a tensor's bytes without any operator, so this runs just before it.
torch::jit::ExtraFilesMap put_masters_in(const torch::jit::Module& root) {
  // An archive is a module of the writer's own, which has no methods. A script is the host's.
  const bool is_archive = root.get_methods().empty();
  for (const torch::jit::Module& module : root.modules()) {
    for (std::size_t slot = 0; slot < module.num_slots(); ++slot) {
      const c10::IValue value = module._ivalue()->getSlot(slot);
      if (is_archive && contains_master(value)) {
        // It clones each tensor, which reads the masters.
        const c10::AutoGradMode no_grad(false);
        module._ivalue()->setSlot(slot, value.deepcopy());
      }
      if (!has_master(value)) continue;
      const at::Tensor& weight = value.toTensor();
      Master* master = Master::of(weight);
      const at::Tensor values = lockstep::detail::precise(weight).clone();
      if (is_archive) {
        module._ivalue()->setSlot(slot, values.requires_grad_(weight.requires_grad()));
      } else if (weight.is_same(master->parameter())) {
        master->lent = true;
        weight.set_data(values);
      }
    }
  }
  return {};
}

}  // namespace

void save_masters_in_archives() {
  torch::jit::SetExportModuleExtraFilesHook(put_masters_in);
}

}  // namespace lockstep::amp::detail
