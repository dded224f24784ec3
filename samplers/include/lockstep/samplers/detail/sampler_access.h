#pragma once

#include <lockstep/samplers/distributed_sampler.h>

#include <functional>

namespace lockstep::samplers {

/// Hears that a batches() loop opens or closes. It does not throw.
using LoopWatcher = std::function<void(bool opens)>;

/// What a rescue needs to tell an epoch's closing work from its steps.
struct SamplerAccess {
  /// For as long as `watcher` lives.
  static void watch(const DistributedSampler& sampler,
                    const std::shared_ptr<const LoopWatcher>& watcher);
  /// What state() gave on that epoch's last batch.
  static std::string state_at_end_of(const DistributedSampler& sampler, int64_t epoch);
};

}  // namespace lockstep::samplers
