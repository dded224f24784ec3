#pragma once

#include <lockstep/training/detail/model/parameters.h>

namespace lockstep::detail {

/// Which parameters are in which groups, by name.
struct Roster {
  struct Group {
    std::vector<std::string> members{};
    std::vector<double> options{};
    /// As the host made the group.
    std::vector<double> first_options{};

    bool has_members_of(const Group& other) const;
  };
  struct Optimizer {
    /// Its type, without namespaces.
    std::string kind{};
    std::vector<Group> groups{};
  };

  static Roster of(const Parameters& parameters);
  static bool is_in(const StateDict& state);
  /// Throws CheckpointError.
  static Roster read(const StateDict& state);
  void write(StateDict& state) const;
  /// The kinds, and the groups' sizes.
  std::string describe() const;

  std::vector<Optimizer> optimizers{};
  /// The parameters that have gradient slots, which decides how sums over ranks round.
  std::vector<std::string> managed{};
};

/// Puts the optimizers of `state`, and their groups, in the order of those with the same members in
/// `own`. Further groups follow, if they `may_wait`. Throws CheckpointError.
Roster put_in_order(StateDict& state, const Roster& own, bool may_wait);

/// For an optimizer that saves an archive of its own. Throws CheckpointError.
void require_saved_order(const std::string& kind, const Roster::Group& own,
                         const Roster::Group& saved);

/// Where an optimizer that is not fused has the bytes of its own save().
inline std::string archive_name(std::size_t optimizer) {
  return "optimizers/archive" + std::to_string(optimizer);
}

/// Throws CheckpointError unless it is 1-D and contiguous, and has that type and any such size.
const at::Tensor& stored_vector(const StateDict& state, const std::string& name,
                                c10::ScalarType dtype, std::optional<std::int64_t> size = {});

}  // namespace lockstep::detail
