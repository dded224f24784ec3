#pragma once

// Note [Gradient store]
//
// The gradients of all trained parameters live in one flat buffer for each dtype. A parameter's
// slot is `present` when it holds a gradient; otherwise its bytes mean nothing. `.grad` is a view
// of the slot while the slot is `shown`, and undefined at all other times:
//
//  - while its bucket is in flight, so that autograd holds a late gradient aside;
//  - between the micro-batches of an accumulation count, so that the host's zero_grad() at the top
//    of its loop loses nothing;
//  - on a rank that only served others' rounds, whose host has no gradient of its own to discard.
//
// A backward does not copy each gradient as it comes. The slot holds autograd's tensor, and shows
// that, until its bucket leaves, until too many bytes are held, or until the backward ends. One
// launch then gathers all that are held.
//
// The host may discard, zero, edit or replace a shown `.grad` without telling us. audit() finds out
// before each backward and each step, from the tensor's identity, its version and a fingerprint.

#include <lockstep/kernels/detail/parameter_set.h>
#include <lockstep/kernels/detail/segment.h>
#include <lockstep/kernels/detail/stream_set.h>
#include <lockstep/kernels/scope.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

using Log = std::function<void(const std::string&)>;

/// Edits to gradients are looked for byte by byte in a run's first steps, and at each checksum.
constexpr std::int64_t kThoroughSteps = 3;

struct StoreOptions {
  int ranks = 1;
  std::int64_t accumulation_steps = 1;
  /// Stored gradients carry a loss scale.
  bool scaled = false;
  bool masters = false;
  /// Half parameters get fp32 slots.
  bool widen = false;
  Log log{};
  /// Half as much again may be held, so that a bucket seldom has to be gathered in two launches.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
};

/// What the backward calls of a step add up to.
struct Tally {
  std::int64_t samples = 0;
  /// Micro-batches in which a backward ran.
  std::int64_t units = 0;
  /// Backward calls with and without a sample count.
  std::int64_t declared = 0;
  std::int64_t undeclared = 0;
};

struct BackwardPass {
  at::Tensor loss;
  BackwardOptions options{};
  /// Applies the loss scale, if there is one.
  std::function<at::Tensor(const at::Tensor&)> scale{};
  /// Default: backward() on its argument.
  std::function<void(const at::Tensor&)> run{};
  /// Runs backward even for no sample, because other ranks' backward passes wait for this one.
  bool always_run = false;
  /// Takes the place of `loss` and `run`. It writes slots as record() does, with the loss times
  /// `weight`, and returns which.
  std::function<std::vector<std::size_t>(double weight, bool overwrite)> replay{};
};

/// Follows a backward, from autograd's thread.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;
  /// Inside the graph task, before any gradient.
  virtual void begin() = 0;
  virtual void arrived(std::size_t index) = 0;
};

/// What the host did to an averaged gradient. Other values are fingerprints of an edit.
enum Change : std::int64_t { kUnchanged = 0, kDropped = 1, kZeroed = 2, kFirstEdit = 3 };

class GradientStore {
 public:
  struct Slot {
    /// The buffer that holds it, or -1 while the parameter is not managed.
    int buffer = -1;
    std::int64_t offset = 0;
    at::Tensor view;
    /// Where the final gradient goes: `view`, or its fp32 twin.
    at::Tensor wide;
    /// What `.grad` was last set to.
    at::Tensor shown;
    /// A master weight, whose `.grad` follows the parameter's.
    at::Tensor mirror;
    /// While not managed: the `.grad` that earlier steps left behind, which nobody clears.
    at::Tensor leftover;
    /// A gradient that is yet to be gathered, in the slot's memory order, and the memory it pins.
    at::Tensor held;
    std::int64_t held_bytes = 0;
    /// It is added to the slot's values.
    bool adds = false;
    /// `shown` stands in for `view` until then.
    bool borrowed = false;
    c10::ScalarType dtype{};
    bool present = false;
    /// Holds a contribution that no round has averaged, and one that a round has.
    bool local = false;
    bool shared = false;
    /// Known to be all zeros.
    bool clean = true;
    bool in_flight = false;
    /// Hidden only for the length of another plugin's backward.
    bool stashed = false;
    std::int64_t change = kUnchanged;
    std::int64_t version = 0;
    std::uint64_t print = 0;
    std::uint64_t weight_print = 0;
    std::optional<unsigned> pre_hook;
  };

