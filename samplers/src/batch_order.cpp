#include "batch_order.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include <algorithm>
#include <string>

namespace lockstep::samplers {
namespace {

// Leaves room to round sizes up.
constexpr int64_t kLargestSize = int64_t{1} << 60;

enum Purpose : uint64_t { kItemOrder, kBucketOrder, kItemStream };

RandomStream stream_for(Purpose purpose, uint64_t seed, int64_t epoch) {
  return RandomStream(seed).fork(purpose).fork(epoch);
}

int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

void require_range(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  throw UsageError(
      std::string("sampler: ") + name + " is " + std::to_string(value) + "; it must be " +
      (value < least ? "at least " + std::to_string(least) : "at most " + std::to_string(most)));
}

}  // namespace

void check_options(const SamplerOptions& options) {
  require_range("dataset_size", options.dataset_size, 1, kLargestSize);
  require_range("global_batch_size", options.global_batch_size, 1, kLargestSize);
  require_range("world_size", options.world_size, 1, kLargestSize);
  require_range("rank", options.rank, 0, options.world_size - 1);
  require_range("batches_per_bucket", options.batches_per_bucket, 1, kLargestSize);
  if (!options.lengths.empty() && std::ssize(options.lengths) != options.dataset_size) {
    throw UsageError("sampler: there are " + std::to_string(options.lengths.size()) +
                     " lengths for " + std::to_string(options.dataset_size) +
                     " items; give one for each");
  }
  if (options.match_python && !options.lengths.empty()) {
    throw UsageError("sampler: Python's sampler has no buckets; give match_python or lengths");
  }
  if (options.match_python && options.global_batch_size % options.world_size != 0) {
    throw UsageError("sampler: match_python needs a global_batch_size that is a multiple of " +
                     std::to_string(options.world_size) + " ranks, not " +
                     std::to_string(options.global_batch_size));
  }
  if (epoch_length(options) == 0) {
    throw UsageError("sampler: Remainder::drop would drop all " +
                     std::to_string(options.dataset_size) +
                     " items; use a smaller batch, or Remainder::pad");
  }
}

int64_t epoch_length(const SamplerOptions& options) {
  const int64_t unit = options.match_python ? options.world_size : options.global_batch_size;
  if (options.remainder == Remainder::pad) return divide_up(options.dataset_size, unit) * unit;
  if (options.remainder == Remainder::drop) return options.dataset_size / unit * unit;
  return options.dataset_size;
}

int64_t batch_count(const SamplerOptions& options) {
  return divide_up(epoch_length(options), options.global_batch_size);
}

int64_t batch_length(const SamplerOptions& options, int64_t batch) {
  return std::min(options.global_batch_size,
                  epoch_length(options) - batch * options.global_batch_size);
}

RandomStream item_stream(uint64_t seed, int64_t epoch, size_t item) {
  return stream_for(kItemStream, seed, epoch).fork(item);
}

BatchOrder::BatchOrder(const SamplerOptions& options, int64_t epoch)
    : options_(options),
      epoch_(epoch),
      permutation_(options.dataset_size, stream_for(kItemOrder, options.seed, epoch)) {
  if (!options.match_python || !options.shuffle) return;
  const at::Tensor order =
      at::randperm(options.dataset_size, at::detail::createCPUGenerator(options.seed + epoch),
                   at::dtype(at::kLong));
  python_order_.assign(order.const_data_ptr<int64_t>(),
                       order.const_data_ptr<int64_t>() + options.dataset_size);
}

size_t BatchOrder::item_at(int64_t position) const {
  position %= options_.dataset_size;
  if (!options_.shuffle) return position;
  return options_.match_python ? python_order_[position] : permutation_(position);
}

std::vector<size_t> BatchOrder::items_from(int64_t position, int64_t count) const {
  std::vector<size_t> items(count);
  for (size_t& item : items) item = item_at(position++);
  return items;
}

std::vector<size_t> BatchOrder::batch(int64_t index) {
  // The remainder is not sorted, or Remainder::drop would always drop long items.
  if (!options_.lengths.empty() && index < options_.dataset_size / options_.global_batch_size) {
    return batch_by_length(index);
  }
  return items_from(index * options_.global_batch_size, batch_length(options_, index));
}

std::vector<size_t> BatchOrder::batch_by_length(int64_t index) {
  const int64_t width = options_.global_batch_size;
  const int64_t bucket = index / options_.batches_per_bucket;
  const int64_t first = bucket * options_.batches_per_bucket;
  const int64_t batches =
      std::min(options_.batches_per_bucket, options_.dataset_size / width - first);
  if (bucket != bucket_index_) {
    bucket_ = items_from(first * width, batches * width);
    std::stable_sort(bucket_.begin(), bucket_.end(),
                     [&](size_t a, size_t b) { return options_.lengths[a] < options_.lengths[b]; });
    bucket_index_ = bucket;
  }
  int64_t slot = index - first;
  if (options_.shuffle) {
    slot = Permutation(batches, stream_for(kBucketOrder, options_.seed, epoch_).fork(bucket))(slot);
  }
  return {bucket_.begin() + slot * width, bucket_.begin() + (slot + 1) * width};
}

}  // namespace lockstep::samplers
