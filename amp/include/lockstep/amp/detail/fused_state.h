#pragma once

#include <lockstep/amp/detail/host_state.h>
#include <lockstep/amp/detail/weights.h>

#include <array>
#include <memory>
#include <optional>
#include <vector>

namespace lockstep::amp::detail {

/// The moments of Adam, AdamW and SGD, and the table from which pass 2 updates their parameters.
class FusedState {
 public:
  /// One table, and one more for each further time that a parameter is listed in its optimizer.
  using Tables = std::vector<std::vector<kernels::Segment>>;

  FusedState(Workspace& work, Weights& weights);

  /// Allocates moments, and takes in state that the host had or loaded. Throws UsageError if that
  /// does not fit.
  void adopt();
  /// After adopt(): counts step `number` for each parameter that has a gradient.
  const Tables& plan(std::int64_t number);
  /// Those parameters.
  const Indices& planned() const { return planned_; }
  void await(std::shared_ptr<const lockstep::detail::Outcome> outcome) {
    context_->unread = std::move(outcome);
  }
  /// Takes the counts back if the awaited step overflowed.
  void book(bool overflowed);
  bool is_fused(std::size_t optimizer) const { return rules_[optimizer].has_value(); }

  /// Tensors are "NAME/exp_avg" and so on, and "NAME/step".
  StateDict read(Peers& peers, const Keep& keep);
  void check(const StateDict& state, const StateDict& weights) const;
  void load(const StateDict& state);
  /// Replaces the entries by plain ones, or only that parameter's until the next adopt().
  void restore(Peers& peers, std::optional<std::size_t> only = {});

 private:
  struct Entry {
    /// Of this rank's part, 1-D.
    std::array<at::Tensor, 3> moments{};
    /// What the host's entry holds: the same memory, with the parameter's shape unless sharded.
    std::array<at::Tensor, 3> shown{};
    bool zero = true;
    std::int64_t revision = 0;
    /// The host's entry as adopt() found it, if there was one.
    AttachedState* attached = nullptr;
  };
  struct Group {
    kernels::Hyper hyper;
    int moments = 0;
  };
  using StateMap =
      std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer>().state())>;

  bool read_groups();
  std::optional<kernels::Rule> rule_of(std::size_t index) const;
  StateMap& states_of(std::size_t index) const;
  void* key_of(std::size_t index) const { return parameters_[index].tensor.unsafeGetTensorImpl(); }
  std::optional<Moments> host_moments(std::size_t index) const;
  c10::ScalarType state_type(std::size_t index) const;
  int moments_needed(std::size_t index) const;
  void allocate();
  void build_rows();
  AttachedState* bind(std::size_t index);
  AttachedState& install(std::size_t index, const Moments& values);
  void put_plain(std::size_t index, kernels::Rule rule, const Moments& moments);
  std::vector<std::optional<Moments>> gather(
      Peers& peers, const std::function<at::Tensor(std::size_t, int, const at::Tensor&)>& keep,
      std::optional<std::size_t> only = {});

  const Parameters& parameters_;
  const Layout& layout_;
  Gradients& gradients_;
  Weights& weights_;
  std::vector<std::optional<kernels::Rule>> rules_;
  std::vector<std::vector<Group>> groups_;
  std::vector<Entry> entries_;
  std::shared_ptr<SaveContext> context_;
  /// For each parameter, what its row has in every step. They are for this layout.
  std::vector<kernels::Segment> rows_;
  std::optional<std::uint64_t> rows_layout_;
  Tables tables_;
  Indices planned_;
  std::int64_t revision_ = 0;
};

}  // namespace lockstep::amp::detail
