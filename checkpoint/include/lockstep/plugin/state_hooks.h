#pragma once

#include <lockstep/core/state_dict.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace lockstep {

/// What added state declares, so that one rank alone can save it after a fault. All but the first
/// say that its `save` makes no collective call, and gives the same on all ranks. Live or settled
/// state of more than 16 MiB must not change between two loops over an added sampler, or a rescue
/// may hold only a part of that work.
enum class Rescue : std::uint8_t {
  impossible,
  /// It is copied at the end of each step, and again at the next precision scope.
  noted,
  /// It is copied only at the end of each step, since it moves when a batch is fetched.
  position,
  /// It is saved only after the fault. It changes only in on_update and on_overflow, or between
  /// steps. On GPUs each step then waits for its transfers, so that no fault can take it back.
  live,
  /// The same without that wait. Between steps it changes only after synchronize().
  settled
};

/// How a hook's or a program's own state goes into checkpoints. Each function gets only that state.
struct StateHooks {
  /// Runs on all ranks, and each gets its own result back. What is the same as rank 0's is stored
  /// once. If only rank 0 gives anything, all get that.
  std::function<StateDict()> save{};
  /// Optional. Throws if the state does not fit, before anything has been loaded.
  std::function<void(const StateDict&)> check{};
  /// Runs on all ranks, after the weights and optimizers have been loaded.
  std::function<void(const StateDict&)> load{};
  Rescue rescue = Rescue::impossible;
  /// Optional. Like `check`, for state that must fit the checkpoint's own weights. Those may be on
  /// the meta device.
  std::function<void(const StateDict& state, const StateDict& weights)> check_weights{};
  /// Optional. Runs in place of `load` if the state differed between ranks, and their number is
  /// another now. It gets each saved rank's. Without it, a new rank gets rank 0's.
  std::function<void(const std::vector<StateDict>& parts)> load_parts{};
};

}  // namespace lockstep
