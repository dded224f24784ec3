#include <ATen/ops/tensor.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/plugin/hooks.h>

#include <cmath>

namespace lockstep::hooks {

using detail::require;

LrSchedule::LrSchedule(Plugin& plugin, std::function<double(std::int64_t)> factor,
                       const std::string& name)
    : plugin_(plugin), factor_(std::move(factor)), initial_(plugin.optimizers().size()) {
  require(static_cast<bool>(factor_), "the schedule is an empty std::function; pass a callable");
  const auto save = [this] {
    StateDict state;
    for (std::size_t o = 0; o < initial_.size(); ++o) {
      state.tensors[std::to_string(o)] = at::tensor(initial_[o], c10::kDouble);
    }
    return state;
  };
  const auto load = [this](const StateDict& stored) {
    for (std::size_t o = 0; o < initial_.size(); ++o) {
      const at::Tensor rates = stored.tensors.at(std::to_string(o)).contiguous();
      initial_[o].assign(rates.const_data_ptr<double>(),
                         rates.const_data_ptr<double>() + rates.numel());
    }
    apply();
  };
  const auto check = [this](const StateDict& stored) {
    for (std::size_t o = 0; o < initial_.size(); ++o) {
      const auto found = stored.tensors.find(std::to_string(o));
      if (found == stored.tensors.end() || found->second.scalar_type() != c10::kDouble) {
        throw CheckpointError("it holds no schedule's initial learning rates");
      }
    }
  };
  hooks_.add(plugin.add_state(name, {save, check, load}));
  hooks_.add(plugin.on_update([this](const StepResult&) { apply(); }, Timing::late));
  apply();
}

void LrSchedule::apply() {
  const std::int64_t updates = plugin_.updates();
  const double factor = factor_(updates);
  require(std::isfinite(factor) && factor >= 0, "the schedule gave the factor ", factor, " after ",
          updates, " updates; it must be finite and not negative");
  for (std::size_t o = 0; o < initial_.size(); ++o) {
    auto& groups = plugin_.optimizers()[o].get().param_groups();
    for (std::size_t g = 0; g < groups.size(); ++g) {
      if (g == initial_[o].size()) initial_[o].push_back(groups[g].options().get_lr());
      groups[g].options().set_lr(initial_[o][g] * factor);
    }
  }
}

}  // namespace lockstep::hooks
