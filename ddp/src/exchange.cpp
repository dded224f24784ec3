#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/kernels/detail/tensors.h>

#include <algorithm>

#include "channel.h"

namespace lockstep::detail {
namespace {

constexpr std::int64_t kWindowBytes = std::int64_t{16} << 20;
constexpr std::int64_t kLeastCopyBytes = std::int64_t{1} << 20;

/// Walks through the bytes of a list of tensors, a window at a time.
class ByteCursor {
 public:
  explicit ByteCursor(const std::vector<at::Tensor>& dense) {
    for (const auto& tensor : dense) {
      if (tensor.numel() == 0) continue;
      runs_.push_back(bytes_of(tensor));
      size_ += runs_.back().numel();
    }
  }

  std::int64_t size() const { return size_; }

  /// Copies the next bytes into `window`, or out of it.
  void advance(const at::Tensor& window, bool pack) {
    std::vector<at::Tensor> parts;
    std::vector<at::Tensor> places;
    for (std::int64_t filled = 0; filled < window.numel() && run_ < runs_.size();) {
      const std::int64_t length = std::min(window.numel() - filled, runs_[run_].numel() - offset_);
      parts.push_back(runs_[run_].narrow(0, offset_, length));
      places.push_back(window.narrow(0, filled, length));
      filled += length;
      offset_ += length;
      if (offset_ == runs_[run_].numel()) {
        ++run_;
        offset_ = 0;
      }
    }
    if (!parts.empty()) at::_foreach_copy_(pack ? places : parts, pack ? parts : places);
  }

 private:
  std::vector<at::Tensor> runs_;
  std::int64_t size_ = 0;
  std::size_t run_ = 0;
  std::int64_t offset_ = 0;
};

}  // namespace

void broadcast_tensors(const World& world, const std::vector<at::Tensor>& tensors, int root) {
  if (world.size() == 1) return;
  Channel& channel = WorldAccess::channel(world);
  // Ranks may hold the same values with different strides.
  std::vector<at::Tensor> ordered;
  ordered.reserve(tensors.size());
  for (const auto& tensor : tensors) ordered.push_back(tensor.variable_data().contiguous());

  ByteCursor cursor(ordered);
  for (std::int64_t done = 0; done < cursor.size(); done += kWindowBytes) {
    const at::Tensor window = at::empty({std::min(kWindowBytes, cursor.size() - done)},
                                        at::dtype(c10::kByte).device(world.device()));
    if (world.rank() == root) cursor.advance(window, true);
    channel.broadcast(window, root);
    if (world.rank() != root) cursor.advance(window, false);
  }
  for (std::size_t i = 0; i < tensors.size() && world.rank() != root; ++i) {
    if (!tensors[i].is_contiguous()) tensors[i].variable_data().copy_(ordered[i]);
  }
}

void exchange_pieces(const World& world, const std::vector<std::vector<at::Tensor>>& pieces) {
  if (world.size() == 1) return;
  Channel& channel = WorldAccess::channel(world);
  std::vector<ByteCursor> cursors(pieces.begin(), pieces.end());
  std::int64_t longest = 0;
  std::int64_t total = 0;
  for (const auto& cursor : cursors) {
    longest = std::max(longest, cursor.size());
    total += cursor.size();
  }

  // Each window costs a copy for each rank. So with many ranks it grows, at most to the whole,
  // rather than be cut into ever smaller copies.
  const std::int64_t window = std::min(total, kLeastCopyBytes * world.size());
  const std::int64_t stride = padded(std::max(window, kWindowBytes) / world.size());
  for (std::int64_t done = 0; done < longest; done += stride) {
    const std::int64_t length = std::min(stride, padded(longest - done));
    const at::Tensor own = at::empty({length}, at::dtype(c10::kByte).device(world.device()));
    const at::Tensor all = own.new_empty({world.size(), length});
    cursors[world.rank()].advance(own, true);
    channel.all_gather(all.view(-1), own);
    for (int r = 0; r < world.size(); ++r) {
      if (r != world.rank()) cursors[r].advance(all[r], false);
    }
  }
}

void agree(const World& world, const std::string& what, const CallSite& site) {
  WorldAccess::channel(world).meet({what, site});
}

std::optional<std::string> first_problem(const World& world, const std::string& what,
                                         const std::optional<std::string>& problem,
                                         const CallSite& site) {
  Channel& channel = WorldAccess::channel(world);
  if (channel.meet({what, site}, [&] { return Channel::Counts{problem ? 1 : 0}; })[0] == 0) {
    return std::nullopt;
  }
  return channel.broadcast_text(problem.value_or(""), channel.lowest_rank(problem.has_value()));
}

void log(const World& world, const std::string& line) {
  WorldAccess::channel(world).log(line);
}

void check_world(const World& world) {
  WorldAccess::channel(world).check();
}

}  // namespace lockstep::detail
