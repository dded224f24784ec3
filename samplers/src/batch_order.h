#pragma once

#include <lockstep/samplers/random_stream.h>
#include <lockstep/samplers/sampler_options.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "permutation.h"

namespace lockstep::samplers {

/// Throws UsageError.
void check_options(const SamplerOptions& options);

/// The number of items in an epoch, after padding or dropping.
int64_t epoch_length(const SamplerOptions& options);
int64_t batch_count(const SamplerOptions& options);
int64_t batch_length(const SamplerOptions& options, int64_t batch);

RandomStream item_stream(uint64_t seed, int64_t epoch, size_t item);

/// The global batches of one epoch.
class BatchOrder {
 public:
  /// Keeps a reference to `options`.
  BatchOrder(const SamplerOptions& options, int64_t epoch);

  int64_t epoch() const { return epoch_; }
  std::vector<size_t> batch(int64_t index);

 private:
  size_t item_at(int64_t position) const;
  std::vector<size_t> items_from(int64_t position, int64_t count) const;
  std::vector<size_t> batch_by_length(int64_t index);

  const SamplerOptions& options_;
  int64_t epoch_;
  Permutation permutation_;
  std::vector<int64_t> python_order_;
  int64_t bucket_index_ = -1;
  std::vector<size_t> bucket_;
};

}  // namespace lockstep::samplers