  /// Throws UsageError if another store has one of the parameters. Lays out nothing yet.
  GradientStore(ParameterSet& parameters, StoreOptions options);
  ~GradientStore();
  GradientStore(const GradientStore&) = delete;
  GradientStore& operator=(const GradientStore&) = delete;

  // Layout. The managed set only grows, and the layout is a pure function of it.

  /// Manages what the optimizers now train. Throws UsageError if a parameter changed its type.
  void refresh();
  void manage(const std::vector<std::size_t>& indices);
  /// In ascending order.
  const std::vector<std::size_t>& managed() const { return managed_; }
  const Slot& slot(std::size_t index) const { return slots_[index]; }
  const std::vector<at::Tensor>& buffers() const { return buffers_; }
  std::uint64_t layout_hash() const { return layout_hash_; }
  void set_mirror(std::size_t index, const at::Tensor& master);

  // Backward.

  void backward(const BackwardPass& pass, BackwardListener* listener);
  /// Whether a backward with these options should open a round.
  bool sync_due(const BackwardOptions& options) const;
  Scope no_sync();
  /// A declared sample count weights its loss by count / reference. All ranks share the value.
  double reference() const { return reference_; }
  void set_reference(double reference) { reference_ = reference; }
  /// While on, backward notes whether the loss and each gradient are finite, at a cost.
  void watch(bool on) { watching_ = on; }
  bool watching() const { return watching_; }
  /// What that found in this step, or nothing.
  const std::string& first_non_finite() const { return first_non_finite_; }

  // Capture.

  /// Runs backward so that its launches can be repeated: they add to the slots, or
  /// overwrite them while that flag on the device is set. Returns those slots, and changes no
  /// state.
  std::vector<std::size_t> record(const BackwardPass& pass, const double* overwrite);
  /// Whether the host has an autograd hook on a managed parameter.
  bool has_host_hook(std::size_t index) const;

  // Rounds.

  /// Hides a run of slots, last first, and in one launch writes their gradients over `divisor` to
  /// `wire`, which is their part of the buffer or has its length. Slots that have been sent before
  /// take in their late gradients.
  void depart(const std::vector<std::size_t>& run, const at::Tensor& wire, double divisor);
  /// Whether a gradient came after the slot departed.
  bool is_late(std::size_t index) const;
  StreamSet& streams() { return streams_; }
  /// Ends a round, after which exactly the parameters in `present` have gradients.
  void land(const std::function<bool(std::size_t)>& present);
  /// Follows the other ranks in dropping or zeroing an averaged gradient.
  void follow(std::size_t index, Change change);

  // The host's doings.

  /// Never throws: what is wrong is kept for problem(), so that all ranks can throw together.
  void audit();
  const std::string& problem() const { return problem_; }
  bool touched() const { return touched_; }
  void forget_changes();
  /// Whether this rank's host could have seen or made any of the gradients.
  bool involved() const { return visible_ || touched_ || tally_.units > 0; }
  bool any_local() const;
  /// Fingerprints cover every byte while this is on, and wait for the device.
  void set_thorough(bool on) { thorough_ = on; }

  // The step.

  const Tally& tally() const { return tally_; }
  bool edited() const { return edited_; }
  bool last_micro_batch() const {
    return ending_ || micro_batch_ + 1 >= options_.accumulation_steps;
  }
  void end_accumulation() { ending_ = true; }
  /// Throws UsageError if stepping now would pass over the host's edits to final gradients.
  void check_flush() const;
  bool accumulating() const { return micro_batch_ > 0; }
  /// Ends a micro-batch that is not the step's last.
  void next_micro_batch();
  /// What turns stored gradients into true ones, given the sum of all ranks' tallies; 0 without
  /// any sample. Throws UsageError if the tallies or an edit make that impossible.
  double settle(const Tally& total, bool edited);
  /// Whether a call of finalize_gradients() has anything to do.
  bool needs_finalizing();
  bool has_half_slots() const;
  /// Gives half slots their fp32 twins.
  void allocate_wide();
  /// Shows the slots' final values, which the caller has written to `wide` if `widened`.
  void make_final(bool widened);
  /// For a joined rank, whose host did not drop or assign the final gradients that others did.
  void set_final_presence(std::size_t index, bool present);
  bool is_final() const { return final_; }
  /// The tensor that holds the slot's gradient now.
  const at::Tensor& gradient(std::size_t index) const {
    return widened_ ? slots_[index].wide : slots_[index].view;
  }
  /// Discards all gradients and starts a new step.
  void clear();

