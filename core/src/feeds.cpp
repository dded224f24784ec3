#include <lockstep/core/detail/feeds.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace lockstep::detail {
namespace {

struct Board {
  std::mutex mutex;
  std::vector<std::weak_ptr<Feed>> feeds;
};

Board& feed_board() {
  static Board board;
  return board;
}

}  // namespace

std::shared_ptr<Feed> post_feed(Feed feed) {
  auto posted = std::make_shared<Feed>(std::move(feed));
  Board& board = feed_board();
  const std::scoped_lock lock(board.mutex);
  std::erase_if(board.feeds, [](const auto& one) { return one.expired(); });
  board.feeds.push_back(posted);
  return posted;
}

void edit_feed(Feed& feed, const std::function<void(Feed&)>& edit) {
  const std::scoped_lock lock(feed_board().mutex);
  edit(feed);
}

void for_each_feed(int ranks, const std::function<void(const std::shared_ptr<Feed>&)>& visit) {
  Board& board = feed_board();
  const std::scoped_lock lock(board.mutex);
  for (const auto& one : board.feeds) {
    if (const auto feed = one.lock(); feed && feed->ranks == ranks) visit(feed);
  }
}

std::uint64_t feed_clock() {
  static std::atomic<std::uint64_t> now = 0;
  return ++now;
}

}  // namespace lockstep::detail
