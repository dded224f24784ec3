#pragma once

#include <lockstep/core/call_site.h>
#include <lockstep/core/models.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

class Plugin;

struct CaptureOptions {
  /// After so many replays of a graph, the body runs once more and must do what was recorded.
  std::int64_t check_every = 100;
  /// So many sets of input shapes get a graph each. Others run eagerly.
  std::int64_t max_graphs = 4;
};

/// A forward and backward pass that a GPU replays as one CUDA graph. Plugin::capture() makes one.
///
/// The first calls run the body eagerly and watch it. If it reads a device's value, communicates,
/// or does not do the same each time, that is logged and it goes on running eagerly. Afterwards the
/// body is seldom called, so whatever changes must be one of its inputs. On a CPU the checks are
/// the same, and a replay runs the body.
///
/// The body must not store tensors or count things on the CPU. The checks cannot see the arguments
/// of a kernel that is launched without LibTorch's dispatcher.
class Capture {
 public:
  /// From the inputs to the loss, followed by any other tensors that the program wants to see.
  using Body = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  Capture(Capture&&) noexcept;
  Capture& operator=(Capture&&) noexcept;
  ~Capture();

  /// Plugin::forward() of the body and then Plugin::backward() of its loss, with their contracts.
  /// Returns the body's results, detached. Inputs are on the world's device and need no gradient.
  ///
  /// Waits for the device when it records a graph, and throws Error if CUDA refuses that. If a body
  /// has changed since it was recorded, this throws UsageError as from inside backward, naming the
  /// steps in doubt; later calls run eagerly.
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs,
                                     const BackwardOptions& options = {},
                                     const CallSite& site = {});

  /// How many calls were replays.
  std::int64_t replays() const;
  /// Why the body runs eagerly for good, or nothing.
  const std::string& refusal() const;

 private:
  friend Plugin;
  struct Impl;
  explicit Capture(std::unique_ptr<Impl> impl);
  Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
