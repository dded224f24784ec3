#include "fused_state.h"

#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/kernels/detail/tensors.h>
#include <lockstep/kernels/detail/text.h>

#include <algorithm>

namespace lockstep::amp::detail {
namespace {

using kernels::Rule;

template <typename AdamLike>
std::pair<kernels::Hyper, int> adam_hyper(Rule rule, const torch::optim::OptimizerOptions& given) {
  const auto& options = dynamic_cast<const AdamLike&>(given);
  return {{.rule = rule,
           .lr = options.lr(),
           .weight_decay = options.weight_decay(),
           .beta1 = std::get<0>(options.betas()),
           .beta2 = std::get<1>(options.betas()),
           .eps = options.eps()},
          options.amsgrad() ? 3 : 2};
}

/// A group's options, and how many moments they need.
std::pair<kernels::Hyper, int> read_hyper(Rule rule, const torch::optim::OptimizerOptions& given) {
  if (rule == Rule::adam) return adam_hyper<torch::optim::AdamOptions>(rule, given);
  if (rule == Rule::adamw) return adam_hyper<torch::optim::AdamWOptions>(rule, given);
  const auto& options = dynamic_cast<const torch::optim::SGDOptions&>(given);
  return {{.rule = rule,
           .nesterov = options.nesterov(),
           .lr = options.lr(),
           .weight_decay = options.weight_decay(),
           .momentum = options.momentum(),
           .dampening = options.dampening()},
          options.momentum() != 0 ? 1 : 0};
}

void* element(const at::Tensor& tensor, std::int64_t index) {
  return static_cast<char*>(tensor.data_ptr()) + index * tensor.element_size();
}

}  // namespace

FusedState::FusedState(const ParameterSet& parameters, const GradientStore& store, Weights& weights)
    : parameters_(parameters),
      store_(store),
      weights_(weights),
      context_(std::make_shared<SaveContext>()) {
  context_->sharded = weights.sharded();
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    rules_.push_back(lockstep::detail::fused_rule(optimizer));
  }
}

void FusedState::read_groups() {
  entries_.resize(parameters_.size());
  groups_.assign(rules_.size(), {});
  for (std::size_t o = 0; o < rules_.size(); ++o) {
    const auto rule = rules_[o];
    if (!rule) continue;
    for (const auto& group : parameters_.optimizers()[o].get().param_groups()) {
      const auto [hyper, moments] = read_hyper(*rule, group.options());
      groups_[o].push_back({hyper, moments});
    }
  }
}

std::optional<Rule> FusedState::rule_of(std::size_t index) const {
  const int optimizer = parameters_[index].optimizer;
  return optimizer < 0 ? std::nullopt : rules_[optimizer];
}

FusedState::StateMap& FusedState::states_of(std::size_t index) const {
  return parameters_.optimizers()[parameters_[index].optimizer].get().state();
}

std::optional<Moments> FusedState::host_moments(std::size_t index) const {
  const auto rule = rule_of(index);
  if (!rule) return std::nullopt;
  const auto found = states_of(index).find(key_of(index));
  if (found == states_of(index).end()) return std::nullopt;
  return with_state_type(*rule, [&]<typename State>(State*) {
    return read_moments(dynamic_cast<const State&>(*found->second));
  });
}

c10::ScalarType FusedState::state_type(std::size_t index) const {
  return c10::promoteTypes(parameters_[index].tensor.scalar_type(), c10::kFloat);
}

int FusedState::moments_needed(std::size_t index) const {
  const NamedTensor& parameter = parameters_[index];
  if (!rule_of(index) || store_.slot(index).buffer < 0) return 0;
  int needed = 0;
  for (const std::size_t g : parameter.groups) {
    needed = std::max(needed, groups_[parameter.optimizer][g].moments);
  }
  return needed;
}

/// Everything that is missing comes from one new slab for each dtype. Old slabs never move.
void FusedState::allocate() {
  std::vector<std::pair<std::size_t, int>> missing;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto existing = host_moments(i);
    for (int m = 0; m < 3; ++m) {
      const bool needed = m < moments_needed(i) || (existing && existing->tensors[m].defined());
      if (needed && !entries_[i].moments[m].defined()) missing.emplace_back(i, m);
    }
  }
  for (const auto dtype : {c10::kFloat, c10::kDouble}) {
    std::int64_t size = 0;
    for (const auto& [i, m] : missing) {
      if (state_type(i) == dtype) size += lockstep::detail::padded(weights_.own(i).size);
    }
    const at::Tensor slab =
        kernels::flat_zeros(size, at::dtype(dtype).device(parameters_.device()));
    std::int64_t offset = 0;
    for (const auto& [i, m] : missing) {
      if (state_type(i) != dtype) continue;
      const at::Tensor run = slab.narrow(0, offset, weights_.own(i).size);
      offset += lockstep::detail::padded(run.numel());
      entries_[i].moments[m] = run;
      entries_[i].shown[m] =
          weights_.sharded() ? run : lockstep::detail::shaped(run, parameters_[i].tensor);
    }
  }
}

