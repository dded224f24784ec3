#pragma once

#include <lockstep/amp/detail/optimizer_entry.h>
#include <lockstep/amp/detail/weights.h>

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace lockstep::amp::detail {

/// The moments of the fused optimizers, and the tables from which pass 2 updates their parameters.
class FusedState {
 public:
  struct Tables {
    /// One table, and one more for each further time that a parameter is listed in its optimizer.
    std::vector<std::vector<kernels::Segment>> segments;
    std::vector<kernels::Recipe> recipes;
  };

  FusedState(Workspace& work, Weights& weights);
  /// Leaves the host's entries with moments that their optimizer can step, unless they are sharded.
  ~FusedState();
  FusedState(const FusedState&) = delete;
  FusedState& operator=(const FusedState&) = delete;

  /// These start again from what the host has put in their entries.
  void follow_replaced(const std::set<std::size_t>& indices);
  /// Allocates moments, and takes in state that the host had or loaded. Throws UsageError if that
  /// does not fit.
  void adopt();
  /// After adopt(): counts step `number` for each parameter that has a gradient.
  const Tables& plan(std::int64_t number);
  /// Those parameters.
  const Indices& planned() const { return planned_; }
  void await(std::shared_ptr<const lockstep::detail::Outcome> outcome) {
    registry_->unread = std::move(outcome);
  }
  /// Takes the counts back if the awaited step overflowed.
  void take_result(bool overflowed);
  /// Null for one that takes its own step.
  const FusedRule* rule_for(std::size_t optimizer) const { return rules_[optimizer]; }
  bool is_fused(std::size_t optimizer) const { return rules_[optimizer] != nullptr; }

  /// This rank's part of a parameter's state, as it lies in memory.
  struct Held {
    std::size_t index;
    const FusedRule& rule;
    std::int64_t step;
    const MomentTensors& moments;
    bool coded;
  };
  /// Of the parameters that have any.
  std::vector<Held> held();

  struct Start {
    std::size_t index;
    /// It need not have the parameter yet.
    int optimizer;
    std::int64_t step;
    /// A bit for each.
    unsigned moments;
  };
  /// No parameter has any state afterwards.
  void clear();
  /// Gives these parameters state with moments of zero, for write() to fill in. That takes runs of
  /// this rank's part, which start with a coded block.
  void start(const std::vector<Start>& starts);
  void write(std::size_t index, std::int64_t first, const MomentTensors& runs);
  /// Replaces the entries by plain ones, or only that parameter's until the next adopt().
  void restore(Peers& peers, std::optional<std::size_t> only = {});

 private:
  using StateMap =
      std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer>().state())>;
  struct Entry {
    /// Where the host has the entry. Null unless the parameter is in a fused optimizer.
    StateMap* states = nullptr;
    void* key = nullptr;
    /// What the host's entry holds: the memory of `moments`, with the parameter's shape unless it
    /// is sharded or coded.
    MomentTensors shown{};
    /// Of this rank's part, 1-D.
    MomentTensors moments{};
    bool coded = false;
    bool zero = true;
    /// From start(): its optimizer, until that has the parameter, and the moments that it has.
    int awaited_by = -1;
    unsigned started = 0;
  };
  struct Group {
    const FusedRule* rule = nullptr;
    const torch::optim::OptimizerOptions* options = nullptr;
    unsigned moments = 0;
    /// The step count for which this step last needed a recipe, and that recipe.
    std::pair<std::int64_t, std::int32_t> latest{-1, 0};
    std::map<std::int64_t, std::int32_t> recipes{};
  };
  /// One update of a parameter, with what its segment has in every step.
  struct Listing {
    std::size_t index;
    std::uint32_t repeat;
    std::uint32_t group;
    kernels::Segment segment;
  };
  /// What the entries and listings were made for.
  using Outline = std::array<std::uint64_t, 3>;

  Outline outline() const;
  void read_groups();
  void rebuild();
  bool entries_moved();
  /// No map has a null key.
  void forget_places() { places_.assign(1, {}); }
  void list_updates();
  std::int32_t recipe_for(Group& group, std::int64_t step);
  int optimizer_of(std::size_t index) const;
  const FusedRule* rule_of(std::size_t index) const;
  OptimizerEntry* host_entry(std::size_t index) const;
  c10::ScalarType state_type(std::size_t index) const;
  unsigned moments_needed(std::size_t index) const;
  void allocate();
  void show(std::size_t index, int moment);
  bool is_ours(std::size_t index, int moment, const at::Tensor& value) const;
  void bind(std::size_t index);
  AttachedState& install(std::size_t index, const Moments& values);
  at::Tensor own_moment(std::size_t index, int moment) const;
  void gather(Peers* peers, const Indices& indices,
              const std::function<void(std::size_t, int, const at::Tensor&)>& use) const;
  Indices with_entries() const;

  const Workspace& work_;
  const Config& config_;
  Parameters& parameters_;
  const Layout& layout_;
  lockstep::detail::Gradients& gradients_;
  Weights& weights_;
  std::vector<const FusedRule*> rules_;
  /// Of all optimizers, and where each one's start.
  std::vector<Group> groups_;
  std::vector<std::size_t> first_groups_;
  std::vector<Entry> entries_;
  /// Has the entries of awaited parameters, since add_param_group() refuses one that has any.
  StateMap awaited_;
  std::shared_ptr<Registry> registry_;
  /// The keys and entries of the optimizers' maps, in their order.
  std::vector<std::pair<const void*, const void*>> places_;
  std::vector<Listing> listings_;
  std::optional<Outline> outline_;
  Tables tables_;
  Indices planned_;
};

}  // namespace lockstep::amp::detail
