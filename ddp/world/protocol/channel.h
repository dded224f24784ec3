#pragma once

// Note [Headers]
//
// Every call that involves other ranks starts with a header: one small all-reduce on the control
// group, of the same size whatever the call. Ranks in different calls therefore still meet, and
// all of them draw the same conclusion from the sum:
//
//  - All are in the same call: it goes ahead. Only now may data move.
//  - Some open a round of gradient averaging: the others serve it, and then repeat their header.
//  - Some have joined, and the rest are in a step or a mean: the joined ones make that call too.
//  - A hook has thrown on one, and others wait inside theirs: those calls throw, and the rest
//    repeat their header. See Note [Host code].
//  - Anything else is a mismatch. Only then are descriptions gathered for the message.
//
// A rank that throws between a call's header and its last transfer, as for lack of memory, is
// ahead of the others with its next header. That ends the world: by the header's sum if they reach
// it, and by the heartbeats if they are stuck in a transfer.

#include <lockstep/core/detail/participant.h>
#include <lockstep/ddp/detail/transport.h>
#include <lockstep/ddp/world.h>

#include <array>
#include <atomic>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "backend/backends.h"
#include "net/monitor.h"
#include "protocol/abort_check.h"
#include "protocol/rescues.h"
#include "protocol/vote.h"

namespace lockstep::detail {

/// It starts with the values of Occasion.
enum class CallKind : std::uint8_t { round, finalize, step, conclusion, mean, join, leave, other };
static_assert(static_cast<CallKind>(Occasion::conclusion) == CallKind::conclusion);

struct Call {
  /// What the ranks must agree on, as a message would show it.
  std::string what;
  CallSite site;
  CallKind kind = CallKind::other;
  /// The replica's number, or the length of a mean.
  std::int64_t subject = 0;
  /// The ranks must also agree on the line, unless there is a tag.
  bool by_site = false;
  /// Whether this rank can serve rounds while it waits.
  bool serves = true;
  /// Stands for `what` and `site` on a joined rank, which does not know them.
  std::optional<std::uint64_t> hash{};
};

/// The state behind a World.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  /// Summed over ranks along with a header.
  using Counts = std::array<std::int64_t, 65>;

  explicit Channel(WorldOptions options);
  ~Channel();
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  const WorldOptions& options() const { return options_; }
  int rank() const { return options_.rank; }
  int size() const { return options_.size; }
  c10::Device device() const { return options_.device.value_or(c10::kCPU); }
  void log(const std::string& line) const { options_.log(line); }
  /// Throws the world's fault, if it has one, after the rescues.
  void check();
  bool failed() const { return monitor_ && monitor_->failed(); }
  void expect_rescues(bool any) const {
    if (monitor_) monitor_->expect_rescues(any);
  }
  /// In headers and transfers, so far.
  Seconds waited() const { return waited_; }

  /// Returns once all ranks are in `call`. `counts` is asked again after each round served.
  Counts meet(const Call& call, const std::function<Counts()>& counts = {});

  /// The same with a struct of int64 fields.
  template <typename Make>
  auto meet_with(const Call& call, Make make) {
    using Fields = std::invoke_result_t<Make>;
    static_assert(std::has_unique_object_representations_v<Fields> &&
                  sizeof(Fields) <= sizeof(Counts));
    const Counts sums = meet(call, [&] {
      const Fields own = make();
      Counts counts{};
      std::memcpy(counts.data(), &own, sizeof own);
      return counts;
    });
    Fields total;
    std::memcpy(static_cast<void*>(&total), sums.data(), sizeof total);
    return total;
  }

  // Unchecked transfers, for calls whose header has been agreed. CPU tensors on a GPU world, and
  // the small messages below, use the control group.

  std::unique_ptr<Transfer> start_all_reduce(const at::Tensor& tensor, ReduceOp op);
  std::unique_ptr<Transfer> start_all_to_all(const at::Tensor& output, const at::Tensor& input,
                                             const std::vector<std::int64_t>& sizes);
  void wait(std::unique_ptr<Transfer> transfer);
  void all_reduce(const at::Tensor& tensor, ReduceOp op);
  void broadcast(const at::Tensor& tensor, int root);
  void all_gather(const at::Tensor& output, const at::Tensor& input);

