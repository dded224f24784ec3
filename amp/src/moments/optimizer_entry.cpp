#include <lockstep/amp/detail/optimizer_entry.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/rule_types.h>

#include <lockstep/amp/detail/compact.h>

#include "casts/operators.h"

namespace lockstep::amp::detail {
namespace {

void write_moments(const kernels::StateFields& fields, const Moments& moments) {
  if (fields.step != nullptr) *fields.step = moments.step;
  for (std::size_t m = 0; m < moments.tensors.size(); ++m) {
    if (fields.moments[m] != nullptr) *fields.moments[m] = moments.tensors[m];
  }
}

}  // namespace

template <class Rule>
class Attached final : public Rule::State, public AttachedState {
 public:
  using State = typename Rule::State;

  Attached() {
    self_ = this;
    fields_ = Rule::fields(static_cast<State&>(*this));
    if (fields_.step == nullptr) fields_.step = &steps_;
  }

  using State::serialize;
  void serialize(torch::serialize::OutputArchive& archive) const override {
    State plain;
    write_moments(Rule::fields(plain), to_save());
    plain.serialize(archive);
  }
};

Moments read_moments(OptimizerEntry& state) {
  const auto [step, tensors] =
      lockstep::detail::open_state(state).value_or(lockstep::detail::ParameterState{});
  Moments moments{.step = step};
  for (std::size_t m = 0; m < tensors.size(); ++m) moments.tensors[m] = *tensors[m];
  if (auto* attached = dynamic_cast<AttachedState*>(&state)) moments.step = attached->count(0);
  return moments;
}

std::unique_ptr<OptimizerEntry> make_plain(const FusedRule& rule, const Moments& moments) {
  std::unique_ptr<OptimizerEntry> result;
  kernels::Rules::with(rule.number, [&]<class Rule>(Rule) {
    auto state = std::make_unique<typename Rule::State>();
    write_moments(Rule::fields(*state), moments);
    result = std::move(state);
  });
  return result;
}

std::unique_ptr<OptimizerEntry> AttachedState::make(const FusedRule& rule, const Moments& moments,
                                                    std::shared_ptr<Registry> registry,
                                                    std::size_t index, const at::Tensor& like) {
  std::unique_ptr<OptimizerEntry> result;
  kernels::Rules::with(rule.number, [&]<class Rule>(Rule) {
    auto state = std::make_unique<Attached<Rule>>();
    registry->entries[index] = state.get();
    result = std::move(state);
  });
  AttachedState& made = *registry->entries[index];
  write_moments(made.fields_, moments);
  made.registry_ = std::move(registry);
  made.index_ = index;
  for (std::size_t m = 0; m < moments.tensors.size(); ++m) {
    if (!moments.tensors[m].defined()) continue;
    made.data_[m] = lockstep::detail::address_of(moments.tensors[m]);
    if (like.defined()) made.codes_[m] = moments.tensors[m].variable_data();
  }
  if (like.defined()) made.like_ = at::empty_strided(like.sizes(), like.strides(), c10::kMeta);
  return result;
}

AttachedState::~AttachedState() {
  auto& entries = registry_->entries;
  if (index_ < entries.size() && entries[index_] == this) entries[index_] = nullptr;
}

MomentTensors AttachedState::decoded() const {
  MomentTensors tensors;
  for (int m = 0; m < kernels::kMostMoments && fields_.moments[m] != nullptr; ++m) {
    tensors[m] = *fields_.moments[m];
    if (!codes_[m].defined() || !tensors[m].defined() || !codes_[m].is_set_to(tensors[m])) continue;
    watch_weights();
    tensors[m] = lockstep::detail::deferred(
        like_, codes_[m],
        [codes = codes_, m, count = like_.numel()] { return decode_moment(codes, m, 0, count); });
  }
  return tensors;
}

void AttachedState::decode() {
  write_moments(fields_, {count(0), decoded()});
  codes_ = {};
}

Moments AttachedState::to_save() const {
  lockstep::detail::require(!registry_->sharded,
                            "this optimizer's state is sharded over ranks, so torch::save would "
                            "write only a part; use the plugin's save(), or detach() first");
  Moments moments{*fields_.step, decoded()};
  const auto& unread = registry_->unread;
  if (unread && unread->step == last_step && unread->overflowed()) moments.step -= last_counts;
  // A view would write its whole slab.
  for (at::Tensor& tensor : moments.tensors) {
    if (tensor.defined()) tensor = tensor.clone();
  }
  return moments;
}

}  // namespace lockstep::amp::detail
