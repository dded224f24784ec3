#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/plugin/hooks.h>

#include "plugin_impl.h"

namespace lockstep::hooks {

using detail::require;

WeightAverage::WeightAverage(Plugin& plugin, double decay, const std::string& name)
    : plugin_(plugin), decay_(decay) {
  require(decay >= 0 && decay < 1, "the weight average's decay is ", decay,
          "; it must be at least 0 and below 1");
  auto& host = detail::PluginAccess::impl(plugin);
  const auto load = [this, &host](const StateDict& stored) {
    auto before = std::exchange(average_, {});
    sources_.clear();
    ordered_.clear();
    early_step_ = 0;
    const detail::Parameters all = host.parameters.rescanned();
    for (const std::size_t i : all.present()) {
      const std::string& key = all[i].name;
      const at::Tensor tensor = all[i].stored_in(stored);
      if (!tensor.defined() || !all[i].takes(tensor)) continue;
      average_[key] = tensor.to(plugin_.world().device(), tensor.scalar_type(), false, true);
      sources_[key] = {i, all[i].revision};
      // A swap that is under way holds the old tensor.
      if (before.contains(key)) before[key].set_data(std::exchange(average_[key], before[key]));
    }
  };
  const HookHandle state = plugin.add_state(name, {[this] { return weights(); }, {}, load});
  hooks_.add(state);
  host.hooks.require_shared(state, "decay of '" + name + "'", detail::exact(decay));
  hooks_.add(plugin.on_update(
      [this](const StepResult& result) {
        if (std::exchange(early_step_, 0) != result.step()) update(nullptr);
      },
      Timing::late));
  hooks_.add(host.hooks.on_resize.add([this, &host](std::size_t index,
                                                    const amp::detail::Resize& how) {
    const detail::NamedTensor& entry = host.parameters[index];
    const auto source = sources_.find(entry.name);
    if (source == sources_.end() || source->second != std::pair(index, entry.revision - 1)) return;
    source->second.second = entry.revision;
    const at::Tensor& average = average_.at(entry.name);
    average.set_data(detail::laid_out(how.values(average), entry.tensor, average.scalar_type()));
  }));
  hooks_.add(plugin.on_step([this, &host](const StepResult& result) {
    // A prompt hook may yet write to the weights, and the next forward waits for it anyway.
    if (!host.step.has_unread_result() || host.hooks.has_prompt_hook()) return;
    // Only the host can decide that an average starts.
    forget_replaced();
    if (ordered_.size() != host.parameters.size()) return plugin_.synchronize();
    update(host.engine.overflow_flag());
    early_step_ = result.step();
  }));
}

void WeightAverage::forget_replaced() {
  const auto& parameters = detail::PluginAccess::impl(plugin_).parameters;
  if (std::exchange(revision_, parameters.revision()) == parameters.revision()) return;
  std::erase_if(sources_, [&](const auto& source) {
    const auto& [index, revision] = source.second;
    if (index >= parameters.size() ||
        (parameters[index].name == source.first && parameters[index].revision == revision)) {
      return false;
    }
    average_.erase(source.first);
    ordered_.clear();
    return true;
  });
}

/// Does nothing while that flag on the device is set.
void WeightAverage::update(const double* skip) {
  const auto& parameters = detail::PluginAccess::impl(plugin_).parameters;
  forget_replaced();
  ordered_.resize(parameters.size());
  std::vector<kernels::Flow> flows;
  std::vector<at::Tensor> spares;
  flows.reserve(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    // The weights rather than the masters, which may be sharded; their rounding averages out.
    at::Tensor weight = parameters[i].tensor;
    if (!(weight.is_floating_point() || weight.is_complex()) || parameters[i].is_gone()) continue;
    // The host has resized it since the step that this update is of.
    if (weight.sizes() != c10::IntArrayRef(parameters[i].shape)) continue;
    if (!weight.is_non_overlapping_and_dense())
      weight = spares.emplace_back(weight.detach().contiguous());
    const auto dtype = c10::promoteTypes(weight.scalar_type(), c10::kFloat);
    at::Tensor& average = ordered_[i];
    if (!average.defined() || average.scalar_type() != dtype || average.sizes() != weight.sizes() ||
        average.strides() != weight.strides() || average.device() != weight.device()) {
      const auto [place, is_new] = average_.try_emplace(parameters[i].name, weight);
      average = place->second = detail::laid_out(place->second, weight, dtype);
      sources_[parameters[i].name] = {i, parameters[i].revision};
      if (is_new) continue;
    }
    const auto type = kernels::type_of(detail::real_type(average));
    flows.push_back({.from = weight.const_data_ptr(),
                     .onto = average.const_data_ptr(),
                     .to = average.data_ptr(),
                     .size = detail::real_count(weight),
                     .from_type = kernels::type_of(detail::real_type(weight)),
                     .onto_type = type,
                     .to_type = type});
  }
  kernels::blend(flows, {.mix = kernels::Mix::average, .rate = 1 - decay_, .skip = skip},
                 parameters.device());
}

Scope WeightAverage::swap_in() {
  auto& host = detail::PluginAccess::impl(plugin_);
  host.deliver();
  // What was written to the masters belongs to the weights that are put aside.
  if (!host.swaps.active()) host.engine.before_forward();
  host.step.take_replacements(false);
  forget_replaced();
  detail::WeightSwaps::Values values;
  for (const auto& [name, parameter] : plugin_.named_parameters()) {
    const auto found = average_.find(name);
    if (found != average_.end()) values.emplace_back(parameter, found->second);
  }
  return host.swaps.swap_in(std::move(values));
}

StateDict WeightAverage::weights() {
  auto& host = detail::PluginAccess::impl(plugin_);
  host.deliver();
  host.step.take_replacements(false);
  forget_replaced();
  StateDict state;
  for (const auto& [name, tensor] : average_) {
    state.tensors[name] = detail::to_stored(detail::snapshot(tensor, tensor.scalar_type()));
  }
  return state;
}

}  // namespace lockstep::hooks