void FusedState::adopt() {
  read_groups();
  allocate();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (host_moments(i)) bind(i);
  }
}

/// The parameter's entry in the host's optimizer, which is made if it is missing or is not ours.
AttachedState& FusedState::bind(std::size_t index) {
  Entry& entry = entries_[index];
  const auto found = states_of(index).find(key_of(index));
  if (found != states_of(index).end()) {
    auto* attached = dynamic_cast<AttachedState*>(found->second.get());
    if (attached != nullptr && attached->context == context_ && attached->holds(entry.shown)) {
      return *attached;
    }
  }
  const Moments values = host_moments(index).value_or(Moments{});
  for (int m = 0; m < 3; ++m) {
    const at::Tensor& value = values.tensors[m];
    if (!value.defined() || value.is_same(entry.shown[m])) continue;
    lockstep::detail::require(
        value.sizes() == parameters_[index].tensor.sizes(), "the optimizer's state for '",
        parameters_[index].name, "' has shape ", value.sizes(), " and the parameter ",
        parameters_[index].tensor.sizes(),
        "; it is of another model, or is left from a sharded plugin that was not detached");
    if (!entry.moments[m].defined()) allocate();
  }
  return install(index, values);
}

AttachedState& FusedState::install(std::size_t index, const Moments& values) {
  Entry& entry = entries_[index];
  for (int m = 0; m < 3; ++m) {
    const at::Tensor& value = values.tensors[m];
    if (!entry.moments[m].defined() || value.is_same(entry.shown[m])) continue;
    if (value.defined()) {
      entry.moments[m].copy_(weights_.part_of(index, value, state_type(index)));
    } else if (!entry.zero) {
      entry.moments[m].zero_();
    }
  }
  entry.zero = false;
  return with_state_type(
      rule_of(index).value_or(Rule::sgd), [&]<typename State>(State*) -> AttachedState& {
        auto attached = std::make_unique<Attached<State>>(Moments{values.step, entry.shown});
        attached->context = context_;
        AttachedState& result = *attached;
        states_of(index)[key_of(index)] = std::move(attached);
        return result;
      });
}

FusedState::Plan FusedState::plan(std::int64_t number) {
  read_groups();
  Plan plan;
  plan.tables.emplace_back().reserve(store_.managed().size());
  std::vector<AttachedState*> states;
  // Whatever can throw comes before the first count.
  for (const std::size_t i : store_.managed()) {
    if (!store_.slot(i).present || !rule_of(i)) continue;
    const int needed = moments_needed(i);
    if (needed > 0 && !entries_[i].moments[needed - 1].defined()) allocate();
    plan.updated.push_back(i);
    states.push_back(needed > 0 ? &bind(i) : nullptr);
  }

  counted_.clear();
  for (std::size_t k = 0; k < states.size(); ++k) {
    const std::size_t i = plan.updated[k];
    const NamedTensor& parameter = parameters_[i];
    const at::Tensor& gradient = store_.gradient(i);
    const at::Tensor& master = weights_.master(i);
    const Weights::Range own = weights_.own(i);
    if (states[k] != nullptr) {
      states[k]->last_step = number;
      states[k]->last_counts = 0;
      counted_.push_back(i);
    }
    plan.tables.resize(std::max(plan.tables.size(), parameter.groups.size()));
    for (std::size_t repeat = 0; repeat < parameter.groups.size(); ++repeat) {
      const Group& group = groups_[parameter.optimizer][parameter.groups[repeat]];
      kernels::Segment segment{.grad = element(gradient, own.begin),
                               .weight = element(parameter.tensor, own.begin),
                               .master = master.defined() ? master.data_ptr<float>() : nullptr,
                               .size = own.size,
                               .grad_type = kernels::type_of(gradient.scalar_type()),
                               .weight_type = kernels::type_of(parameter.tensor.scalar_type()),
                               .hyper = group.hyper};
      for (int m = 0; m < group.moments; ++m) segment.state[m] = entries_[i].moments[m].data_ptr();
      if (group.moments > 0) {
        segment.step = states[k]->count(1);
        ++states[k]->last_counts;
      }
      if (own.size > 0) plan.tables[repeat].push_back(segment);
    }
  }
  return plan;
}

void FusedState::settle(bool overflowed) {
  context_->unsettled.reset();
  const auto counted = std::exchange(counted_, {});
  if (!overflowed) return;
  for (const std::size_t i : counted) {
    if (!rule_of(i)) continue;
    const auto found = states_of(i).find(key_of(i));
    if (found == states_of(i).end()) continue;
    auto* attached = dynamic_cast<AttachedState*>(found->second.get());
    // A parameter that has never been updated has no entry, as in torch::optim.
    if (attached != nullptr && attached->count(-attached->last_counts) == 0) {
      states_of(i).erase(found);
    }
  }
}

}  // namespace lockstep::amp::detail
