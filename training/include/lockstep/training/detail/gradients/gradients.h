#pragma once

// Note [Gradients]
//
// The gradients of all managed parameters live in the layout's flat buffers, a slot each. `.grad`
// is a view of the slot while the slot is `shown`, and undefined at all other times:
//
//  - while its bucket is being sent, so that autograd holds a late gradient aside;
//  - between the micro-batches of an accumulation count, so that the host's zero_grad() at the top
//    of its loop loses nothing;
//  - on a rank that only served others' rounds, whose host has no gradient of its own to discard.
//
// A backward does not copy each gradient as it comes. The slot holds autograd's tensor, and shows
// that, until its bucket leaves, until too many bytes are held, or until the backward ends. One
// launch then gathers all that are held.
//
// If the layout folds (Note [Fold]), a slot has only its `part` of the ranks' sum in the buffers.
// Its view is autograd's own tensor until the next round takes that, and else a placeholder.

#include <lockstep/core/detail/stream_set.h>
#include <lockstep/core/scope.h>
#include <lockstep/kernels/detail/segment.h>
#include <lockstep/training/detail/config.h>
#include <lockstep/training/detail/gradients/layout.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep::detail {

class Gradients {
 public:
  enum class State : std::uint8_t {
    /// The slot's bytes mean nothing.
    absent,
    local,
    averaged,
    /// An average, with more of this rank's own on top.
    mixed,
    /// In a round, to which this rank gave a gradient, or none.
    sent,
    sent_absent
  };

  struct Slot {
    State state = State::absent;
    /// Known to be.
    bool all_zero = true;
    /// Hidden only for the length of another plugin's backward.
    bool stashed = false;
    at::Tensor view;
    /// Where the final gradient goes: `view`, or its fp32 twin.
    at::Tensor final_view;
    /// What `.grad` was last set to.
    at::Tensor shown;
    /// A master weight, whose `.grad` follows the parameter's.
    at::Tensor mirror;
    /// Only if the layout folds. The first is 1-D, and counts while the slot has an average.
    at::Tensor part;
    at::Tensor placeholder;

    bool present() const { return state != State::absent && state != State::sent_absent; }
    bool has_local() const { return state == State::local || state == State::mixed; }
    bool has_average() const { return state == State::averaged || state == State::mixed; }
    bool in_round() const { return state == State::sent || state == State::sent_absent; }
    void add_local() {
      state = has_average() ? State::mixed : State::local;
      all_zero = false;
    }
  };

  /// Manages nothing yet.
  Gradients(const Parameters& parameters, Layout& layout, const Config& config);
  ~Gradients() { withdraw(); }
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;

  /// These lose their gradients.
  void follow_replaced(const std::set<std::size_t>& indices);
  /// Gives it back its slot's memory order. Throws UsageError if it changed its type or device.
  void follow_moved(std::size_t index);
  /// Gives slots to these parameters, which have none.
  void manage(const Indices& indices);
  /// Whether half parameters have fp32 slots from now on. Gradients keep their values.
  void set_fp32(bool on);
  /// Whether another backward would add to a half slot.
  bool would_add_in_half() const;
  void set_mirror(std::size_t index, const at::Tensor& master);

  const Slot& slot(std::size_t index) const { return slots_[index]; }
  /// The tensor that holds the slot's gradient now.
  const at::Tensor& operator[](std::size_t index) const {
    return in_final_ ? slots_[index].final_view : slots_[index].view;
  }
  /// Whether that is a placeholder.
  bool is_in_parts(std::size_t index) const;
  const std::vector<at::Tensor>& buffers() const { return buffers_; }
  /// For the kernels, a row for each parameter: reads its gradient, and writes to `final_view`. It
  /// is kept until the memory changes.
  const std::vector<kernels::Segment>& table();

  // Arrivals.

