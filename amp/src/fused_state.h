#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "host_state.h"
#include "weights.h"

namespace lockstep::amp::detail {

/// The moments of Adam, AdamW and SGD, and the table from which pass 2 updates their parameters.
class FusedState {
 public:
  struct Plan {
    /// One table, and one more for each further time that a parameter is listed in its optimizer.
    std::vector<std::vector<kernels::Segment>> tables;
    std::vector<std::size_t> updated;
  };

  FusedState(const ParameterSet& parameters, const GradientStore& store, Weights& weights);

  /// Allocates moments, and takes in state that the host had, loaded or cleared.
  void adopt();
  /// Counts step `number` for each parameter that has a gradient.
  Plan plan(std::int64_t number);
  void await(std::shared_ptr<const Outcome> outcome) { context_->unsettled = std::move(outcome); }
  /// Takes the counts back if the awaited step overflowed.
  void settle(bool overflowed);

  /// Tensors are "NAME/exp_avg" and so on, and "NAME/step".
  StateDict read(bool keep);
  void check(const StateDict& state) const;
  void load(const StateDict& state);
  /// Collective. Replaces the entries by plain ones.
  void restore();

 private:
  struct Entry {
    /// Of this rank's part, 1-D.
    std::array<at::Tensor, 3> moments;
    /// What the host's entry holds: the same memory, with the parameter's shape unless sharded.
    std::array<at::Tensor, 3> shown;
    bool zero = true;
  };
  struct Group {
    kernels::Hyper hyper;
    int moments = 0;
  };
  using StateMap =
      std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer>().state())>;

  void read_groups();
  std::optional<kernels::Rule> rule_of(std::size_t index) const;
  StateMap& states_of(std::size_t index) const;
  void* key_of(std::size_t index) const { return parameters_[index].tensor.unsafeGetTensorImpl(); }
  std::optional<Moments> host_moments(std::size_t index) const;
  c10::ScalarType state_type(std::size_t index) const;
  int moments_needed(std::size_t index) const;
  void allocate();
  AttachedState& bind(std::size_t index);
  AttachedState& install(std::size_t index, const Moments& values);
  void put_plain(std::size_t index, kernels::Rule rule, const Moments& moments);
  std::vector<std::optional<Moments>> gather(bool keep, bool to_cpu);

  const ParameterSet& parameters_;
  const GradientStore& store_;
  Weights& weights_;
  std::vector<std::optional<kernels::Rule>> rules_;
  std::vector<std::vector<Group>> groups_;
  std::vector<Entry> entries_;
  std::shared_ptr<SaveContext> context_;
  std::vector<std::size_t> counted_;
};

}  // namespace lockstep::amp::detail
