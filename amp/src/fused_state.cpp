#include <lockstep/amp/detail/fused_state.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/optimizers.h>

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

/// A dynamic_cast across the hierarchy would take longer than a small tensor's update.
AttachedState* as_attached(Rule rule, torch::optim::OptimizerParamState& state) {
  return with_state_type(rule, [&]<typename State>(State*) -> AttachedState* {
    return typeid(state) == typeid(Attached<State>) ? static_cast<Attached<State>*>(&state)
                                                    : nullptr;
  });
}

void* element(void* data, kernels::Type type, std::int64_t index) {
  const int bytes = type == kernels::Type::f64 ? 8 : type == kernels::Type::f32 ? 4 : 2;
  return static_cast<char*>(data) + index * bytes;
}

}  // namespace

FusedState::FusedState(Workspace& work, Weights& weights)
    : parameters_(work.parameters),
      layout_(work.layout),
      gradients_(work.gradients),
      weights_(weights),
      context_(std::make_shared<SaveContext>()) {
  context_->sharded = layout_.sharded();
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    rules_.push_back(lockstep::detail::fused_rule(optimizer));
  }
}

/// Returns whether the groups need other moments than they did.
bool FusedState::read_groups() {
  entries_.resize(parameters_.size());
  groups_.resize(rules_.size());
  bool changed = false;
  for (std::size_t o = 0; o < rules_.size(); ++o) {
    const auto rule = rules_[o];
    if (!rule) continue;
    const auto& groups = parameters_.optimizers()[o].get().param_groups();
    groups_[o].resize(groups.size());
    for (std::size_t g = 0; g < groups.size(); ++g) {
      const auto [hyper, moments] = read_hyper(*rule, groups[g].options());
      changed = changed || groups_[o][g].moments != moments;
      groups_[o][g] = {hyper, moments};
    }
  }
  return changed;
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
  if (!rule_of(index) || !layout_.manages(index)) return 0;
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
      if (state_type(i) == dtype) size += lockstep::detail::padded(layout_.own(i).size);
    }
    const at::Tensor slab =
        kernels::flat_zeros(size, at::dtype(dtype).device(parameters_.device()));
    std::int64_t offset = 0;
    for (const auto& [i, m] : missing) {
      if (state_type(i) != dtype) continue;
      const at::Tensor run = slab.narrow(0, offset, layout_.own(i).size);
      offset += lockstep::detail::padded(run.numel());
      entries_[i].moments[m] = run;
      entries_[i].shown[m] = layout_.sharded()
                                 ? run.variable_data()
                                 : lockstep::detail::shaped(run, parameters_[i].tensor);
    }
  }
  rows_layout_.reset();
}

void FusedState::build_rows() {
  rows_.assign(parameters_.size(), {});
  for (const std::size_t i : layout_.managed()) {
    if (c10::isComplexType(layout_[i].dtype)) continue;
    rows_[i] = {.master = weights_.master_data(i),
                .size = layout_.own(i).size,
                .weight_type = kernels::type_of(layout_[i].dtype)};
    for (int m = 0; m < 3; ++m) {
      if (entries_[i].moments[m].defined()) rows_[i].state[m] = entries_[i].moments[m].data_ptr();
    }
  }
  rows_layout_ = layout_.hash();
}

void FusedState::adopt() {
  read_groups();
  if (std::exchange(revision_, parameters_.revision()) != parameters_.revision()) {
    for (std::size_t i = 0; i < entries_.size(); ++i) {
      const std::int64_t revision = parameters_[i].revision;
      if (entries_[i].revision != revision) entries_[i] = {.revision = revision};
    }
    rows_layout_.reset();
  }
  // The entries lie all over the heap. One at a time, their cache misses would add up.
  for (const torch::optim::Optimizer& optimizer : parameters_.optimizers()) {
    for (const auto& [key, state] : optimizer.state()) {
      __builtin_prefetch(state.get());
      __builtin_prefetch(reinterpret_cast<const char*>(state.get()) + 64);
    }
  }
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    lockstep::detail::require(
        !rule_of(i) || !parameters_[i].tensor.is_complex(), "'", parameters_[i].name,
        "' is complex, and was added to an optimizer that is fused; add it before attaching");
    const int needed = moments_needed(i);
    if (needed > 0 && !entries_[i].moments[needed - 1].defined()) allocate();
    entries_[i].attached = rule_of(i) ? bind(i) : nullptr;
  }
  if (rows_layout_ != layout_.hash()) build_rows();
}