  /// Takes what autograd or the host left in `.grad`. With `keeps_sum`, an fp32 one stays there.
  void take(std::size_t index, bool keeps_sum = false);
  /// The same without a change to what is shown or known.
  void hold(std::size_t index, const at::Tensor& grad, bool adds);
  bool holds(std::size_t index) const { return held_[index].tensor.defined(); }
  /// May list a slot twice, or one that has let go.
  const Indices& holding() const { return holding_; }
  bool holds_too_much() const;
  /// Writes what is held to the slots. It overwrites them while that flag on the device is set.
  void gather(const double* overwrite = nullptr);
  void release_all();
  /// Gives the slots that have no gradient zeros, in one launch.
  void zero_absent();
  /// Before a second gradient in one backward. Returns whether autograd will add it in fp32.
  bool continue_in_fp32(std::size_t index);
  /// If the layout folds, before autograd adds to `.grad`.
  void make_room(std::size_t index);
  /// `launch` adds to the slots that it returns, or overwrites them.
  void add_replayed(const std::function<const Indices&(bool overwrite)>& launch);

  // Rounds.

  /// Hides a bucket's slots, and in one launch writes their gradients over `divisor` to `wire`,
  /// which is their part of the buffer or has its length. A second call takes in late gradients.
  void pack(const Layout::Bucket& bucket, const at::Tensor& wire, double divisor);
  /// In place of that if the layout folds: hides a slot, and gives up its local gradient, if any.
  at::Tensor hand_in(std::size_t index);
  /// Whether a gradient came after the slot was packed.
  bool is_late(std::size_t index) const {
    return slots_[index].in_round() && grad_of(index).defined();
  }
  StreamSet& streams() { return streams_; }
  /// Exactly the parameters that are not 0 in `present` then have gradients.
  void end_round(std::span<const std::int64_t> present);

  // What the host sees.

  /// Returns the slots that were hidden.
  Indices show_all();
  void hide(std::size_t index) { show(index, at::Tensor()); }
  void hide_all();
  /// Hides it for the length of another plugin's backward, whose gradient the second discards.
  void stash(std::size_t index);
  void unstash(std::size_t index);
  /// Whether this rank's host has been shown the gradients.
  bool visible() const { return visible_; }
  /// Gives half slots their fp32 twins.
  void allocate_final();
  /// The reverse: copies the fp32 slots of half parameters into twins of their own type.
  void round_into_final();
  /// Shows final values, which the caller has written to `final_view` if `in_final`.
  void show_final(bool in_final);
  /// Shows the slot's values, which the caller has written or is about to.
  void show_written(std::size_t index);
  /// Takes in what the host assigned to `.grad` of these hidden slots.
  void take_assigned(const Indices& indices);
  void set_all_zero(std::size_t index, bool all_zero) { slots_[index].all_zero = all_zero; }
  void zero(std::size_t index);
  /// Whether the host has zeroed its placeholder since the last call.
  bool take_zeroing(std::size_t index);
  void drop(std::size_t index);
  /// Drops them all, even if it then throws for lack of memory.
  void clear();
  /// Takes every `.grad` of ours from the host for good, and frees the buffers.
  void withdraw();

 private:
  /// A gradient that is yet to be gathered, in the slot's memory order.
  struct Held {
    at::Tensor tensor;
    /// The memory that it pins.
    std::int64_t bytes = 0;
    /// It is added to the slot's values.
    bool adds = false;
    /// `.grad` is shown in place of the slot until then.
    bool stands_in = false;
  };

  at::Tensor& grad_of(std::size_t index) const { return parameters_[index].tensor.mutable_grad(); }
  void grow();
  void allocate();
  void show(std::size_t index, const at::Tensor& tensor);

  void give_part(std::size_t index);
  void take_whole(std::size_t index);
  at::Tensor in_memory_order(std::size_t index, const at::Tensor& grad) const;
  at::Tensor release(std::size_t index);
  kernels::Flow flow_into(std::size_t index, bool keeps) const;

  const Parameters& parameters_;
  Layout& layout_;
  const Config& config_;
  std::vector<at::Tensor> buffers_;
  // For each parameter.
  std::vector<Slot> slots_;
  std::vector<Held> held_;
  /// The tensor that the slot is for.
  std::vector<at::Tensor> owners_;
  /// While not managed: the `.grad` that earlier steps left behind, which nobody clears.
  std::vector<at::Tensor> leftovers_;
  /// For `view`, and once in_final, for `final_view`. Empty when stale.
  std::array<std::vector<kernels::Segment>, 2> tables_;

  Indices holding_;
  std::int64_t held_bytes_ = 0;
  StreamSet streams_;

  bool has_final_ = false;
  bool in_final_ = false;
  bool visible_ = false;
  /// A gradient has come since all were last hidden.
  bool received_ = false;
};

}  // namespace lockstep::detail
