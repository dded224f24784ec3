#pragma once

#include <lockstep/training/detail/gradients/gradients.h>
#include <lockstep/training/detail/gradients/visit.h>

namespace lockstep::detail {

/// Moves this thread to a stream that waits only for a part of a replay, until the scope ends.
using Signal = std::function<Scope()>;

/// What a recorded backward does each time that it is replayed.
struct Recorded {
  Indices slots;
  /// For each bucket, the moment from which it is complete. Empty if only the end is known.
  std::vector<Signal> buckets;
};

/// Follows one of our own backward passes, from autograd's thread.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;
  /// Inside the graph task, before any gradient.
  virtual void begin() = 0;
  virtual void arrived(std::size_t index) = 0;
  /// In place of those two, once a replay has been launched.
  virtual void replayed(const std::vector<Signal>& buckets) = 0;
};

/// Hears of the backward passes that the host runs by itself. It may throw to refuse one.
class PlainListener {
 public:
  virtual ~PlainListener() = default;
  /// Also for autograd::grad, and for another plugin's backward.
  virtual void before_plain_backward() = 0;
  /// What its gradients are to be multiplied by.
  virtual double weigh_plain_backward() = 0;
  virtual void before_plain_gradient() = 0;
  virtual void after_plain_backward() = 0;
  /// Another plugin's backward has reached a parameter.
  virtual void visited() = 0;
};

/// Runs autograd, and hears through its hooks of every gradient that reaches a managed parameter.
/// Those of our own passes and of the host's go to the Gradients, and other plugins' are discarded
/// (Note [Visits]).
class BackwardPasses {
 public:
  struct Pass {
    /// Not the host's own loss, since it gets a hook.
    at::Tensor root;
    /// Default: backward() on its argument.
    std::function<void(const at::Tensor&)> run{};
    bool retain_graph = false;
    /// It is of no sample, so its zeros count as no gradient.
    bool empty = false;
  };

  /// Throws UsageError if another plugin has one of the parameters.
  BackwardPasses(const Parameters& parameters, const Layout& layout, Gradients& gradients,
                 const Config& config);
  ~BackwardPasses();
  BackwardPasses(const BackwardPasses&) = delete;
  BackwardPasses& operator=(const BackwardPasses&) = delete;

  /// Does nothing if it has our hooks already.
  void hook(std::size_t index);
  /// Takes them from the tensor that this parameter had, if that is another.
  void follow_replaced(std::size_t index);
  /// When the gradients are discarded.
  void clear();

  void listen(PlainListener* listener) { plain_listener_ = listener; }
  void run(const Pass& pass, BackwardListener* listener);
  bool in_backward() const { return in_backward_; }
  /// Gathers what a plain backward has left, and returns the slots that it wrote to or showed.
  Indices end_plain_backward();
  /// Another plugin's latest, or null.
  const std::shared_ptr<Visit>& visit() const { return visit_; }
  /// Ends this plugin's to others.
  void end_visits();
  /// While on, backward notes the first parameter whose gradient is not finite, at a cost.
  bool watching = false;
  std::string first_non_finite;

  /// Runs backward so that its launches can be repeated: they add to the slots, or overwrite them
  /// while that flag on the device is set. It changes no state. If there is a `signal`, that is
  /// called after the launches that complete a bucket.
  Recorded record(const Pass& pass, const double* overwrite, const std::function<Signal()>& signal);
  /// `launch` repeats such a recording.
  void replay(const std::function<const Recorded&(bool overwrite)>& launch,
              BackwardListener* listener);
  /// Whether the backward that is running reaches this parameter, without a nested one.
  bool is_in_graph(std::size_t index) const;
  /// As it begins: for each parameter, about how many nodes will run before its gradient is there.
  std::vector<std::int64_t> expected_times() const;
  /// Whether the host has an autograd hook on a managed parameter.
  bool has_host_hook(std::size_t index) const;
  /// For any leaf: whether a plugin has hooks on it, and whether the host has used register_hook().
  static bool is_hooked(const at::Tensor& leaf);
  static bool has_tensor_hook(const at::Tensor& leaf);

 private:
  class PostHook;
  struct Owner;
  class Recording;
  struct Hooked {
    at::Tensor tensor;
    unsigned pre_hook = 0;
  };

  at::Tensor& grad_of(std::size_t index) const { return parameters_[index].tensor.mutable_grad(); }
  void unhook(std::size_t index);
  Owner* visitor() const;
  void before_own_gradient(std::size_t index);
  at::Tensor before_gradient(std::size_t index, const at::Tensor& gradient);
  void discard_visitors(std::size_t index, Owner& visitor);
  void after_gradient(std::size_t index);
  void run_pass(const Pass& pass);

  const Parameters& parameters_;
  const Layout& layout_;
  Gradients& gradients_;
  /// For each parameter that has had hooks.
  std::vector<Hooked> hooked_;
  Indices reached_plainly_;
  std::shared_ptr<Owner> owner_;
  BackwardListener* listener_ = nullptr;
  PlainListener* plain_listener_ = nullptr;
  /// The listener then takes each gradient.
  bool recording_ = false;
  int last_task_ = -1;
  bool in_backward_ = false;
  /// Of the plain backward in that task.
  std::optional<double> plain_weight_;
  std::shared_ptr<Visit> visit_;
};

}  // namespace lockstep::detail
