#pragma once

// Note [Feeds]
//
// The mean of the ranks' losses is the batch's only if their shares are equal, and the shares are
// one batch only if the ranks' samplers agree. A loop need not tell its plugin about its sampler,
// and a sampler knows no World. So each sampler posts here what it has
// dealt out, and a step looks that up.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>

namespace lockstep::detail {

/// A weight is this rank's items over the mean of all ranks'. Moments are from feed_clock().
struct Feed {
  /// "key=value" words, which are the same for samplers that share out the same batches.
  std::string order;
  int rank = 0;
  int ranks = 1;
  double first_weight = 1;
  /// The first batch does not divide evenly. The last has other weights, or leaves some rank
  /// without an item.
  bool is_uneven = false;
  bool varies = false;
  bool ends_short = false;
  /// If it deals each batch out in so many, weights are over their mean.
  std::int64_t shares = 0;

  /// A loop is going over `epoch`. If it is `direct`, only the loader's requests are known, and not
  /// the loop's end. They have run `dry` once there was no batch left.
  bool open = false;
  bool direct = false;
  bool dry = false;
  std::int64_t epoch = 0;
  std::int64_t requests = 0;
  /// Batches dealt with gradients on, since a backward, a step or a validation last took note.
  std::int64_t unclaimed = 0;
  /// Of the latest batch.
  double weight = 1;
  std::uint64_t moved = 0;
  std::thread::id thread{};
  /// When this rank last got an empty share, and the share before it.
  std::uint64_t emptied = 0;
  std::uint64_t before_empty = 0;

  /// What steps have found: it has fed one; its requests do not run ahead of the backward passes;
  /// and the loop counts its samples by itself.
  bool trained = false;
  bool keeps_pace = false;
  bool is_counted = false;
};

/// It is listed for as long as the result lives.
std::shared_ptr<Feed> post_feed(Feed feed);
/// These two hold the one lock over all feeds.
void edit_feed(Feed& feed, const std::function<void(Feed&)>& edit);
void for_each_feed(int ranks, const std::function<void(const std::shared_ptr<Feed>&)>& visit);

/// Each call gives a higher number.
std::uint64_t feed_clock();

}  // namespace lockstep::detail
