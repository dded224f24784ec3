#pragma once

// Note [True gradients]
//
// Inside a backward, gradients are too large by the loss scale and the weight of the rank's share.
// The host is not to notice. So for one backward, each of its hooks in the graph is wrapped in a
// division and a multiplication, and each `.grad` that no plugin keeps is divided afterwards.
// The same goes for each backward that the host starts inside it.
//
// What the host gets that way may have overflowed, although no parameter's gradient shows it, or a
// hook may clamp the overflow away. So all of it is looked at, and the step's pass 1 is told.

#include <lockstep/training/detail/gradients/graph.h>
#include <lockstep/training/detail/step/updater.h>

#include <map>
#include <mutex>

namespace lockstep::detail {

/// Becomes NaN, on the device, when a gradient that went to the host has overflowed.
struct OverflowFlag {
  at::Tensor value{};
  /// It stays so, since a replay may write to it unheard.
  bool used = false;
};

class TrueGradients {
 public:
  /// `updater` has scaled `roots`, and they have that `weight`. If the backward `accumulates`, it
  /// writes to the leaves' `.grad`.
  TrueGradients(Workspace& work, const Updater& updater, OverflowFlag& flag,
                const std::vector<at::Tensor>& roots, double weight, bool accumulates);
  ~TrueGradients() {
    ignoring_errors([this] { finish(); });
  }
  TrueGradients(const TrueGradients&) = delete;
  TrueGradients& operator=(const TrueGradients&) = delete;

  /// It is at least fp32 if it `widens`, or would underflow in fp16.
  at::Tensor unscaled(const at::Tensor& gradient, bool widens = false);
  /// Takes the wrappers off, and settles the leaves and the flag.
  void finish();

  /// Whether this thread is in a wrapped hook.
  static bool in_hook();

 private:
  class Call;
  class PreHook;
  class PostHook;

  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void take_in(const torch::autograd::edge_list& roots, bool accumulates);
  template <typename Hook>
  void wrap(std::unique_ptr<Hook>& hook, bool on);
  void wrap_all(bool on);

  Workspace& work_;
  const Updater& updater_;
  OverflowFlag& flag_;
  const double weight_;
  const bool scaled_;
  const c10::Device device_;
  /// They keep the nodes alive.
  torch::autograd::edge_list roots_;
  Nodes hooked_nodes_;
  std::vector<at::Tensor> hooked_leaves_;
  /// Each with the `.grad` that it had. Those of a nested backward are mostly gone by the end.
  std::map<WeakTensor, at::Tensor> leaves_;
  at::Tensor factor_;
  at::Tensor scale_;
  std::optional<Scope> nested_;
  /// Autograd has a thread for each device.
  std::mutex mutex_;
  std::vector<at::Tensor> sums_;
};

}  // namespace lockstep::detail
