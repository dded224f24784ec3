#pragma once

#include <lockstep/core/detail/feeds.h>

#include <tuple>
#include <vector>

namespace lockstep::detail {

/// What ranks compare of their samplers.
struct SamplerReport {
  /// Each one's order and rank, and whether it has fed a step.
  std::vector<std::tuple<std::string, int, bool>> samplers;
  /// Of this step's micro-batches, if a rank's loop may run out of batches before the others'.
  std::vector<std::int64_t> epochs;
};

/// Finds the sampler whose batch a backward is of. See Note [Feeds].
class Intake {
 public:
  struct Share {
    /// What makes the mean of the ranks' losses that of the whole batch.
    double weight = 1;
    /// The same for the micro-batch's first batch, in which this rank may have had nothing.
    double first_weight = 1;
  };

  Intake(int ranks, std::int64_t shares) : ranks_(ranks), shares_(shares) {}

  /// What a backward's loss says of its own weight.
  enum class Loss : std::uint8_t { mean, counted, needs_no_weight };
  /// Throws UsageError if the weight of a mean cannot be known. With shares, a host that
  /// `picks_data` by itself may take it from a sampler for one process.
  Share take(Loss loss, bool picks_data);
  /// The loop has done something else with the latest batch.
  void note_validation() const;
  void note_use() const;
  /// Says that the loop runs on this thread.
  void note_thread() { thread_ = std::this_thread::get_id(); }
  /// At each call of step(), and when that step is over.
  void end_micro_batch();
  void end_step() { epochs_.clear(); }
  SamplerReport report() const;

 private:
  void for_each_feed(const std::function<void(const std::shared_ptr<Feed>&)>& visit) const;
  std::shared_ptr<Feed> choose();
  Share weigh(const Feed& feed) const;

  int ranks_;
  std::int64_t shares_;
  std::thread::id thread_ = std::this_thread::get_id();
  std::weak_ptr<Feed> current_;
  /// Those that were running, and had moved, at the last backward.
  std::vector<const Feed*> moving_;
  std::uint64_t last_backward_ = 0;
  std::uint64_t last_micro_batch_ = feed_clock();
  std::vector<std::int64_t> epochs_;
};

}  // namespace lockstep::detail
