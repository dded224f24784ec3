#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/step/intake.h>

#include <algorithm>
#include <utility>

#include "step/step_errors.h"

namespace lockstep::detail {
namespace {

void note_pace(Feed& feed) {
  if (feed.requests == 1 && !feed.dry) feed.keeps_pace = true;
}

bool is_running(const Feed& feed) {
  return feed.open && !feed.dry;
}

/// Its loop was left after one batch, as by a function that returns the next one.
bool is_left(const Feed& feed) {
  return !feed.open && !feed.direct && !feed.dry && feed.unclaimed <= 1;
}

/// A loader that runs ahead has batches in flight when it has run dry.
bool is_at_work(const Feed& feed) {
  return is_running(feed) || (feed.open && feed.trained && !feed.keeps_pace);
}

}  // namespace

void Intake::for_each_feed(const std::function<void(const std::shared_ptr<Feed>&)>& visit) const {
  if (ranks_ > 1 || shares_ > 0) detail::for_each_feed(ranks_, visit);
}

/// Other samplers may have moved too, as for validation or a look at one batch.
std::shared_ptr<Feed> Intake::choose() {
  const auto current = current_.lock();
  std::shared_ptr<Feed> chosen;
  std::tuple<bool, bool, bool, bool, bool, bool, std::uint64_t> best;
  for_each_feed([&](const std::shared_ptr<Feed>& feed) {
    note_pace(*feed);
    const bool has_moved = feed->moved > last_backward_;
    const bool is_current = feed == current;
    const bool is_in_use = is_current && last_backward_ > last_micro_batch_;
    if (is_at_work(*feed) ? !has_moved && !is_current : feed->unclaimed == 0 && !is_in_use) return;
    const std::tuple claim(has_moved && (is_at_work(*feed) || is_left(*feed)), is_in_use, has_moved,
                           is_current, feed->trained, !feed->direct, feed->moved);
    if (chosen && claim < best) return;
    chosen = feed;
    best = claim;
  });
  return chosen;
}

Intake::Share Intake::weigh(const Feed& feed) const {
  const bool is_latest = feed.open ? feed.keeps_pace : is_left(feed);
  if (!is_latest || feed.thread != thread_) {
    require(
        !feed.varies && (feed.direct || !feed.ends_short) && (!feed.is_uneven || is_at_work(feed)),
        kShareUnknown);
    return {feed.first_weight, feed.first_weight};
  }
  require(feed.weight > 0, kShareEmpty);
  const bool began_empty =
      shares_ == 0 && feed.before_empty < last_micro_batch_ && last_micro_batch_ < feed.emptied;
  return {feed.weight, began_empty ? 0 : feed.weight};
}

Intake::Share Intake::take(Loss loss, bool picks_data) {
  const std::shared_ptr<Feed> chosen = choose();
  current_ = chosen;
  Feed own;
  bool is_disputed = false;
  if (chosen) edit_feed(*chosen, [&](Feed& feed) { own = feed; });
  const auto were_moving = std::exchange(moving_, {});
  for_each_feed([&](const std::shared_ptr<Feed>& feed) {
    feed->unclaimed = 0;
    const bool is_moving = is_running(*feed) && feed->moved > last_backward_;
    if (is_moving) moving_.push_back(feed.get());
    // Another that moves with each backward feeds it too.
    const bool joins_in = is_moving && std::ranges::count(were_moving, feed.get()) > 0;
    is_disputed = is_disputed || (joins_in && feed->weight != own.weight);
    if (feed != chosen && !joins_in) return;
    feed->trained = true;
    feed->is_counted = feed->is_counted || loss == Loss::counted;
  });
  last_backward_ = feed_clock();
  require(!chosen || shares_ == 0 || own.shares == shares_ || (picks_data && ranks_ == 1),
          kSamplerWithoutShares);
  if (!chosen || loss != Loss::mean || own.is_counted) return {};
  require(!is_disputed, kSharesDiffer);
  return weigh(own);
}

void Intake::note_validation() const {
  for_each_feed([](const std::shared_ptr<Feed>& feed) {
    if (feed->open) feed->unclaimed = 0;
  });
}

void Intake::note_use() const {
  for_each_feed([](const std::shared_ptr<Feed>& feed) {
    note_pace(*feed);
    feed->unclaimed = 0;
  });
}

void Intake::end_micro_batch() {
  note_thread();
  note_use();
  last_micro_batch_ = feed_clock();
  if (const auto current = current_.lock()) {
    edit_feed(*current, [&](const Feed& feed) {
      if (feed.direct && feed.ends_short) epochs_.push_back(feed.epoch);
    });
  }
}

SamplerReport Intake::report() const {
  SamplerReport report{.samplers = {}, .epochs = epochs_};
  for_each_feed([&](const std::shared_ptr<Feed>& feed) {
    report.samplers.emplace_back(feed->order, feed->rank, feed->trained);
  });
  return report;
}

}  // namespace lockstep::detail
