#include <c10/core/GradMode.h>
#include <lockstep/core/detail/feeds.h>
#include <lockstep/samplers/detail/sampler_access.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "batch_order.h"
#include "sampler_state.h"

namespace lockstep::samplers {

struct DistributedSampler::Impl {
  // How far a batches() loop has come. It is Ended when the position moved under it.
  enum class Loop { None, Opening, Running, Ended };

  explicit Impl(SamplerOptions given) : options(std::move(given)), order(describe_order(options)) {
    const int64_t ranks = options.world_size;
    const int64_t first = batch_length(options, 0);
    const int64_t last = batch_length(options, batch_count(options) - 1);
    // Ranks that have one item each weigh the same.
    const bool is_even = first % ranks == 0 && (last % ranks == 0 || last < ranks);
    feed = detail::post_feed({.order = order,
                              .rank = options.rank,
                              .ranks = options.world_size,
                              .first_weight = weight_of(0, 0),
                              .is_uneven = first % ranks != 0,
                              .varies = last != first && !is_even,
                              .ends_short = last < ranks});
  }

  // A batch is cut into so many parts, of which each rank gets one in each turn.
  int64_t parts() const { return shares > 0 ? shares : options.world_size; }
  int64_t turns() const { return (parts() - 1) / options.world_size + 1; }
  int64_t part_in(int64_t of_turn) const { return of_turn * options.world_size + options.rank; }

  // How many of a batch's first `count` items are this rank's in that turn.
  int64_t own_among(int64_t count, int64_t of_turn) const {
    return part_in(of_turn) < parts() ? (count + parts() - 1 - part_in(of_turn)) / parts() : 0;
  }

  double weight_of(int64_t batch, int64_t of_turn) const {
    const int64_t length = batch_length(options, batch);
    return static_cast<double>(own_among(length, of_turn) * parts()) / static_cast<double>(length);
  }

  // The loop, or else its loader, has asked for this batch. See Note [Feeds].
  void post(std::optional<int64_t> batch) const {
    detail::edit_feed(*feed, [&](detail::Feed& now) {
      const uint64_t before = std::exchange(now.moved, detail::feed_clock());
      now.thread = std::this_thread::get_id();
      ++now.requests;
      now.dry = !batch;
      if (!batch) return;
      now.open = now.open || !now.direct;
      now.unclaimed += c10::GradMode::is_enabled() ? 1 : 0;
      now.weight = weight_of(*batch, turn);
      if (now.weight == 0) std::tie(now.before_empty, now.emptied) = std::pair(before, now.moved);
    });
  }

  BatchOrder& plan_for(int64_t epoch) {
    if (!plan || plan->epoch() != epoch) plan.emplace(options, epoch);
    return *plan;
  }

  Position checked(const std::string& state) const {
    const Position saved = parse_state(order, state);
    if (saved.batch < batch_count(options)) return saved;
    // With match_python, an epoch's last batch may exist only on some numbers of ranks.
    if (options.match_python && saved.batch == batch_count(options))
      return {saved.epoch, Position::kEnd};
    throw CheckpointError("the sampler's state is at batch " + std::to_string(saved.batch) +
                          ", but an epoch has " + std::to_string(batch_count(options)));
  }

  void move_to(Position target) {
    position = target;
    turn = 0;
    uncounted = false;
    just_loaded = false;
    unclosed = false;
    if (loop != Loop::None) loop = Loop::Ended;
    next_to_load.reset();
  }

  // Without the lock, since they read the state.
  void tell_watchers(bool opens) {
    std::unique_lock lock(mutex);
    const auto all = watchers;
    lock.unlock();
    for (const auto& one : all) {
      if (const auto watcher = one.lock()) (*watcher)(opens);
    }
  }

  const SamplerOptions options;
  const std::string order;
  std::shared_ptr<detail::Feed> feed;
  // Read by the loader's workers.
  std::atomic<int64_t> loading_epoch = 0;

  std::mutex mutex;
  // Of the next batch to be consumed.
  Position position;
  int64_t turn = 0;
  std::weak_ptr<const Dealer> dealer;
  // The dealer's, when the loop began.
  int64_t shares = 0;
  bool has_dealt = false;
  // The loader runs ahead of that, and counts turns. None before it begins, and once it must stop.
  std::optional<int64_t> next_to_load;
  std::optional<BatchOrder> plan;
  Loop loop = Loop::None;
  // The loader was iterated directly, so `position` is only where its next pass starts.
  bool uncounted = false;
  bool just_loaded = false;
  // The last epoch's last batch was consumed, and no loop has run to its end since.
  bool unclosed = false;
  std::vector<std::weak_ptr<const LoopWatcher>> watchers;
};

DistributedSampler::DistributedSampler(SamplerOptions options) {
  check_options(options);
  impl_ = std::make_shared<Impl>(std::move(options));
}

int64_t DistributedSampler::epoch() const {
  const std::scoped_lock lock(impl_->mutex);
  return impl_->position.epoch;
}

void DistributedSampler::set_epoch(int64_t epoch) {
  if (epoch < 0) throw UsageError("sampler: an epoch cannot be " + std::to_string(epoch));
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->just_loaded && epoch == impl_->position.epoch) return;
  impl_->move_to({epoch, 0});
}

