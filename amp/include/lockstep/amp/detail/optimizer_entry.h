#pragma once

// The entries that a fused optimizer's state() holds while attached: the optimizer's own types,
// made of views of our slabs, so that the host can read, save and replace them as it always could.

#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/rules/rule.h>
#include <lockstep/training/detail/model/optimizers.h>
#include <lockstep/training/detail/step/outcome.h>

#include <array>
#include <memory>

namespace lockstep::amp::detail {

using lockstep::detail::FusedRule;
using OptimizerEntry = torch::optim::OptimizerParamState;
using MomentTensors = std::array<at::Tensor, kernels::kMostMoments>;

/// An entry's content, whatever the rule. One that counts no steps has taken at least one.
struct Moments {
  std::int64_t step = 0;
  MomentTensors tensors{};
};

/// The tensors are the entry's own, so they may be coded or a shard's.
Moments read_moments(OptimizerEntry& state);
std::unique_ptr<OptimizerEntry> make_plain(const FusedRule& rule, const Moments& moments);

class AttachedState;

/// What entries share with their plugin, which they may outlive.
struct Registry {
  bool sharded = false;
  /// The step that has been counted although it may yet turn out to have overflowed.
  std::shared_ptr<const lockstep::detail::Outcome> unread;
  /// For each parameter, its entry. An entry takes itself out when the host destroys it.
  std::vector<AttachedState*> entries;
};

/// The part of an entry that does not depend on its rule.
class AttachedState {
 public:
  /// Enters it as parameter `index`'s. If the moments are coded, `like` has the shape and strides
  /// that they stand for.
  static std::unique_ptr<OptimizerEntry> make(const FusedRule& rule, const Moments& moments,
                                              std::shared_ptr<Registry> registry, std::size_t index,
                                              const at::Tensor& like);
  virtual ~AttachedState();
  AttachedState(const AttachedState&) = delete;
  AttachedState& operator=(const AttachedState&) = delete;

  bool is(const OptimizerEntry* state) const { return state == self_; }
  /// Whether the host has left these tensors in place, and given none of them other memory.
  bool holds(const MomentTensors& tensors) const {
    bool same = true;
    for (std::size_t m = 0; m < tensors.size(); ++m) {
      if (fields_.moments[m] == nullptr) break;
      same = same && fields_.moments[m]->is_same(tensors[m]) &&
             (!tensors[m].defined() || lockstep::detail::address_of(tensors[m]) == data_[m]);
    }
    return same;
  }
  /// Adds to the step count, and returns it.
  std::int64_t count(std::int64_t steps) { return *fields_.step += steps; }
  /// From now on it holds fp32, which the optimizer itself can step. That takes memory only once it
  /// is used. Not for shards.
  void decode();

  /// How much of the count comes from which step, and whether that step made the entry.
  std::int64_t last_step = 0;
  std::int64_t last_counts = 0;
  bool fresh = false;

 protected:
  AttachedState() = default;
  /// Copies, as of the last step that did not overflow.
  Moments to_save() const;

 private:
  template <class Rule>
  friend class Attached;

  MomentTensors decoded() const;

  kernels::StateFields fields_;
  std::array<std::uintptr_t, kernels::kMostMoments> data_{};
  const OptimizerEntry* self_ = nullptr;
  /// For a State that has no count of its own.
  std::int64_t steps_ = 0;
  std::shared_ptr<Registry> registry_;
  std::size_t index_ = 0;
  /// The same memory as the entry's tensors at first, if they are coded.
  MomentTensors codes_;
  at::Tensor like_;
};

}  // namespace lockstep::amp::detail
