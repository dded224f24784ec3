#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/gradients/layout.h>

#include <algorithm>
#include <map>

namespace lockstep::detail {

Layout::Layout(const Parameters& parameters, const Options& options)
    : parameters_(parameters), options_(options), places_(parameters.size()) {
  std::vector<std::size_t> trained;
  std::vector<std::size_t> others;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    (parameters[i].is_trained() ? trained : others).push_back(i);
  }
  // Apart, so that a frozen backbone does not leave all the moments to one rank.
  for (const auto& run : {trained, others}) {
    // A bucket that is folded has a part for every rank, so that all links carry the same.
    for (const auto& piece : folds() ? cut_by_size(run) : std::vector(1, run)) divide(piece);
  }
}

void Layout::extend(const std::set<std::size_t>& replaced) {
  while (places_.size() < parameters_.size()) {
    places_.emplace_back();
    // One at a time, so that the parts do not depend on when a rank noticed them.
    divide({places_.size() - 1});
  }
  for (const std::size_t i : replaced) divide({i});
}

void Layout::set_fp32(bool on) {
  options_.fp32 = on;
  manage({});
}

bool Layout::has_half_buffer() const {
  return std::ranges::any_of(buffers_, is_half, &Buffer::dtype);
}

void Layout::divide(const std::vector<std::size_t>& run) {
  std::int64_t total = 0;
  for (const std::size_t i : run) {
    places_[i].start = total;
    places_[i].size = real_count(parameters_[i].tensor);
    total += padded(places_[i].size);
  }
  for (const std::size_t i : run) places_[i].shard_size = padded(total / options_.shards + 1);
}

Layout::Range Layout::part(std::size_t index, int shard) const {
  const Place& place = places_[index];
  const auto bound = [&](int s) {
    const std::int64_t cut = std::max<std::int64_t>(s * place.shard_size - place.start, 0);
    return std::min((cut + options_.grain - 1) / options_.grain * options_.grain, place.size);
  };
  return {bound(shard), bound(shard + 1) - bound(shard)};
}

void Layout::manage(const std::vector<std::size_t>& indices) {
  for (const std::size_t i : indices) {
    places_[i].dtype = parameters_[i].tensor.scalar_type();
    if (places_[i].size != real_count(parameters_[i].tensor)) divide({i});
    managed_.push_back(i);
  }
  std::ranges::sort(managed_);

  buffers_.clear();
  Hash hash;
  for (const std::size_t i : managed_) {
    Place& place = places_[i];
    const auto dtype =
        options_.fp32 && is_half(place.dtype) ? c10::kFloat : c10::toRealValueType(place.dtype);
    auto buffer = std::ranges::find(buffers_, dtype, &Buffer::dtype);
    if (buffer == buffers_.end()) buffer = buffers_.insert(buffer, {dtype});
    place.buffer = static_cast<int>(buffer - buffers_.begin());
    const std::int64_t kept = folds() ? own(i).size : place.size;
    place.offset = std::exchange(buffer->size, buffer->size + padded(kept));
    hash.add(i).add(static_cast<std::uint64_t>(place.dtype)).add(place.size);
    hash.add(static_cast<std::uint64_t>(dtype));
  }
  for (Buffer& buffer : buffers_)
    buffer.size = padded((buffer.size + options_.pieces - 1) / options_.pieces) * options_.pieces;
  // A changed parameter has shards of its own, so ranks must agree on which those are.
  for (std::size_t i = 0; i < places_.size(); ++i) {
    if (parameters_[i].revision > 0) hash.add(i).add(hash_all(parameters_[i].shape));
  }
  hash_ = hash.value();
  fill_buckets();
}

void Layout::release(const std::vector<std::size_t>& indices) {
  for (const std::size_t i : indices) {
    places_[i].buffer = -1;
    std::erase(managed_, i);
  }
  manage({});
}

/// Into runs of a bucket's size in fp32, last first.
std::vector<Indices> Layout::cut_by_size(const Indices& indices) const {
  std::vector<Indices> runs;
  std::int64_t room = 0;
  for (auto i = indices.rbegin(); i != indices.rend(); ++i) {
    const std::int64_t bytes = 4 * real_count(parameters_[*i].tensor);
    if (runs.empty() || bytes > room) {
      runs.emplace_back();
      room = options_.bucket_bytes;
    }
    room -= bytes;
    runs.back().push_back(*i);
  }
  return runs;
}

/// From the last parameter backwards, which is roughly the order that gradients come in.
void Layout::fill_buckets() {
  buckets_.clear();
  if (folds()) {
    for (Indices& members : cut_by_size(managed_)) {
      for (const std::size_t i : members) places_[i].bucket = buckets_.size();
      buckets_.push_back({.buffer = -1, .members = std::move(members)});
    }
    return;
  }
  std::map<int, std::pair<std::size_t, std::int64_t>> filling;  // buffer -> bucket, bytes
  for (auto i = managed_.rbegin(); i != managed_.rend(); ++i) {
    Place& place = places_[*i];
    const auto bytes =
        place.size * static_cast<std::int64_t>(c10::elementSize(buffers_[place.buffer].dtype));
    auto open = filling.find(place.buffer);
    if (open == filling.end() || open->second.second + bytes > options_.bucket_bytes) {
      open = filling.insert_or_assign(place.buffer, std::pair(buckets_.size(), 0)).first;
      buckets_.push_back({place.buffer, {place.offset, place.size}});
    }
    open->second.second += bytes;
    place.bucket = open->second.first;
    Bucket& bucket = buckets_[place.bucket];
    bucket.run = {place.offset, bucket.run.begin + bucket.run.size - place.offset};
    bucket.members.push_back(*i);
  }
}

}  // namespace lockstep::detail
