#pragma once

// Note [Rounds]
//
// A round replaces every gradient by its average over ranks. All ranks send the
// same buckets in the same order. A rank sends the next one as soon as the gradients that it
// expects for it have arrived, and the rest when its backward ends or fails. A closing message
// then says which parameters got a gradient on any rank, and which buckets got one after they had
// left. Those are added and sent again; averaging an average adds only rounding. So what a rank
// expects is a guess that decides speed, and never the result.
//
// If the layout folds, a bucket travels as in Note [Fold], and a late gradient travels alone.

#include <lockstep/training/detail/step/workspace.h>

#include <exception>
#include <functional>
#include <memory>
#include <vector>

#include "fold.h"
#include "protocol/channel.h"

namespace lockstep::detail {

class Reducer : private BackwardListener {
 public:
  Reducer(Channel& channel, Workspace& work)
      : channel_(channel),
        work_(work),
        parameters_(work.parameters),
        layout_(work.layout),
        gradients_(work.gradients),
        passes_(work.passes) {}

  /// Runs a round whose header has been agreed, around `backward` if this rank has one. If that
  /// throws on any rank, all throw.
  void run(const std::function<void(BackwardListener*)>& backward);

  /// The order of the buckets, then each managed parameter's count of nested gradients.
  std::vector<std::int64_t> bucket_order();
  /// Takes the order from `main` and the counts from `own`, which are equally long.
  void set_bucket_order(const std::vector<std::int64_t>& main,
                        const std::vector<std::int64_t>& own);

 private:
  struct Bucket {
    /// Its run of the gradients' buffer, while it is on its way.
    at::Tensor values;
    /// What travels, which is `values` unless the wire has another type.
    at::Tensor wire;
    std::unique_ptr<Transfer> transfer;
    /// In place of those three.
    std::optional<Fold> fold;
    /// Gradients still expected in this round.
    std::int64_t awaited = 0;
    /// When its last gradient came, counted in arrivals.
    std::int64_t ready_at = 0;
  };
  struct Arrivals {
    bool in_graph = false;
    std::int64_t count = 0;
    /// How many came from nested backward passes last time; no graph shows those beforehand.
    std::int64_t nested = 0;
  };

  void plan();
  void guess_order(const std::vector<std::int64_t>& times);
  void begin() override;
  void arrived(std::size_t index) override;
  void replayed(const std::vector<Signal>& buckets) override;
  void send_ready();
  void send(std::size_t number);
  void receive(Bucket& bucket);
  std::exception_ptr close(const std::exception_ptr& failure);

  Channel& channel_;
  Workspace& work_;
  const Parameters& parameters_;
  const Layout& layout_;
  Gradients& gradients_;
  const BackwardPasses& passes_;

  /// The layout that the rest is for.
  std::uint64_t planned_ = 0;
  std::vector<Bucket> buckets_;
  /// The order of sending. Unlike the buckets' bounds it does not affect rounding, so it is learnt.
  std::vector<std::size_t> order_;
  bool needs_guess_ = false;
  std::vector<Arrivals> arrivals_;
  std::size_t sent_ = 0;
  std::int64_t clock_ = 0;
  bool begun_ = false;
};

}  // namespace lockstep::detail
