#include "backend/collectives.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <lockstep/core/detail/hash.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace lockstep::detail::collectives {
namespace {

using Bytes = std::span<std::byte>;

/// Below this, the number of messages counts for more than their size.
constexpr std::size_t kSmallBytes = std::size_t{1} << 16;
/// What a rank receives before it combines it, so that it is still in the cache.
constexpr std::size_t kWindowBytes = std::size_t{1} << 20;
/// Pieces start at multiples of this, which every element's size divides.
constexpr std::size_t kGrain = 64;

Bytes bytes_in(const at::Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

/// Part `index` of those of `length` bytes. The last may be short, and those after it are empty.
Bytes part_of(Bytes whole, std::size_t length, std::size_t index) {
  const Bytes rest = whole.subspan(std::min(whole.size(), length * index));
  return rest.first(std::min(rest.size(), length));
}

std::size_t piece_length(Bytes whole, int ranks) {
  return (whole.size() + ranks * kGrain - 1) / (ranks * kGrain) * kGrain;
}

/// Makes `move(peer)` with every other rank. Each starts with another, so none gets all at once.
template <typename MakeMove>
void exchange_with_all(Lane& lane, std::uint64_t tag, const MakeMove& move) {
  std::vector<Lane::Move> moves;
  moves.reserve(lane.size());
  for (int k = 1; k < lane.size(); ++k) moves.push_back(move((lane.rank() + k) % lane.size()));
  lane.exchange(moves, tag);
}

template <typename Value, typename Operation>
void fold_with(Bytes result, const std::vector<Bytes>& parts, Operation operation) {
  using Wide = at::opmath_type<Value>;
  const auto fold_block = [&](std::size_t first, auto count) {
    std::array<Wide, 256> block;
    std::copy_n(reinterpret_cast<const Value*>(parts[0].data()) + first, +count, block.begin());
    for (const Bytes part : std::span(parts).subspan(1)) {
      const Value* values = reinterpret_cast<const Value*>(part.data()) + first;
      for (std::size_t i = 0; i < count; ++i) block[i] = operation(block[i], Wide(values[i]));
    }
    std::copy_n(block.begin(), +count, reinterpret_cast<Value*>(result.data()) + first);
  };
  // With a constant count the compiler vectorises at -O2.
  constexpr std::integral_constant<std::size_t, 256> kBlock;
  const std::size_t size = result.size() / sizeof(Value);
  for (std::size_t first = 0; first + kBlock <= size; first += kBlock) fold_block(first, kBlock);
  fold_block(size - size % kBlock, size % kBlock);
}

/// Combines `parts` from first to last. `result` may be one of them.
void fold(Bytes result, const std::vector<Bytes>& parts, c10::ScalarType dtype, ReduceOp op) {
  AT_DISPATCH_ALL_TYPES_AND2(c10::kHalf, c10::kBFloat16, c10::toRealValueType(dtype), "fold", [&] {
    const auto with = [&](auto operation) { fold_with<scalar_t>(result, parts, operation); };
    if (op == ReduceOp::min) return with([](auto a, auto b) { return std::min(a, b); });
    if (op == ReduceOp::max) return with([](auto a, auto b) { return std::max(a, b); });
    op == ReduceOp::product ? with(std::multiplies()) : with(std::plus());
  });
}

/// Takes about log2(N) messages, where the pieces take 2(N - 1). For integers, whose order is free.
void reduce_by_doubling(Lane& lane, Bytes own, ReduceOp op, std::uint64_t tag) {
  const int rank = lane.rank();
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(lane.size())));
  // Ranks beyond the largest power of two hand their values to a partner, and get the result.
  if (rank >= core) {
    lane.exchange({{.peer = rank - core, .out = own}}, tag);
    return lane.exchange({{.peer = rank - core, .in = own}}, tag);
  }
  std::vector<std::byte> theirs(own.size());
  const auto combine = [&](int peer, Bytes out) {
    lane.exchange({{peer, out, theirs}}, tag);
    fold(own, {own, theirs}, c10::kLong, op);
  };
  const bool has_partner = rank + core < lane.size();
  if (has_partner) combine(rank + core, {});
  for (int bit = 1; bit < core; bit *= 2) combine(rank ^ bit, own);
  if (has_partner) lane.exchange({{.peer = rank + core, .out = own}}, tag);
}

