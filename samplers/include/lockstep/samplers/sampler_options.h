#pragma once

#include <cstdint>
#include <vector>

namespace lockstep::samplers {

/// What becomes of the items that do not fill an epoch's last global batch.
enum class Remainder : std::uint8_t {
  /// They make a short batch, in which some ranks may get nothing. Each item counts once.
  exact,
  /// The epoch's first items are repeated to fill the batch.
  pad,
  /// They are left out; with shuffling, other ones each epoch.
  drop,
};

/// All ranks give the same options, but for `rank`.
struct SamplerOptions {
  /// The number of items in the data set.
  int64_t dataset_size = 0;
  /// The number of items in a batch over all ranks. It need not be a multiple of `world_size`.
  int64_t global_batch_size = 0;
  int rank = 0;
  int world_size = 1;
  uint64_t seed = 0;
  bool shuffle = true;
  Remainder remainder = Remainder::exact;
  /// Each item's length. When given, a batch holds items of similar length.
  std::vector<int64_t> lengths{};
  /// How many batches are sorted by length together. More means less padding and less variety.
  int64_t batches_per_bucket = 32;
  /// Gives each rank the indices of Python's `torch.utils.data.DistributedSampler`, whose
  /// `drop_last` is `Remainder::drop` and whose default is `Remainder::pad`. As there, the epoch is
  /// rounded to a multiple of `world_size`, and shuffling takes 8 bytes an item.
  bool match_python = false;
};

}  // namespace lockstep::samplers
