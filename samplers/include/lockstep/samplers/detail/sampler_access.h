#pragma once

#include <lockstep/samplers/distributed_sampler.h>

#include <functional>

namespace lockstep::samplers {

/// Hears that a batches() loop opens or closes. It does not throw.
using LoopWatcher = std::function<void(bool opens)>;

/// Has a sampler cut each batch into shares, and give each rank one of those in each turn.
struct Dealer {
  int64_t shares;
  /// Before a share is loaded, unless gradients are off. `opens`: it is its loop's first. False
  /// passes it over.
  std::function<bool(int64_t turn, bool opens)> deal;
  /// When a loop closes.
  std::function<void()> rest;
};

/// What a plugin needs for shares, and to tell an epoch's closing work from its steps.
struct SamplerAccess {
  /// From the next loop on, for as long as `dealer` lives.
  static void deal_by(const DistributedSampler& sampler,
                      const std::shared_ptr<const Dealer>& dealer);
  /// For as long as `watcher` lives.
  static void watch(const DistributedSampler& sampler,
                    const std::shared_ptr<const LoopWatcher>& watcher);
  /// What state() gave on that epoch's last batch.
  static std::string state_at_end_of(const DistributedSampler& sampler, int64_t epoch);
};

}  // namespace lockstep::samplers
