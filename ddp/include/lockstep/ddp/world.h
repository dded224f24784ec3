#pragma once

#include <ATen/core/Tensor.h>
#include <lockstep/core/call_site.h>
#include <lockstep/core/scope.h>
#include <lockstep/ddp/error.h>
#include <lockstep/ddp/world_options.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

namespace detail {
class Channel;
struct WorldAccess;
}  // namespace detail

enum class ReduceOp : std::uint8_t { sum, mean, min, max, product };

/// The processes of one run. Copies share the connection; use it from one thread at a time.
///
/// A call marked collective is made by every rank, in the same order. Each is checked before data
/// moves, and throws MismatchError when ranks disagree. It throws RankLostError or StallError when
/// a rank is gone or never arrives. After these three, every collective throws.
///
/// Tensors are on the CPU or on device(). On a GPU the work is queued on the current stream.
/// Only all_gather_with_grad() carries a gradient, and a backward that reaches the result of
/// another call throws UsageError. A bad argument throws UsageError before anything is sent.
class World {
 public:
  /// Collective. Meets the other ranks, or throws RendezvousError. One rank opens no socket.
  ///
  /// Destroying the last copy waits for the other ranks to finish too. During stack unwinding it
  /// tells them that this rank failed instead.
  explicit World(const WorldOptions& options);

  /// World(WorldOptions::from_env()).
  static World from_env();

  int rank() const;
  int size() const;
  int local_rank() const;
  /// Whether this is rank 0.
  bool is_main() const;
  /// Where this rank's model belongs.
  c10::Device device() const;

  /// Collective. Combines `tensor` over ranks, in place. `min` and `max` keep NaN.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = ReduceOp::sum,
                  const CallSite& site = {}) const;

  /// Collective. Overwrites `tensor` with the root's.
  void broadcast(const at::Tensor& tensor, int root = 0, const CallSite& site = {}) const;
  /// Collective. Returns the root's `text`.
  std::string broadcast(const std::string& text, int root = 0, const CallSite& site = {}) const;

  /// Collective. Every rank's tensor, in rank order. They may differ in their first dimension.
  std::vector<at::Tensor> all_gather(const at::Tensor& tensor, const CallSite& site = {}) const;
  /// Collective. The same, joined along the first dimension, for a loss over the whole batch. Its
  /// backward is collective too, and gives each rank the sum of all ranks' gradients for its rows.
  /// Inside Plugin::initialize() it gives this rank's rows alone.
  at::Tensor all_gather_with_grad(const at::Tensor& tensor, const CallSite& site = {}) const;
  /// Collective. Every rank's text, in rank order.
  std::vector<std::string> all_gather(const std::string& text, const CallSite& site = {}) const;

  /// Collective. Returns once all ranks have called it. Does not wait for the device.
  void barrier(const CallSite& site = {}) const;

  /// Collective. The mean over all samples, given this rank's mean `value` over `count` samples.
  /// With a count of 0 the value is ignored; with no sample on any rank the result is NaN.
  double mean(double value, std::int64_t count = 1, const CallSite& site = {}) const;
  /// The same for each element. Waits for the device, and returns fp64 on the CPU.
  at::Tensor mean(const at::Tensor& values, std::int64_t count = 1,
                  const CallSite& site = {}) const;

  /// Collective. Rank 0 runs `work`, which makes no collective call, while the others wait without
  /// a limit. If it throws, so does this call; the others throw PeerError.
  void on_main(const std::function<void()>& work, const CallSite& site = {}) const;

  /// Exempts this rank from the stall limit while the scope lives. Waiting ranks log `name`.
  Scope long_section(const std::string& name) const;

  /// Collective. For a rank that has run out of data: applies the others' steps and serves their
  /// means with a count of 0, until every rank has joined. Any other collective is a mismatch.
  void join(const CallSite& site = {}) const;

  /// How long this rank has waited in collectives so far, for other ranks and for transfers. The
  /// slowest rank waits least. On a GPU it leaves out transfers, for which only the device waits.
  Seconds waited() const;

  /// Asks all ranks to stop. Safe from any thread.
  void request_stop() const;
  /// Makes SIGTERM and SIGINT call request_stop(), replacing the process's handlers. A second
  /// Ctrl-C ends the process. SIGPIPE no longer does, so a closed output cannot cost the last save.
  void stop_on_signals() const;
  /// Whether any rank had asked to stop by the last step or collective, so all ranks get the same
  /// answer. Does not communicate.
  bool stop_requested() const;

 private:
  friend struct detail::WorldAccess;
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace lockstep
