#include "hooks/rates.h"

#include <ATen/ops/tensor.h>
#include <lockstep/core/detail/message.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace lockstep::detail {
namespace {

using Options = torch::optim::OptimizerOptions;

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

/// Empty unless it is fp64.
std::vector<double> stored_numbers(const StateDict& stored, const std::string& name) {
  const auto found = stored.tensors.find(name);
  if (found == stored.tensors.end() || found->second.scalar_type() != c10::kDouble) return {};
  const at::Tensor values = found->second.contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

double base_of(double rate, double factor) {
  return factor > 0 ? rate / factor : rate;
}

}  // namespace

void Rates::add_factor(const HookHandle& owner, std::shared_ptr<double> factor) {
  product();
  factors_.emplace_back(owner, std::move(factor));
}

double Rates::product() {
  // A schedule that ends leaves the rates where they are.
  const bool ended =
      std::erase_if(factors_, [](const auto& one) { return !one.first.active(); }) > 0;
  double product = 1;
  for (const auto& [owner, factor] : factors_) product *= *factor;
  if (factors_.empty()) groups_.clear();
  for (auto& groups : groups_) {
    for (Group& group : groups) {
      if (ended) group = {kUnknown, kUnknown, product};
    }
  }
  return product;
}

Rates::Group Rates::take_loaded(std::size_t optimizer, std::size_t place) {
  const auto& real = parameters_.optimizers()[optimizer].get().param_groups()[place];
  const auto found = std::ranges::find_if(loaded_, [&](const Loaded& one) {
    if (one.parameter.empty()) return one.optimizer == optimizer && one.place == place;
    return std::ranges::any_of(real.params(), [&](const at::Tensor& tensor) {
      const auto index = parameters_.index_of(tensor);
      return index && (parameters_[*index].name == one.parameter ||
                       std::ranges::count(parameters_[*index].aliases, one.parameter) > 0);
    });
  });
  if (found == loaded_.end()) return {kUnknown, kUnknown, 1};
  Group group = found->group;
  loaded_.erase(found);
  // Format 1 has only the bases.
  if (std::isnan(group.factor)) group.written = real.options().get_lr();
  return group;
}

template <typename Visit>
void Rates::for_each_group(const Visit& visit) {
  hooks_.share_options();
  groups_.resize(parameters_.optimizers().size());
  for (std::size_t o = 0; o < groups_.size(); ++o) {
    auto& real = parameters_.optimizers()[o].get().param_groups();
    while (groups_[o].size() < real.size()) groups_[o].push_back(take_loaded(o, groups_[o].size()));
    groups_[o].resize(real.size());
    for (std::size_t g = 0; g < real.size(); ++g) visit(groups_[o][g], real[g].options());
  }
  hooks_.share_options();
}

void Rates::apply() {
  const double factor = product();
  if (factors_.empty()) return;
  for_each_group([&](Group& group, Options& options) {
    const double rate = options.get_lr();
    if (rate != group.written) {
      const double highest = group.ceiling > 0 ? group.ceiling : group.base;
      if (!std::isnan(group.written)) group.ceiling = std::max(highest, rate);
      group.base = base_of(rate, group.factor);
    }
    group.written = factor == group.factor ? rate : group.base * factor;
    if (group.ceiling > 0) {
      group.written =
          std::min(group.written, std::max(rate, group.ceiling * std::max(factor, 1.0)));
    }
    group.factor = factor;
    options.set_lr(group.written);
    // A joined rank learns only the rates that result, and must come to the same bits.
    if (group.ceiling > 0 && factor > 0) group.base = group.written / factor;
  });
}

void Rates::without_factors(const std::function<void()>& scheduler) {
  apply();
  if (factors_.empty()) return scheduler();
  for_each_group([](const Group& group, Options& options) { options.set_lr(group.base); });
  const Scope back([this] {
    for_each_group([](Group& group, Options& options) {
      if (const double base = options.get_lr(); base != group.base) {
        group.base = base;
        group.written = base * group.factor;
      }
      options.set_lr(group.written);
    });
  });
  scheduler();
}

void Rates::begin_update() {
  stepped_.clear();
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers())
    stepped_.push_back(optimizer.param_groups().size());
}