 private:
  class PostHook;
  struct Owner;
  struct Recording;

  at::Tensor& grad_of(std::size_t index) const;
  void check_parameter(std::size_t index);
  void lay_out();
  void show(std::size_t index, const at::Tensor& tensor);
  void hide(std::size_t index);
  void show_all();
  void drop(std::size_t index);

  void hook(std::size_t index);
  void unhook(std::size_t index);
  bool in_foreign_backward() const;
  void before_gradient(std::size_t index);
  void after_gradient(std::size_t index);
  void after_plain_gradient(std::size_t index);
  void end_plain_backward();
  void replay(const BackwardPass& pass);
  void count_backward(std::optional<std::int64_t> samples);
  void run_pass(const BackwardPass& pass);

  void take(std::size_t index);
  void hold(std::size_t index, const at::Tensor& grad, bool adds);
  at::Tensor release(std::size_t index);
  kernels::Flow flow_into(const Slot& slot, bool keeps) const;
  void gather(const double* overwrite = nullptr);
  void gather_if_full(const double* overwrite = nullptr);
  void record_gradient(std::size_t index);
  void zero_absent();

  enum class Part : std::uint8_t { gradient, weight };
  std::vector<std::uint64_t> fingerprints(const std::vector<std::size_t>& indices, Part part) const;
  void seal(const std::vector<std::size_t>& indices);
  void seal_all();
  std::vector<std::size_t> audit_identities(std::size_t& dropped);
  std::size_t audit_values(const std::vector<std::size_t>& kept);
  void audit_assigned();
  std::size_t count_optimizer_entries() const;
  bool weights_rewritten(const std::vector<std::size_t>& indices, std::size_t out_of) const;
  void audit_optimizers();
  void audit_stateless_optimizers();
  void audit_mirrors();
  void note_change(Slot& slot, std::int64_t change);
  void complain(const std::string& problem);

  ParameterSet& parameters_;
  StoreOptions options_;
  std::vector<Slot> slots_;
  std::vector<std::size_t> managed_;
  std::vector<at::Tensor> buffers_;
  std::uint64_t layout_hash_ = 0;
  bool has_wide_ = false;

  /// May list a slot twice, or one that has let go.
  std::vector<std::size_t> held_;
  std::int64_t held_bytes_ = 0;
  StreamSet streams_;
  /// What a plain backward has reached since it was last sealed.
  std::vector<std::size_t> unsealed_;
  Recording* recording_ = nullptr;

  std::shared_ptr<Owner> owner_;
  BackwardListener* listener_ = nullptr;
  bool in_backward_ = false;
  int last_task_ = -1;
  int no_sync_depth_ = 0;
  bool logged_foreign_ = false;
  bool logged_rewrite_ = false;
  bool watching_ = false;
  bool thorough_ = true;
  double reference_ = 1;
  /// At the last backward.
  std::size_t optimizer_entries_ = 0;

  // Reset with each step.
  Tally tally_;
  std::int64_t micro_batch_ = 0;
  /// How often this micro-batch's host wrote the weights and then discarded the gradients.
  int rewrites_ = 0;
  bool ending_ = false;
  /// The host asked for final gradients in an earlier micro-batch, and got none.
  bool declined_ = false;
  bool counted_unit_ = false;
  bool visible_ = false;
  bool touched_ = false;
  bool edited_ = false;
  bool final_ = false;
  bool widened_ = false;
  /// The problem is thrown by the next plain backward, since this host may never call us again.
  bool urgent_ = false;
  std::string problem_;
  std::string first_non_finite_;
};

}  // namespace lockstep::detail