int64_t DistributedSampler::batches_per_epoch() const {
  return batch_count(impl_->options);
}

const SamplerOptions& DistributedSampler::options() const {
  return impl_->options;
}

std::vector<size_t> DistributedSampler::global_batch(int64_t epoch, int64_t index) const {
  if (epoch < 0 || index < 0 || index >= batches_per_epoch()) {
    throw UsageError("sampler: there is no batch " + std::to_string(index) + " in epoch " +
                     std::to_string(epoch) + "; each has " + std::to_string(batches_per_epoch()));
  }
  const std::scoped_lock lock(impl_->mutex);
  return impl_->plan_for(epoch).batch(index);
}

RandomStream DistributedSampler::random(size_t item) const {
  return random(item, impl_->loading_epoch);
}

RandomStream DistributedSampler::random(size_t item, int64_t epoch) const {
  return item_stream(impl_->options.seed, epoch, item);
}

std::string DistributedSampler::state() const {
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->uncounted) {
    throw UsageError(
        "sampler: the position is unknown, because the loader was iterated directly and may have "
        "prefetched. Write `for (auto& batch : sampler.batches(*loader))`, or save between epochs "
        "after set_epoch()");
  }
  const Position& next = impl_->position;
  return format_state(impl_->order,
                      impl_->unclosed ? Position{next.epoch - 1, Position::kEnd} : next);
}

void SamplerAccess::watch(const DistributedSampler& sampler,
                          const std::shared_ptr<const LoopWatcher>& watcher) {
  const std::scoped_lock lock(sampler.impl_->mutex);
  std::erase_if(sampler.impl_->watchers, [](const auto& one) { return one.expired(); });
  sampler.impl_->watchers.push_back(watcher);
}

void SamplerAccess::deal_by(const DistributedSampler& sampler,
                            const std::shared_ptr<const Dealer>& dealer) {
  const std::scoped_lock lock(sampler.impl_->mutex);
  sampler.impl_->dealer = dealer;
}

std::string SamplerAccess::state_at_end_of(const DistributedSampler& sampler, int64_t epoch) {
  return format_state(sampler.impl_->order, {epoch, Position::kEnd});
}

void DistributedSampler::check_state(const std::string& state) const {
  impl_->checked(state);
}

void DistributedSampler::load_state(const std::string& state) {
  const Position saved = impl_->checked(state);
  const std::scoped_lock lock(impl_->mutex);
  impl_->move_to(saved);
  impl_->just_loaded = true;
}

void DistributedSampler::reset(std::optional<size_t> new_size) {
  Impl& self = *impl_;
  if (new_size && *new_size != static_cast<size_t>(self.options.dataset_size)) {
    throw UsageError("sampler: the size cannot change; make a new sampler");
  }
  const std::scoped_lock lock(self.mutex);
  if (self.loop == Impl::Loop::Running || self.loop == Impl::Loop::Ended) {
    throw UsageError("sampler: a batches() loop is running; give each loader its own sampler");
  }
  self.loading_epoch = self.position.epoch;
  const auto dealer = self.loop == Impl::Loop::None ? nullptr : self.dealer.lock();
  const int64_t shares = dealer ? dealer->shares : 0;
  if (std::exchange(self.shares, shares) != shares) self.turn = 0;
  self.has_dealt = false;
  self.next_to_load.reset();
  if (self.position.batch != Position::kEnd)
    self.next_to_load = self.position.batch * self.turns() + self.turn;
  self.just_loaded = false;
  self.unclosed = false;
  self.uncounted = self.loop == Impl::Loop::None;
  if (self.uncounted) {
    self.position = {self.position.epoch + 1, 0};
  } else {
    self.loop = Impl::Loop::Running;
  }
  detail::edit_feed(*self.feed, [&](detail::Feed& feed) {
    feed.direct = self.uncounted;
    // The end of a direct pass goes unheard, so one that only validates must not count at all.
    feed.open = feed.direct && c10::GradMode::is_enabled();
    feed.dry = false;
    feed.shares = shares;
    feed.varies = feed.varies || shares > 0;
    feed.epoch = self.loading_epoch;
    feed.requests = 0;
  });
}

