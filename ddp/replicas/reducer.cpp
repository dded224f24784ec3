#include "reducer.h"

#include <ATen/ops/empty.h>
#include <lockstep/core/detail/tensors.h>

#include <algorithm>
#include <bit>
#include <numeric>

namespace lockstep::detail {

namespace {

/// On their way at once. Each has two buffers of a bucket's size.
constexpr std::size_t kMostFolds = 2;

/// Added to a parameter's count of ranks with a gradient, by each whose gradient was late.
constexpr std::int64_t kLate = std::int64_t{1} << 32U;

/// Dividing before the sum keeps it finite. In fp16 the division must also be exact, since shares
/// of the largest values that were rounded up would still overflow.
double early_divisor(const at::Tensor& wire, int ranks) {
  const auto count = static_cast<unsigned>(ranks);
  return wire.scalar_type() == c10::kHalf ? std::bit_ceil(count) : count;
}

}  // namespace

void Reducer::plan() {
  planned_ = layout_.hash();
  arrivals_.assign(parameters_.size(), {});
  buckets_ = std::vector<Bucket>(layout_.buckets().size());
  order_.resize(buckets_.size());
  std::iota(order_.begin(), order_.end(), 0);
  needs_guess_ = layout_.folds();
}

/// Gradients that are folded cannot wait for a better order, since a wrong one would hold them all.
void Reducer::guess_order(const std::vector<std::int64_t>& times) {
  std::vector<std::int64_t> ready_at(buckets_.size());
  for (const std::size_t i : layout_.managed())
    ready_at[layout_[i].bucket] = std::max(ready_at[layout_[i].bucket], times[i]);
  channel_.reduce_numbers(ready_at, ReduceOp::sum);
  needs_guess_ = false;
  std::ranges::stable_sort(order_, {}, [&](std::size_t b) { return ready_at[b]; });
}

std::vector<std::int64_t> Reducer::bucket_order() {
  if (planned_ != layout_.hash()) plan();
  std::vector<std::int64_t> values(order_.begin(), order_.end());
  for (const std::size_t i : layout_.managed()) values.push_back(arrivals_[i].nested);
  return values;
}

void Reducer::set_bucket_order(const std::vector<std::int64_t>& main,
                               const std::vector<std::int64_t>& own) {
  plan();
  const auto& managed = layout_.managed();
  if (main.size() != order_.size() + managed.size()) return;
  const std::vector<std::size_t> order(main.begin(), main.begin() + std::ssize(order_));
  if (!std::is_permutation(order.begin(), order.end(), order_.begin())) return;
  order_ = order;
  needs_guess_ = false;
  for (std::size_t k = 0; k < managed.size(); ++k) {
    arrivals_[managed[k]].nested = std::clamp<std::int64_t>(own[order_.size() + k], 0, INT32_MAX);
  }
}

void Reducer::run(const std::function<void(BackwardListener*)>& backward) {
  if (planned_ != layout_.hash()) plan();
  sent_ = 0;
  clock_ = 0;
  begun_ = false;
  for (Bucket& bucket : buckets_) bucket.awaited = bucket.ready_at = 0;

  std::exception_ptr failure;
  if (backward) {
    channel_.in_round = true;
    try {
      backward(this);
    } catch (...) {
      failure = std::current_exception();
    }
    channel_.in_round = false;
  }
  const c10::AutoGradMode no_grad(false);
  try {
    if (needs_guess_) guess_order(std::vector<std::int64_t>(parameters_.size()));
    for (; sent_ < order_.size(); ++sent_) send(order_[sent_]);
    failure = close(failure);
  } catch (...) {
    // The others wait for a bucket, or for the closing message.
    channel_.break_off();
  }
  if (failure) std::rethrow_exception(failure);
}

void Reducer::begin() {
  if (std::exchange(begun_, true)) return;
  if (needs_guess_) guess_order(passes_.expected_times());
  for (const std::size_t i : layout_.managed()) {
    Arrivals& arrivals = arrivals_[i];
    arrivals.in_graph = passes_.is_in_graph(i);
    arrivals.count = 0;
    buckets_[layout_[i].bucket].awaited += (arrivals.in_graph ? 1 : 0) + arrivals.nested;
  }
  send_ready();
}

void Reducer::arrived(std::size_t index) {
  if (!begun_) return;
  Arrivals& arrivals = arrivals_[index];
  Bucket& bucket = buckets_[layout_[index].bucket];
  bucket.ready_at = ++clock_;
  if (++arrivals.count <= (arrivals.in_graph ? 1 : 0) + arrivals.nested) --bucket.awaited;
  send_ready();
}

void Reducer::replayed(const std::vector<Signal>& buckets) {
  const c10::AutoGradMode no_grad(false);
  for (; sent_ < order_.size(); ++sent_) {
    const Scope beside_the_replay = buckets[order_[sent_]]();
    send(order_[sent_]);
  }
}

void Reducer::send_ready() {
  const c10::AutoGradMode no_grad(false);
  while (sent_ < order_.size() && buckets_[order_[sent_]].awaited == 0) {
    // Counted only once it has left: if this throws, run() sends the bucket.
    send(order_[sent_]);
    ++sent_;
  }
}

void Reducer::send(std::size_t number) {
  Bucket& bucket = buckets_[number];
  const Layout::Bucket& place = layout_.buckets()[number];
  if (layout_.folds()) {
    if (sent_ >= kMostFolds) receive(buckets_[order_[sent_ - kMostFolds]]);
    bucket.fold.emplace(channel_, work_, place.members);
    return;
  }
  const at::Tensor& values = bucket.values =
      gradients_.buffers()[place.buffer].narrow(0, place.run.begin, place.run.size);
  const auto own = values.scalar_type();
  const auto type =
      own == c10::kDouble ? own : work_.config.options.distributed.wire_dtype.value_or(own);
  bucket.wire = type == own ? values : at::empty(values.sizes(), values.options().dtype(type));
  gradients_.pack(place, bucket.wire, early_divisor(bucket.wire, channel_.size()));
  if (values.numel() > 0) bucket.transfer = channel_.start_all_reduce(bucket.wire, ReduceOp::sum);
}

void Reducer::receive(Bucket& bucket) {
  if (bucket.fold) bucket.fold->finish(channel_.size());
  bucket.fold.reset();
  if (!bucket.transfer) return;
  channel_.wait(std::move(bucket.transfer));
  if (const double divisor = early_divisor(bucket.wire, channel_.size());
      divisor != channel_.size()) {
    bucket.wire.mul_(divisor / channel_.size());
  }
  if (!bucket.wire.is_same(bucket.values)) {
    const Scope in_turn = gradients_.streams().take_turn();
    bucket.values.copy_(bucket.wire);
  }
  bucket.wire.reset();
  bucket.values.reset();
}

/// Returns what all ranks are to throw, if anything.
std::exception_ptr Reducer::close(const std::exception_ptr& failure) {
  // One sum carries: failures; for each bucket, when it was ready; for each parameter, a gradient.
  const std::size_t count = buckets_.size();
  std::vector<std::int64_t> message(1 + count + arrivals_.size());
  const auto ready_at = message.begin() + 1;
  const auto present = ready_at + static_cast<std::ptrdiff_t>(count);
  const auto at = [](auto start, std::size_t index) -> std::int64_t& {
    return start[static_cast<std::ptrdiff_t>(index)];
  };
  message[0] = failure ? 1 : 0;
  for (std::size_t b = 0; b < count; ++b) at(ready_at, b) = buckets_[b].ready_at;
  for (const std::size_t i : layout_.managed()) {
    Arrivals& arrivals = arrivals_[i];
    at(present, i) = gradients_.is_late(i) ? kLate : gradients_.slot(i).present() ? 1 : 0;
    if (begun_ && !failure) {
      arrivals.nested = std::max<std::int64_t>(0, arrivals.count - (arrivals.in_graph ? 1 : 0));
    }
  }
  channel_.reduce_numbers(message, ReduceOp::sum);
  for (const std::size_t b : order_) receive(buckets_[b]);
  if (message[0] > 0) {
    const auto error = channel_.blame(failure, "backward threw",
                                      "this step's gradients were discarded on all ranks");
    return failure ? failure : std::make_exception_ptr(error.value());
  }

  for (const std::size_t b : order_) {
    Indices late;
    std::ranges::copy_if(layout_.buckets()[b].members, std::back_inserter(late),
                         [&](std::size_t i) { return at(present, i) >= kLate; });
    if (!late.empty())
      layout_.folds() ? Fold(channel_, work_, late).finish(channel_.size()) : send(b);
  }
  for (const std::size_t b : order_) receive(buckets_[b]);
  gradients_.end_round({present, message.end()});
  std::stable_sort(order_.begin(), order_.end(),
                   [&](std::size_t a, std::size_t b) { return at(ready_at, a) < at(ready_at, b); });
  return nullptr;
}

}  // namespace lockstep::detail
