#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/step/intake.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "step/step_errors.h"

namespace lockstep::detail {

bool Intake::is_current(const std::shared_ptr<Feed>& feed) const {
  return std::ranges::any_of(current_, [&](const auto& one) { return one.lock() == feed; });
}

Intake::Share Intake::take(bool needs_weight) {
  // A feed that has run dry may have a loader with batches in flight, or may only have validated.
  // So those that are surely running come first, and of each kind those that have just moved.
  int best = 0;
  std::vector<std::shared_ptr<Feed>> chosen;
  for_each_feed(ranks_, [&](const std::shared_ptr<Feed>& feed) {
    if (feed->direct && feed->requests == 1 && !feed->dry) feed->keeps_pace = true;
    const bool has_moved = feed->moved > last_backward_;
    if (!feed->open || (feed->dry && feed->keeps_pace) || !(has_moved || is_current(feed))) return;
    const int claim = (feed->dry ? 0 : 2) + (has_moved ? 1 : 0);
    if (claim > best) chosen.clear();
    best = std::max(best, claim);
    if (claim == best) chosen.push_back(feed);
  });
  last_backward_ = feed_clock();
  current_.assign(chosen.begin(), chosen.end());

  std::optional<Share> share;
  for (const auto& one : chosen) {
    edit_feed(*one, [&](Feed& feed) {
      feed.trained = true;
      if (!needs_weight) return;
      const bool is_known = feed.thread == thread_ && (!feed.direct || feed.keeps_pace);
      require(is_known || !feed.varies, kShareUnknown);
      const double weight = is_known ? feed.weight : feed.first_weight;
      require(!share || share->weight == weight, kSharesDiffer);
      const bool began_empty =
          is_known && feed.before_empty < last_micro_batch_ && last_micro_batch_ < feed.emptied;
      share = {weight, began_empty ? 0 : weight};
    });
  }
  return share.value_or(Share{});
}

void Intake::end_micro_batch() {
  note_thread();
  last_micro_batch_ = feed_clock();
  for_each_feed(ranks_, [&](const std::shared_ptr<Feed>& feed) {
    if (feed->direct && feed->ends_short && is_current(feed)) epochs_.push_back(feed->epoch);
  });
}

SamplerReport Intake::report() const {
  SamplerReport report{.samplers = {}, .epochs = epochs_};
  for_each_feed(ranks_, [&](const std::shared_ptr<Feed>& feed) {
    report.samplers.emplace_back(feed->order, feed->rank, feed->trained);
  });
  return report;
}

}  // namespace lockstep::detail
