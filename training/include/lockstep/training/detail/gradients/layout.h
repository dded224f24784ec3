#pragma once

#include <lockstep/training/detail/model/parameters.h>

#include <cstdint>
#include <vector>

namespace lockstep::detail {

/// Where each parameter's gradient lies, which bucket it travels in, and which rank updates which
/// part of it. It holds no values.
///
/// Buffers and buckets are a pure function of the managed set, which a parameter leaves only when
/// it is replaced. So a resumed run rounds its sums the same way.
class Layout {
 public:
  struct Options {
    /// Half parameters get fp32 gradients.
    bool fp32 = false;
    std::int64_t bucket_bytes = std::int64_t{25} << 20;
    /// This rank's number, among those that masters and moments are divided over.
    int shard = 0;
    int shards = 1;
    /// A parameter is cut at multiples of this, and always of 32.
    std::int64_t grain = 1;
    /// The buffers hold only this rank's parts. See Note [Fold].
    bool folds = false;
    /// Each buffer can be cut into so many equal, padded pieces.
    std::int64_t pieces = 1;
  };
  /// A run of elements, in memory order.
  struct Range {
    std::int64_t begin = 0;
    std::int64_t size = 0;
  };
  struct Place {
    /// -1 while the parameter is not managed.
    int buffer = -1;
    std::int64_t offset = 0;
    std::size_t bucket = 0;
    /// The parameter's, when it was laid out. The size counts real numbers.
    c10::ScalarType dtype{};
    std::int64_t size = 0;
    /// Its start in a run of parameters, and how much of that run each shard has.
    std::int64_t start = 0;
    std::int64_t shard_size = 1;
  };
  struct Buffer {
    c10::ScalarType dtype;
    std::int64_t size = 0;
  };
  /// One that is folded has only its members, which may be of several types.
  struct Bucket {
    int buffer;
    Range run{};
    /// Last first.
    std::vector<std::size_t> members{};
  };

  Layout(const Parameters& parameters, const Options& options);

  /// Divides the parameters that are new, and those that were replaced, among the shards.
  void extend(const std::set<std::size_t>& replaced = {});
  /// Changes that option. All parameters may move.
  void set_fp32(bool on);
  bool has_half_buffer() const;
  /// Gives these parameters, which have none, a place in the buffers. All others may move.
  void manage(const std::vector<std::size_t>& indices);
  /// Takes any place from these parameters, which have changed. All others may move.
  void release(const std::vector<std::size_t>& indices);

  /// In ascending order.
  const std::vector<std::size_t>& managed() const { return managed_; }
  bool manages(std::size_t index) const { return places_[index].buffer >= 0; }
  const Place& operator[](std::size_t index) const { return places_[index]; }
  const std::vector<Buffer>& buffers() const { return buffers_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  /// Changes with the buffers, buckets and shards, so tables of those are kept until it does.
  std::uint64_t hash() const { return hash_; }

  const Options& options() const { return options_; }
  bool sharded() const { return options_.shards > 1; }
  bool folds() const { return options_.folds; }
  /// The part of a parameter that a shard updates, and the part that this one does.
  Range part(std::size_t index, int shard) const;
  Range own(std::size_t index) const { return part(index, options_.shard); }

 private:
  void divide(const std::vector<std::size_t>& run);
  std::vector<std::vector<std::size_t>> cut_by_size(const std::vector<std::size_t>& indices) const;
  void fill_buckets();

  const Parameters& parameters_;
  Options options_;
  std::vector<Place> places_;
  std::vector<std::size_t> managed_;
  std::vector<Buffer> buffers_;
  std::vector<Bucket> buckets_;
  std::uint64_t hash_ = 0;
};

}  // namespace lockstep::detail