/// The parameter's entry in the host's optimizer, if it has one. One that is not ours is replaced.
AttachedState* FusedState::bind(std::size_t index) {
  Entry& entry = entries_[index];
  const auto found = states_of(index).find(key_of(index));
  if (found == states_of(index).end()) return nullptr;
  AttachedState* attached = as_attached(*rule_of(index), *found->second);
  if (attached != nullptr && attached->context == context_ && attached->holds(entry.shown)) {
    return attached;
  }
  const Moments values = host_moments(index).value_or(Moments{});
  for (int m = 0; m < 3; ++m) {
    const at::Tensor& value = values.tensors[m];
    if (!value.defined() || value.is_same(entry.shown[m])) continue;
    lockstep::detail::require(
        value.sizes() == parameters_[index].tensor.sizes(), "the optimizer's state for '",
        parameters_[index].name, "' has shape ", value.sizes(), " and the parameter ",
        parameters_[index].tensor.sizes(),
        "; give the moments the parameter's new shape, erase that state, or use the plugin's "
        "resize(). Sharded moments need resize(), and are whole again only after detach()");
    if (!entry.moments[m].defined()) allocate();
  }
  return &install(index, values);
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

const FusedState::Tables& FusedState::plan(std::int64_t number) {
  // A joined rank has taken the others' options and layout since.
  if (read_groups() || rows_layout_ != layout_.hash()) adopt();
  const auto& gradients = gradients_.table();
  planned_.clear();
  for (auto& table : tables_) table.clear();
  for (const std::size_t i : layout_.managed()) {
    if (!gradients_.slot(i).present() || !rule_of(i)) continue;
    planned_.push_back(i);
    const NamedTensor& parameter = parameters_[i];
    if (tables_.size() < parameter.groups.size()) tables_.resize(parameter.groups.size());
    const std::int64_t begin = layout_.own(i).begin;
    AttachedState*& state = entries_[i].attached;
    for (std::size_t repeat = 0; repeat < parameter.groups.size(); ++repeat) {
      const Group& group = groups_[parameter.optimizer][parameter.groups[repeat]];
      kernels::Segment& segment = tables_[repeat].emplace_back(rows_[i]);
      segment.grad_type = gradients[i].grad_type;
      segment.grad = element(gradients[i].grad, segment.grad_type, begin);
      // The host may give a weight other memory at any time.
      segment.weight = element(parameter.tensor.data_ptr(), segment.weight_type, begin);
      segment.hyper = group.hyper;
      std::fill(segment.state + group.moments, segment.state + 3, nullptr);
      if (group.moments > 0) {
        if (state == nullptr) state = &install(i, {});
        if (std::exchange(state->last_step, number) != number) state->last_counts = 0;
        segment.step = state->count(1);
        ++state->last_counts;
      }
      if (segment.size == 0) tables_[repeat].pop_back();
    }
  }
  return tables_;
}

void FusedState::book(bool overflowed) {
  const auto outcome = std::exchange(context_->unread, nullptr);
  if (!overflowed) return;
  for (const std::size_t i : planned_) {
    const auto rule = rule_of(i);
    if (!rule) continue;
    const auto found = states_of(i).find(key_of(i));
    if (found == states_of(i).end()) continue;
    AttachedState* attached = as_attached(*rule, *found->second);
    if (attached == nullptr || attached->last_step != outcome->step) continue;
    // A parameter that has never been updated has no entry, as in torch::optim.
    if (attached->count(-attached->last_counts) == 0) states_of(i).erase(found);
  }
}

}  // namespace lockstep::amp::detail
