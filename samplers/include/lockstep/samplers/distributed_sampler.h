#pragma once

#include <lockstep/core/error.h>
#include <lockstep/samplers/random_stream.h>
#include <lockstep/samplers/sampler_options.h>
#include <torch/data/dataloader_options.h>
#include <torch/data/samplers/base.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::samplers {

/// This rank's part in one global batch.
struct Share {
  int64_t epoch = 0;
  /// The batch's number in its epoch, from 0.
  int64_t index = 0;
  /// How many items this rank has: the weight of its mean loss. May be 0.
  int64_t samples = 0;
  /// How many of those, at the end, are repeats added by `Remainder::pad`.
  int64_t padding = 0;
  /// The sum of `samples` over the ranks.
  int64_t global_samples = 0;
};

/// A share, and what the data loader made of it.
template <typename Data>
struct Batch : Share {
  /// Empty when `samples` is 0.
  std::optional<Data> data;
};

template <typename Loader>
class Batches;

/// A sampler for `torch::data::make_data_loader`. It cuts each epoch into global batches that do
/// not depend on the number of ranks; rank r takes items r, r + world_size, ... of each.
///
/// Copies share their state, so the program keeps one and gives one to a single loader. The
/// loader's own batch size can stay at its default. No call communicates, and all are thread-safe.
class DistributedSampler final : public torch::data::samplers::Sampler<> {
 public:
  /// Throws UsageError for bad options.
  explicit DistributedSampler(SamplerOptions options);

  /// The rest of the current epoch, for a range-for, from a loader that was made with this sampler.
  /// Every rank gets one Batch for each global batch, or with a plugin's `shares`, for each of its
  /// micro-batches. A batch counts as consumed once the loop has received it; after a `break`, the
  /// next call goes on with the following one. Throws UsageError if the loader has another sampler,
  /// or drops or reorders batches.
  template <typename Loader>
  Batches<Loader> batches(Loader& loader) {
    return Batches<Loader>(*this, loader);
  }

  /// The epoch of the next batch to be consumed. It advances by itself. A state that was saved on
  /// an epoch's last batch resumes in that epoch, with no batch left, so that what follows the loop
  /// is still done.
  int64_t epoch() const;
  /// Goes to the start of `epoch`, and ends a running `batches()` loop. Right after `load_state`,
  /// naming the loaded epoch keeps the loaded position.
  void set_epoch(int64_t epoch);
  int64_t batches_per_epoch() const;
  const SamplerOptions& options() const;

  /// The items of one batch over all ranks. The position stays.
  std::vector<size_t> global_batch(int64_t epoch, int64_t index) const;

  /// The random stream of one item in the epoch being loaded, for the data set's `get()`. It
  /// depends on the seed, the epoch and the item alone.
  RandomStream random(size_t item) const;
  /// The same, in any epoch.
  RandomStream random(size_t item, int64_t epoch) const;

  /// The position after the batches consumed, as text. It is the same on every rank, and loads on
  /// any number of ranks. Throws UsageError if the loader was iterated directly since the last
  /// `set_epoch`, because its prefetching hides what was consumed.
  std::string state() const;
  /// Throws CheckpointError, naming the first difference, unless `state` fits this sampler.
  void check_state(const std::string& state) const;
  /// Checks `state`, goes to its position, and ends a running `batches()` loop.
  void load_state(const std::string& state);

  /// What the data loader calls. The size cannot change.
  void reset(std::optional<size_t> new_size = std::nullopt) override;
  std::optional<std::vector<size_t>> next(size_t loader_batch_size) override;
  /// `state()` and `load_state()`, for `torch::save` and `torch::load`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  template <typename Loader>
  friend class Batches;
  friend struct SamplerAccess;
  struct Impl;

  void open_loop(const torch::data::FullDataLoaderOptions& loader);
  void require_own_loader() const;
  std::optional<Share> upcoming();
  bool deal();
  void consume();
  void close_loop() noexcept;

  std::shared_ptr<Impl> impl_;
};

/// What `DistributedSampler::batches` returns. It must not outlive the loader.
template <typename Loader>
class Batches {
 public:
  using value_type = Batch<typename Loader::BatchType>;

  class Iterator {
   public:
    value_type& operator*() const { return *range_->current_; }
    Iterator& operator++() {
      range_->advance();
      return *this;
    }
    bool operator==(std::default_sentinel_t) const { return !range_->current_; }

   private:
    friend Batches;
    explicit Iterator(Batches* range) : range_(range) {}
    Batches* range_;
  };

  Batches(const Batches&) = delete;
  Batches& operator=(const Batches&) = delete;
  ~Batches() {
    if (!open_) return;
    sampler_.close_loop();
    discard_prefetched();
  }

  Iterator begin() {
    if (!open_) {
      sampler_.open_loop(loader_.options());
      open_ = true;
      auto first = loader_.begin();
      sampler_.require_own_loader();
      loaded_.emplace(std::move(first));
    }
    return ++Iterator(this);
  }
  std::default_sentinel_t end() const { return {}; }

 private:
  friend DistributedSampler;
  Batches(DistributedSampler sampler, Loader& loader)
      : sampler_(std::move(sampler)), loader_(loader) {}

  // The loader's iterator holds its first batch without being incremented.
  bool fetch() {
    if (std::exchange(fetched_, true)) ++*loaded_;
    return *loaded_ != loader_.end();
  }

  void advance() {
    current_.reset();
    while (!current_) {
      const std::optional<Share> share = sampler_.upcoming();
      if (!share) return;
      const bool is_wanted = sampler_.deal();
      value_type batch{*share, std::nullopt};
      if (share->samples > 0) {
        if (!fetch()) throw UsageError("the data loader ended before its sampler did");
        batch.data.emplace(std::move(**loaded_));
      }
      sampler_.consume();
      if (is_wanted) current_.emplace(std::move(batch));
    }
  }

  // A loader refuses to begin again while it has batches in flight.
  void discard_prefetched() noexcept {
    for (size_t job = 0; loaded_ && job <= loader_.options().max_jobs; ++job) {
      try {
        if (!fetch()) return;
      } catch (...) {
        // This batch was not consumed, so the next loop meets its error again.
      }
    }
  }

  DistributedSampler sampler_;
  Loader& loader_;
  std::optional<decltype(std::declval<Loader&>().begin())> loaded_;
  std::optional<value_type> current_;
  bool open_ = false;
  bool fetched_ = false;
};

}  // namespace lockstep::samplers