/// Every rank sends its piece to the others. One that has the `whole` already gets nothing.
void gather_pieces(Lane& lane, Bytes bytes, std::size_t length, std::uint64_t tag, int whole = -1) {
  exchange_with_all(lane, tag, [&](int peer) {
    return Lane::Move{peer, peer == whole ? Bytes() : part_of(bytes, length, lane.rank()),
                      lane.rank() == whole ? Bytes() : part_of(bytes, length, peer)};
  });
}

}  // namespace

void all_reduce(Lane& lane, const at::Tensor& tensor, ReduceOp op) {
  const Bytes bytes = bytes_in(tensor);
  const auto tag = Hash().add("reduce").add(bytes.size()).add(static_cast<int>(op)).value();
  if (tensor.scalar_type() == c10::kLong && bytes.size() <= kSmallBytes) {
    return reduce_by_doubling(lane, bytes, op, tag);
  }
  const std::size_t length = piece_length(bytes, lane.size());
  const std::size_t window =
      std::min(length, std::max(kWindowBytes / lane.size() / kGrain * kGrain, kSmallBytes));
  const auto received = std::make_unique_for_overwrite<std::byte[]>(window * lane.size());
  std::vector<Bytes> parts(lane.size());
  for (std::size_t index = 0; index * window < length; ++index) {
    const auto window_of = [&](int rank) {
      return part_of(part_of(bytes, length, rank), window, index);
    };
    const Bytes own = parts[lane.rank()] = window_of(lane.rank());
    exchange_with_all(lane, tag, [&](int peer) {
      parts[peer] = {received.get() + window * peer, own.size()};
      return Lane::Move{peer, window_of(peer), parts[peer]};
    });
    fold(own, parts, tensor.scalar_type(), op);
  }
  gather_pieces(lane, bytes, length, tag);
}

void broadcast(Lane& lane, const at::Tensor& tensor, int root) {
  const Bytes bytes = bytes_in(tensor);
  const auto tag = Hash().add("broadcast").add(bytes.size()).add(root).value();
  // The root sends a large tensor only about twice, since the ranks pass their pieces on.
  const bool small = bytes.size() <= kSmallBytes;
  const std::size_t length = piece_length(bytes, lane.size());
  const auto share = [&](int rank) { return small ? bytes : part_of(bytes, length, rank); };
  if (lane.rank() == root) {
    exchange_with_all(lane, tag, [&](int peer) { return Lane::Move{peer, share(peer)}; });
  } else {
    lane.exchange({{.peer = root, .in = share(lane.rank())}}, tag);
  }
  if (!small) gather_pieces(lane, bytes, length, tag, root);
}

void all_gather(Lane& lane, const at::Tensor& output, const at::Tensor& input) {
  const Bytes own = bytes_in(input);
  const Bytes all = bytes_in(output);
  std::memmove(part_of(all, own.size(), lane.rank()).data(), own.data(), own.size());
  gather_pieces(lane, all, own.size(), Hash().add("gather").add(own.size()).value());
}

void all_to_all(Lane& lane, const at::Tensor& output, const at::Tensor& input,
                const std::vector<std::int64_t>& sizes) {
  std::vector<Bytes> pieces;
  for (Bytes rest = bytes_in(input); const std::int64_t size : sizes) {
    pieces.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
  const Bytes own = pieces[lane.rank()];
  const auto from = [&](int rank) { return part_of(bytes_in(output), own.size(), rank); };
  std::ranges::copy(own, from(lane.rank()).begin());
  exchange_with_all(lane, Hash().add("pieces").add(hash_all(sizes)).value(), [&](int peer) {
    return Lane::Move{peer, pieces[peer], from(peer)};
  });
}

}  // namespace lockstep::detail::collectives
