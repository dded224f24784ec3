#include <ATen/ATen.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>
#include <lockstep/plugin/hooks.h>

#include <algorithm>
#include <cmath>

namespace lockstep::hooks {
namespace {

using detail::require;

std::string json_number(double value) {
  return std::isfinite(value) ? detail::exact(value) : "null";
}

}  // namespace

WeightAverage::WeightAverage(Plugin& plugin, double decay, const std::string& name)
    : plugin_(plugin), decay_(decay) {
  require(decay >= 0 && decay < 1, "the weight average's decay is ", decay,
          "; it must be at least 0 and below 1");
  const auto check = [this](const StateDict& stored) {
    for (const auto& [key, parameter] : plugin_.named_parameters()) {
      const auto found = stored.tensors.find(key);
      if (found != stored.tensors.end() && found->second.sizes() != parameter.sizes()) {
        throw CheckpointError("its average of '" + key + "' has another shape");
      }
    }
  };
  const auto load = [this](const StateDict& stored) {
    average_.clear();
    for (const auto& [key, tensor] : stored.tensors) {
      average_[key] = tensor.to(plugin_.world().device(), tensor.scalar_type(), false, true);
    }
  };
  hooks_.add(plugin.add_state(name, {[this] { return weights(); }, check, load}));
  hooks_.add(plugin.on_update([this](const StepResult&) { update(); }));
}

void WeightAverage::update() {
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> values;
  for (const auto& [name, parameter] : plugin_.named_parameters()) {
    if (!parameter.is_floating_point()) continue;
    // The weights rather than the masters, which may be sharded; their rounding averages out.
    const at::Tensor value =
        parameter.detach().to(c10::promoteTypes(parameter.scalar_type(), c10::kFloat));
    const auto [place, is_new] = average_.try_emplace(name);
    if (is_new) {
      place->second = value.clone();
    } else if (value.scalar_type() != parameter.scalar_type()) {
      // At once, so that only one widened copy lives at a time.
      place->second.lerp_(value, 1 - decay_);
    } else {
      averages.push_back(place->second);
      values.push_back(value);
    }
  }
  if (!averages.empty()) at::_foreach_lerp_(averages, values, 1 - decay_);
}

Scope WeightAverage::swap_in() {
  plugin_.synchronize();
  std::vector<std::pair<at::Tensor, at::Tensor>> originals;
  for (const auto& [name, parameter] : plugin_.named_parameters()) {
    const auto found = average_.find(name);
    if (found == average_.end()) continue;
    originals.emplace_back(parameter.detach(), parameter.detach().clone());
    parameter.detach().copy_(found->second);
  }
  return Scope([originals = std::move(originals)] {
    for (const auto& [parameter, original] : originals) parameter.copy_(original);
  });
}

StateDict WeightAverage::weights() {
  plugin_.synchronize();
  StateDict state;
  for (const auto& [name, tensor] : average_) {
    state.tensors[name] = detail::snapshot(tensor, tensor.scalar_type());
  }
  return state;
}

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
  hooks_.add(plugin.on_update([this](const StepResult&) { apply(); }));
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

MetricsLog::MetricsLog(Plugin& plugin, std::vector<std::string> names,
                       std::function<void(const std::string&)> sink)
    : plugin_(plugin), names_(std::move(names)), sink_(std::move(sink)), sums_(names_.size()) {
  std::vector<std::string> taken{"step", "grad_norm", "loss_scale", "skipped"};
  for (const auto& name : names_) {
    const bool plain = std::none_of(
        name.begin(), name.end(), [](unsigned char c) { return c == '"' || c == '\\' || c < ' '; });
    require(plain && std::count(taken.begin(), taken.end(), name) == 0, "the metric name '", name,
            "' is taken, or has a quote, backslash or control character; choose another");
    taken.push_back(name);
  }
  hooks_.add(plugin.on_step([this](const StepResult& result) { write(result); }));
}

void MetricsLog::record(const std::string& name, const at::Tensor& value, std::int64_t count) {
  const auto found = std::find(names_.begin(), names_.end(), name);
  require(found != names_.end(), "'", name, "' is no metric of this log; it has ",
          detail::list_names(names_, 20));
  require(count >= 0, "metric '", name, "' was given a count of ", count, "; it must be 0 or more");
  if (count == 0) return;
  require(value.defined() && value.numel() == 1, "metric '", name, "' must have one element");
  Sum& sum = sums_[found - names_.begin()];
  const at::Tensor term = value.detach().sum(c10::kDouble) * count;
  sum = {sum.total.defined() ? sum.total + term : term, sum.count + count};
}

void MetricsLog::write(const StepResult& result) {
  std::vector<double> numbers;
  for (const Sum& sum : std::exchange(sums_, std::vector<Sum>(names_.size()))) {
    numbers.push_back(sum.count > 0 ? sum.total.item<double>() : 0);
    numbers.push_back(static_cast<double>(sum.count));
  }
  // One collective for all: the ratio of two means over ranks is the ratio of the sums.
  const at::Tensor means = plugin_.world().mean(at::tensor(numbers, c10::kDouble), 1, "MetricsLog");
  if (!plugin_.world().is_main()) return;
  std::string line = "{\"step\":" + std::to_string(result.step());
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const double* pair = means.const_data_ptr<double>() + 2 * i;
    line += ",\"" + names_[i] + "\":" + json_number(pair[0] / pair[1]);
  }
  sink_(line + ",\"grad_norm\":" + json_number(result.grad_norm()) +
        ",\"loss_scale\":" + json_number(result.loss_scale()) +
        ",\"skipped\":" + (result.skipped() ? "true}" : "false}"));
}

}  // namespace lockstep::hooks
