#pragma once

#include <lockstep/ddp/world.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace lockstep::detail {

/// A collective in flight. Its tensors are not touched until wait() returns.
class Transfer {
 public:
  virtual ~Transfer() = default;
  /// Blocks on the CPU; on a GPU, makes the current stream wait.
  virtual void wait() = 0;
};

/// Moves contiguous tensors, unchecked. All ranks start the same collectives in the same order.
class Transport {
 public:
  virtual ~Transport() = default;
  /// `op` is not `mean`.
  virtual std::unique_ptr<Transfer> all_reduce(const at::Tensor& tensor, ReduceOp op) = 0;
  virtual std::unique_ptr<Transfer> broadcast(const at::Tensor& tensor, int root) = 0;
  /// Both are 1-D; `output` takes each rank's `input` in turn.
  virtual std::unique_ptr<Transfer> all_gather(const at::Tensor& output,
                                               const at::Tensor& input) = 0;
  /// Both are 1-D bytes. `input` has a piece of `sizes[r]` for each rank r, and `output` takes this
  /// rank's piece from each rank in turn.
  virtual std::unique_ptr<Transfer> all_to_all(const at::Tensor& output, const at::Tensor& input,
                                               const std::vector<std::int64_t>& sizes) = 0;
  /// Fails all pending and later work. Called from the monitor's thread.
  virtual void abort() = 0;
  /// An error that no wait() would report. Polled from the monitor's thread.
  virtual std::optional<std::string> failure() { return std::nullopt; }
};

using TransportWrapper = std::function<std::shared_ptr<Transport>(std::shared_ptr<Transport>)>;

/// Puts a layer around the data transport, so that tests can watch it or plant faults. Nothing may
/// be in flight. A world of one rank has no transport, and `wrap` is not called.
void wrap_transport(const World& world, const TransportWrapper& wrap);

}  // namespace lockstep::detail