std::optional<std::vector<size_t>> DistributedSampler::next(size_t loader_batch_size) {
  Impl& self = *impl_;
  const SamplerOptions& options = self.options;
  const auto asked = static_cast<int64_t>(loader_batch_size);
  const std::scoped_lock lock(self.mutex);
  const int64_t least = options.global_batch_size / self.parts();
  const int64_t most = least + (options.global_batch_size % self.parts() != 0);
  if (asked != 1 && asked != options.global_batch_size && (asked < least || asked > most)) {
    throw UsageError("sampler: the loader asks for batches of " + std::to_string(asked) +
                     ", but global_batch_size is " + std::to_string(options.global_batch_size) +
                     "; leave the loader's batch size at its default");
  }
  const int64_t turns = self.turns();
  const auto is_own = [&](int64_t next) {
    return next / turns < batch_count(options) && self.weight_of(next / turns, next % turns) > 0;
  };
  // Batches never grow within an epoch, nor parts within a batch. So a rank that has nothing in a
  // first turn has nothing later.
  auto& next = self.next_to_load;
  if (next && *next % turns != 0 && !is_own(*next)) *next += turns - *next % turns;
  const bool has_more = next && is_own(*next);
  if (self.uncounted) self.post(has_more ? next : std::nullopt);
  if (!has_more) return std::nullopt;
  const auto [batch, turn] = std::div((*next)++, turns);
  const std::vector<size_t> all = self.plan_for(self.loading_epoch).batch(batch);
  std::vector<size_t> own;
  for (size_t i = self.part_in(turn); i < all.size(); i += self.parts()) own.push_back(all[i]);
  return own;
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("state", c10::IValue(state()));
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue state;
  archive.read("state", state);
  load_state(state.toStringRef());
}

void DistributedSampler::open_loop(const torch::data::FullDataLoaderOptions& loader) {
  if (loader.drop_last) {
    throw UsageError("sampler: the loader's drop_last acts on one rank; use Remainder::drop");
  }
  if (!loader.enforce_ordering && loader.workers > 1) {
    throw UsageError("sampler: ranks would mix different batches; leave enforce_ordering on");
  }
  std::unique_lock lock(impl_->mutex);
  if (impl_->loop != Impl::Loop::None) {
    throw UsageError("sampler: a batches() loop is running; give each loader its own sampler");
  }
  impl_->loop = Impl::Loop::Opening;
  impl_->unclosed = false;
  lock.unlock();
  impl_->tell_watchers(true);
}

void DistributedSampler::require_own_loader() const {
  const std::scoped_lock lock(impl_->mutex);
  if (impl_->loop == Impl::Loop::Opening) {
    throw UsageError("sampler: this loader has another sampler; give this one to make_data_loader");
  }
}

std::optional<Share> DistributedSampler::upcoming() {
  Impl& self = *impl_;
  const std::scoped_lock lock(self.mutex);
  if (self.loop != Impl::Loop::Running) return std::nullopt;
  if (self.position.batch == Position::kEnd) self.position = {self.position.epoch + 1, 0};
  self.unclosed = false;
  if (self.position.epoch != self.loading_epoch) {
    self.post(std::nullopt);
    return std::nullopt;
  }
  const int64_t length = batch_length(self.options, self.position.batch);
  const int64_t unrepeated = std::clamp<int64_t>(
      self.options.dataset_size - self.position.batch * self.options.global_batch_size, 0, length);
  return Share{.epoch = self.position.epoch,
               .index = self.position.batch,
               .samples = self.own_among(length, self.turn),
               .padding = self.own_among(length, self.turn) - self.own_among(unrepeated, self.turn),
               .global_samples = length};
}

bool DistributedSampler::deal() {
  std::unique_lock lock(impl_->mutex);
  const auto dealer = impl_->shares > 0 ? impl_->dealer.lock() : nullptr;
  const int64_t turn = impl_->turn;
  const bool opens = !std::exchange(impl_->has_dealt, true);
  lock.unlock();
  return !dealer || !c10::GradMode::is_enabled() || dealer->deal(turn, opens);
}

void DistributedSampler::consume() {
  const std::scoped_lock lock(impl_->mutex);
  Position& position = impl_->position;
  impl_->post(position.batch);
  impl_->turn = (impl_->turn + 1) % impl_->turns();
  if (impl_->turn > 0) return;
  impl_->unclosed = ++position.batch == batch_count(impl_->options);
  if (impl_->unclosed) position = {position.epoch + 1, 0};
}

void DistributedSampler::close_loop() noexcept {
  if (const auto dealer = impl_->dealer.lock()) dealer->rest();
  impl_->tell_watchers(false);
  const std::scoped_lock lock(impl_->mutex);
  impl_->loop = Impl::Loop::None;
  impl_->next_to_load.reset();
  detail::edit_feed(*impl_->feed, [](detail::Feed& feed) { feed.open = false; });
}

}  // namespace lockstep::samplers
