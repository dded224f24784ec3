#pragma once

#include <lockstep/ddp/world.h>
#include <lockstep/samplers/distributed_sampler.h>

#include <span>

#include "data/corpus.h"
#include "settings.h"

namespace lockstep::vocoder {

using Examples = std::vector<reference_models::Example>;

/// Collective. Opens the run's data, each rank screening a part of it. Throws UsageError on all
/// ranks unless they have the same settings and clips, and memory for the model.
std::unique_ptr<Corpus> open_corpus(const World& world, const Settings& settings, Log log);

/// An endless series of full global batches, which do not depend on the number of ranks.
class Batches {
 public:
  Batches(const Corpus& corpus, const Settings& settings, int rank, int ranks);

  const samplers::DistributedSampler& sampler() const { return sampler_; }

  /// Passes this rank's share of each batch, which may be empty, until `use` returns false.
  void feed(const std::function<bool(const Examples&)>& use);

  /// The whole batch of a step, counted from 1.
  Examples global(int64_t step) const { return crops(step, 0); }

  /// For data-dependent initialisation: the clips of the first batch, cropped anew. On the very
  /// samples that ActNorm has centred, its gradient is rounding noise. Adam would make a full step
  /// of that, in a direction that depends on the number of ranks.
  Examples for_initialization() const { return crops(1, 1); }

 private:
  Examples crops(int64_t step, uint64_t variation) const;

  const Corpus* corpus_;
  int64_t workers_;
  samplers::DistributedSampler sampler_;
};

/// Joins examples into [batch, ...] tensors on `device`.
reference_models::Example stack(std::span<const reference_models::Example> examples,
                                c10::Device device);

}  // namespace lockstep::vocoder