  /// Waits for the latest, and throws the world's fault unless it has passed.
  void await_abort_check();
  /// This rank cannot finish the collective that it is in. Ends the world, and rethrows.
  [[noreturn]] void break_off();

  void reduce_numbers(std::vector<std::int64_t>& numbers, ReduceOp op);
  std::int64_t reduce_number(std::int64_t number, ReduceOp op);
  /// The lowest rank that is `eligible`, or size() if none is.
  int lowest_rank(bool eligible);
  bool all_equal(std::uint64_t value);
  std::string broadcast_text(const std::string& text, int root);
  std::vector<std::string> gather_texts(const std::string& text);
  /// If any rank has a `failure`: "WHAT on rank 1, so CONSEQUENCE: its message".
  std::optional<PeerError> blame(const std::exception_ptr& failure, const std::string& what,
                                 const std::string& consequence);

  /// Collective. The sum of `weighted`, an fp64 CPU vector, over ranks.
  void sum_for_mean(const Call& call, const at::Tensor& weighted);
  void join(const CallSite& site);
  bool joined() const { return joined_; }

  /// Numbers are handed out in the same order on all ranks.
  std::int64_t enroll(Participant& member);
  const std::map<std::int64_t, Participant*>& members() const { return members_; }
  void withdraw(std::int64_t number) { members_.erase(number); }

  Scope long_section(const std::string& name);
  void wrap_data(const TransportWrapper& wrap);

  AbortCheck abort_check{*this};
  Rescues rescues{*this};

  std::atomic<bool> stop_wanted = false;
  /// Set once the host has asked for signals to count.
  const std::atomic<bool>* signalled = nullptr;
  bool stop_agreed = false;
  /// A round is open on this rank, so no other collective may start.
  bool in_round = false;
  /// Sums inside forwards, whose backward is collective too: all so far, and those in live graphs.
  std::int64_t forward_sums = 0;
  std::atomic<std::int64_t> live_sums = 0;
  /// Rank 0 runs data-dependent initialisation alone.
  bool initializing = false;
  bool weights_in_doubt = false;
  std::int64_t sync_norm_layers = 0;
  std::int64_t gathers_with_grad = 0;

 private:
  struct Header {
    Vote call{};
    /// How many waits came before.
    Vote position{};
    std::int64_t kinds = 0;
    std::int64_t subjects = 0;
    std::int64_t openers = 0;
    std::int64_t joined = 0;
    std::int64_t stops = 0;
    /// Ranks whose hooks have thrown, that call from inside a hook, and that do so unharmed.
    std::int64_t failed = 0;
    std::int64_t hooked = 0;
    std::int64_t hooked_sound = 0;
    Counts counts{};
  };

  void connect(Invitation invitation);
  void leave();
  Header make_header(const Call& call) const;
  Header exchange(const Call& call, const Counts& counts);
  void arrange_round(const Call& call);
  void follow(std::int64_t replica, Occasion occasion, const Call& call);
  void arrange_following(const Call& call, const Header& sum);
  void interrupt_hooks(const Call& call, const Header& sum);
  std::string caught() const;
  void fail_halfway(std::int64_t position);
  [[noreturn]] void fail_mismatch(const Call& call);
  Transport& transport_for(const at::Tensor& tensor);
  void run(const std::function<std::unique_ptr<Transfer>()>& start, bool patient = false);
  void guard(const std::function<void()>& action);

  WorldOptions options_;
  int exceptions_ = std::uncaught_exceptions();
  std::map<std::int64_t, Participant*> members_;
  std::int64_t next_member_ = 0;
  std::uint64_t waits_ = 0;
  Seconds waited_{};
  bool joined_ = false;
  /// Guards the pointers against the monitor's thread.
  std::mutex backends_mutex_;
  Backends backends_;
  /// None for one rank. Last, so that its thread ends first.
  std::unique_ptr<Monitor> monitor_;
};

struct WorldAccess {
  static Channel& channel(const World& world) { return *world.channel_; }
};

/// "file.cpp:12"
std::string name_site(const CallSite& site);

}  // namespace lockstep::detail