void Rates::before_result() {
  later_rates_.assign(stepped_.size(), {});
  if (hooks_.on_update.empty()) return;
  ignoring_errors([this] {
    hooks_.share_options();
    for (std::size_t o = 0; o < stepped_.size(); ++o) {
      const auto& real = parameters_.optimizers()[o].get().param_groups();
      for (std::size_t g = stepped_[o]; g < real.size(); ++g)
        later_rates_[o].push_back(real[g].options().get_lr());
    }
  });
}

void Rates::result_known(HostCode& host, const StepResult& /*result*/) {
  for (std::size_t o = 0; o < later_rates_.size(); ++o) {
    auto& real = parameters_.optimizers()[o].get().param_groups();
    if (later_rates_[o].empty() || real.size() != stepped_[o] + later_rates_[o].size()) continue;
    for (std::size_t g = stepped_[o]; g < real.size(); ++g)
      real[g].options().set_lr(later_rates_[o][g - stepped_[o]]);
    if (o < groups_.size() && groups_[o].size() > stepped_[o]) groups_[o].resize(stepped_[o]);
    host.run([this] { hooks_.share_options(); });
  }
}

/// The rates that a sound rank has given this one would otherwise count as set by the host.
void Rates::recover(Peers& peers, bool failed) {
  product();
  std::vector<double*> numbers;
  for (const auto& [owner, factor] : factors_) numbers.push_back(factor.get());
  for (auto& groups : groups_) {
    for (Group& one : groups)
      numbers.insert(numbers.end(), {&one.base, &one.written, &one.factor, &one.ceiling});
  }
  std::vector<double> own;
  for (const double* number : numbers) {
    if (!failed) own.push_back(*number);
  }
  for (const std::string& message : peers.gather(to_message(own), {})) {
    const auto sound = from_message<std::vector<double>>(message);
    if (sound.size() != numbers.size()) continue;
    for (std::size_t k = 0; k < numbers.size(); ++k) *numbers[k] = sound[k];
    return;
  }
}

StateDict Rates::save() const {
  std::vector<Loaded> all;
  for (std::size_t o = 0; o < groups_.size(); ++o) {
    const auto& real = parameters_.optimizers()[o].get().param_groups();
    for (std::size_t g = 0; g < std::min(groups_[o].size(), real.size()); ++g) {
      const auto index =
          real[g].params().empty() ? std::nullopt : parameters_.index_of(real[g].params()[0]);
      const bool is_named = index && parameters_[*index].origin != NamedTensor::Origin::extra;
      all.push_back({is_named ? parameters_[*index].name : "", o, g, groups_[o][g]});
    }
  }
  all.insert(all.end(), loaded_.begin(), loaded_.end());
  StateDict state;
  for (std::size_t o = 0; o < parameters_.optimizers().size(); ++o) {
    std::vector<double> bases, last;
    for (const auto& [parameter, optimizer, place, group] : all) {
      if (optimizer != o) continue;
      state.values[c10::str(o, '/', bases.size())] = parameter;
      bases.push_back(group.base);
      last.insert(last.end(), {group.written, group.factor, group.ceiling});
    }
    state.tensors[std::to_string(o)] = at::tensor(bases, c10::kDouble);
    state.tensors[c10::str(o, "/last")] = at::tensor(last, c10::kDouble);
  }
  return state;
}

void Rates::check(const StateDict& stored) const {
  for (std::size_t o = 0; o < parameters_.optimizers().size(); ++o) {
    if (stored_numbers(stored, std::to_string(o)).empty()) {
      throw CheckpointError("it holds no schedule's initial learning rates");
    }
  }
}

void Rates::load(const StateDict& stored) {
  product();
  groups_.clear();
  loaded_.clear();
  for (std::size_t o = 0; o < parameters_.optimizers().size(); ++o) {
    const auto bases = stored_numbers(stored, std::to_string(o));
    auto last = stored_numbers(stored, c10::str(o, "/last"));
    while (last.size() < 3 * bases.size()) last.push_back(last.size() % 3 == 2 ? 0 : kUnknown);
    for (std::size_t g = 0; g < bases.size(); ++g) {
      const auto name = stored.values.find(c10::str(o, '/', g));
      loaded_.push_back({name != stored.values.end() ? name->second : "",
                         o,
                         g,
                         {bases[g], last[3 * g], last[3 * g + 1], last[3 * g + 2]}});
    }
  }
}

}  // namespace lockstep::detail
