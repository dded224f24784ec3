#pragma once

#include "hooks/host_hooks.h"

namespace lockstep::detail {

/// The learning rates under LrSchedules: each is a base times all of their factors. A rate that is
/// not the one last written here was set by the host or a scheduler, and gives the base anew.
class Rates final : public StepHooks {
 public:
  Rates(const Parameters& parameters, const HostHooks& hooks)
      : parameters_(parameters), hooks_(hooks) {}

  /// It counts while `owner` is in place.
  void add_factor(const HookHandle& owner, std::shared_ptr<double> factor);
  bool has_factors() {
    product();
    return !factors_.empty();
  }
  /// Writes the rates, if a factor has changed or a group is new.
  void apply();
  /// Shows `scheduler` the bases, and takes what it leaves for the new ones.
  void without_factors(const std::function<void()>& scheduler);

  /// On a GPU a step's hooks run late. They leave alone the groups that the host has added since.
  void begin_update() override;
  void before_result() override;
  void result_known(HostCode& host, const StepResult& result) override;
  void recover(Peers& peers, bool failed) override;

  StateDict save() const;
  /// Throws CheckpointError.
  void check(const StateDict& stored) const;
  /// After the optimizers' options, and before apply().
  void load(const StateDict& stored);

 private:
  struct Group {
    double base;
    double written;
    /// What `written` was made with.
    double factor;
    /// Once the rate was set from outside: the highest base so far, or rate that was set. A rate
    /// from the end of a warm-up, set at its start, would otherwise climb a thousandfold.
    double ceiling = 0;
  };

  /// A loaded group, which goes to the one with that parameter. Without a name it goes by its
  /// place.
  struct Loaded {
    std::string parameter;
    std::size_t optimizer;
    std::size_t place;
    Group group;
  };

  double product();
  Group take_loaded(std::size_t optimizer, std::size_t place);
  template <typename Visit>
  void for_each_group(const Visit& visit);

  const Parameters& parameters_;
  const HostHooks& hooks_;
  std::vector<std::pair<HookHandle, std::shared_ptr<double>>> factors_;
  /// For each optimizer.
  std::vector<std::vector<Group>> groups_;
  std::vector<Loaded> loaded_;
  /// For each optimizer: how many groups the last update had, and the later ones' rates.
  std::vector<std::size_t> stepped_;
  std::vector<std::vector<double>> later_rates_;
};

}  // namespace lockstep::detail
