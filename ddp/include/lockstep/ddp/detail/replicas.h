#pragma once

#include <lockstep/ddp/options.h>
#include <lockstep/ddp/world.h>
#include <lockstep/training/detail/peers.h>

#include <memory>
#include <string>
#include <vector>

namespace lockstep::detail {

/// The Peers of a World's ranks, which keep their copies of the models equal. All calls that take
/// a site are collective.
class Replicas : public Peers {
 public:
  using Peers::Peers;

  /// Compares the ranks, also on these "name = value" lines, and copies rank 0's parameters and
  /// buffers.
  static std::unique_ptr<Replicas> attach(const World& world, Workspace& work,
                                          const ddp::Options& options,
                                          std::vector<std::string> settings, const CallSite& site);

  virtual void initialize(const std::function<void()>& action, const CallSite& site) = 0;
  /// Throws DivergenceError if the replicas' weights differ.
  virtual void compare(const std::string& call, std::int64_t steps, const CallSite& site) = 0;

  /// Throws DivergenceError, with the first line that differs and the remedy.
  virtual void require_alike(const std::string& call, const std::vector<std::string>& lines,
                             const std::string& remedy, const CallSite& site) = 0;

  /// What each rank's reducer has learnt, a row each. A gradient that comes late is rounded
  /// differently, so an exact resume needs this. Rows that do not fit are ignored.
  virtual at::Tensor schedules(const CallSite& site) = 0;
  /// This rank's row for all of them.
  virtual at::Tensor own_schedules() = 0;
  virtual void set_schedules(const at::Tensor& all) = 0;
};

/// `options` for one of this world's ranks. Throws UsageError.
StepOptions distribute(StepOptions options, const World& world, const ddp::Options& distributed);

}  // namespace lockstep::detail
