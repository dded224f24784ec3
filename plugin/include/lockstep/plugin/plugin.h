#pragma once

#include <lockstep/amp/amp.h>
#include <lockstep/core/hook_handle.h>
#include <lockstep/ddp/world.h>
#include <lockstep/plugin/capture.h>
#include <lockstep/plugin/options.h>
#include <lockstep/plugin/state_hooks.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

namespace samplers {
class DistributedSampler;
}

namespace detail {
struct PluginAccess;
}

/// How soon a step's result is needed. On a CPU it is always known at once.
enum class Timing : std::uint8_t {
  /// Even if the CPU must wait for the GPU to run out of work.
  prompt,
  /// In the next step, when the GPU has its forward and backward to do.
  late
};

/// Mixed precision and data parallelism for a program's training loop, with one loss scale.
///
/// The models and optimizers stay the program's own, and outlive every call. Calls marked
/// collective are made by every rank in the same order, and throw what World's do. A bad argument,
/// or a call at the wrong moment, throws UsageError. No call waits for the device unless it says
/// so. Use a plugin from one thread at a time, but for autocast().
///
/// A TorchScript module is rewritten after its first runs, and then rounds differently. Autocast
/// prevents that, but at O0 and O3 a resume repeats a script's bits only after
/// torch::jit::setGraphExecutorOptimize(false).
class Plugin {
 public:
  /// Collective. Checks that the ranks agree, or throws DivergenceError; gives all of them rank 0's
  /// parameters and buffers; casts the model; and adopts the optimizer's state. The model is
  /// already on world.device(). Throws UsageError for bad options.
  Plugin(const World& world, const ModelRef& model, torch::optim::Optimizer& optimizer,
         const PluginOptions& options = {}, const CallSite& site = {});
  /// The same for models, bare tensors and optimizers that share a loss.
  Plugin(const World& world, const Models& models, const Optimizers& optimizers,
         const PluginOptions& options = {}, const CallSite& site = {});
  /// Gives the parameters their fp32 values back, without communicating. Sharded masters and
  /// moments are lost unless detach() came first. It does not look for new tensors, so call
  /// detach() if the last thing that the program did was to replace one.
  ~Plugin();
  Plugin(const Plugin&) = delete;
  Plugin& operator=(const Plugin&) = delete;

  // Forward. Any rank may run one at any time.

  /// Runs the forward hooks. Between them it sets the opt level's autocast, and gives this rank
  /// random numbers of its own. What an after_forward hook throws comes from the plugin's next
  /// call.
  class [[nodiscard]] PrecisionScope {
   public:
    explicit PrecisionScope(Plugin& plugin);
    PrecisionScope(const PrecisionScope&) = delete;
    PrecisionScope& operator=(const PrecisionScope&) = delete;

   private:
    std::optional<Scope> end_;
    std::optional<Scope> stream_;
    std::optional<amp::Autocast> autocast_;
  };
  PrecisionScope precision_scope() { return PrecisionScope(*this); }

  /// Calls `function` in a precision scope, and returns its result.
  template <typename Function>
  decltype(auto) forward(Function&& function) {
    const auto scoped = [&]() -> decltype(auto) {
      const PrecisionScope scope(*this);
      return std::forward<Function>(function)();
    };
    if constexpr (std::is_void_v<decltype(scoped())>) {
      scoped();
      finish_cleanups();
    } else {
      decltype(auto) result = scoped();
      finish_cleanups();
      return result;
    }
  }

  /// The opt level's precision alone, for forwards without gradients on other threads. Any thread
  /// may call it at any time, but none reads the weights during the plugin's other calls.
  amp::Autocast autocast() const;

  /// An input in the type that the model takes: half at O3, else unchanged.
  at::Tensor cast_input(const at::Tensor& input) const;

  /// Collective. Runs data-dependent initialisation on rank 0, in a precision scope, and gives all
  /// ranks its parameters and buffers. If `work` throws, the other ranks throw PeerError. `work`
  /// should run no backward, since under autocast set_data() may change a parameter's type until
  /// the scope ends. Keep a layer's "initialised" flag in a buffer, so that it is copied too.
  void initialize(const std::function<void()>& work, const CallSite& site = {});

  /// Which share of the step this rank computes in this micro-batch, for a loop without a sampler.
  /// With the option `shares` it may have none, and from this call to step() the default generators
  /// are that share's own.
  std::optional<std::int64_t> share();
  /// That option.
  std::int64_t shares() const;

  // Backward.

  /// Scales `loss`, runs backward and averages the gradients while it runs; `.grad` stays scaled.
  /// Ranks may call it any number of times in a step, or not at all. If it throws on one rank, the
  /// others throw PeerError from their current call and the step's gradients are discarded. Waits
  /// for the device only in a run's first steps, in those that compare the replicas, and when
  /// overflows near their limit.
  void backward(const at::Tensor& loss, const BackwardOptions& options = {},
                const CallSite& site = {});
  /// The same, but passes the scaled loss to `run`, which runs backward itself.
  void scale_loss(const at::Tensor& loss, const std::function<void(const at::Tensor&)>& run,
                  const BackwardOptions& options = {}, const CallSite& site = {});
  /// torch::autograd::grad of the sum of `outputs`, computed under the loss scale and unscaled.
  /// If that overflows, the next step is skipped.
  std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                               const std::vector<at::Tensor>& inputs,
                               const GradOptions& options = {});
  /// Makes a pass that stands for forward() and backward(), and is replayed as a CUDA graph. It
  /// throws UsageError once this plugin is gone. Does not communicate, and ranks need not agree.
  Capture capture(Capture::Body body, const CaptureOptions& options = {});
  /// Keeps each backward in the scope on this rank. Their gradients add up.
  Scope no_sync();

  /// Collective, idempotent. After it the gradients are averaged, unscaled, at least fp32 and free
  /// to edit, in the same way on all ranks. In a micro-batch other than a step's last it does
  /// nothing, and returns false.
  bool finalize_gradients(const CallSite& site = {});
  /// For each parameter of the optimizers, its fp32 master or else itself, with its gradient.
  /// Throws UsageError when the masters are sharded or compact.
  std::vector<at::Tensor> master_params();

  /// Collective if the masters are sharded, and else it does nothing. From now on only the moments
  /// are, so each rank can read and write its weights with their full precision.
  void unshard_masters(const CallSite& site = {});

  // The step.

  /// Collective. Reduces what is pending, unscales, clips, updates and clears the gradients. A
  /// non-finite gradient on any rank skips the update on all. It reads the previous step's status,
  /// which does not wait for any later work. It waits for all of the device's work only with an
  /// optimizer that is not fused, in the first steps, when it compares the replicas, and once after
  /// edits to gradients that were not final. Throws DivergenceError if the ranks' weights or
  /// options differ, and TrainingError at the limits `max_consecutive_skips` and
  /// `report_unused_at`.
  ///
  /// After an overflow, each element of a buffer that is not finite takes back its earlier value.
  /// So write intended infinities in initialize(), or in place between a step and the next forward.
  /// To leave a step out after finalize_gradients(), all ranks call zero_grad() in its place.
  StepResult step(const CallSite& site = {});
  /// Collective. The same for an optimizer that evaluates the loss by itself, as LBFGS does.
  /// `closure` runs forward and backward on this rank's share, and returns the loss. The optimizer
  /// gets that and the gradients as means over ranks. If an evaluation overflows or throws, the
  /// weights are as before the step. No rank may have joined. Waits for the device.
  ///
  /// With any other of torch::optim's optimizers, with several, or with `accumulation_steps`, it is
  /// closure() followed by step().
  template <std::invocable Closure>
  StepResult step(Closure&& closure, const CallSite& site = {}) {
    return step_with(std::ref(closure), site);
  }
  /// Makes the current micro-batch its step's last, as at the end of the data: finalize_gradients()
  /// and step() then act. All ranks call it. Does not communicate.
  void end_accumulation();
  /// Collective. end_accumulation(), then step(); with no gradient, that step is a skipped one.
  /// Throws UsageError if finalize_gradients() has returned false in this step, since the loop's
  /// edits would be passed over.
  StepResult flush(const CallSite& site = {});
  /// Waits until the last step's result is known, and runs its on_update or on_overflow hooks if
  /// they have not run. The next step does this by itself, as does each call that reads or ends
  /// the state. What those hooks throw is thrown here, on this rank alone.
  void synchronize();

  /// Collective, between steps. Prunes and grows `parameter` in place along `dim`, with its master,
  /// its moments and its averages. `keep` is a mask, or indices that may repeat, and the same on
  /// all ranks; undefined keeps all. Rank 0's `add` follows those slices, with fresh moments.
  /// Waits for the device. If it throws, it does so on all ranks and has changed nothing.
  void resize(const at::Tensor& parameter, const at::Tensor& keep, const at::Tensor& add = {},
              std::int64_t dim = 0, const CallSite& site = {});

  /// An optimizer for a trainer that knows nothing else: it has the real optimizers' groups, whose
  /// options it shares from step to step, and its step() is this plugin's.
  torch::optim::Optimizer& as_optimizer();

  /// Collective. World::join(), then throws DivergenceError if the replicas differ. Waits for the
  /// device.
  void join(const CallSite& site = {});
  /// World::stop_requested(), but false between the micro-batches of a step.
  bool stop_requested() const;

  /// Steps taken, skipped ones included.
  std::int64_t steps() const;
  /// Updates applied. Waits for the last step's result, and runs its hooks.
  std::int64_t updates();
  /// The scale that the next backward uses. Waits for the device.
  double loss_scale() const;
  /// How many times too large the gradients are that the calling code sees, as an fp32 scalar on
  /// the device. In a custom function's backward it is the loss scale times the weight of the
  /// rank's share. Hooks, retain_grad() and inputs get true gradients, so elsewhere it is 1.
  at::Tensor gradient_scale() const;
  /// The half type in use; none at O0.
  std::optional<c10::ScalarType> half_dtype() const;
  /// These two stay valid after detach().
  const World& world() const;
  const Optimizers& optimizers() const;
  /// Each parameter once, in the same order on all ranks.
  std::vector<std::pair<std::string, at::Tensor>> named_parameters() const;
  std::vector<std::pair<std::string, at::Tensor>> named_buffers() const;
  /// The L2 norm of each of named_parameters()' gradients, 0 where there is none: fp64, on the
  /// device. Throws UsageError unless the gradients are final.
  at::Tensor grad_norms();

  // Hooks. Those of a kind run in the order they were added. All but the forward hooks run on every
  // rank, joined ones too.
  // In a step: before_forward, after_forward, before_step, on_gradients, on_update or on_overflow,
  // on_step.
  //
  // If one of the step's hooks, or an optimizer that is not fused, throws on some ranks, the other
  // hooks still run. All ranks then take a sound rank's weights and options, and throw: the rest a
  // PeerError. A joined one only logs, unless all ranks failed. A step that had not yet updated is
  // dropped, and does not count. What a hook throws between collective calls waits for the plugin's
  // next one.

  /// Around each precision scope, on the rank that opens it, so they make no collective call.
  HookHandle before_forward(std::function<void()> hook);
  HookHandle after_forward(std::function<void()> hook);
  /// At the start of each step, after all hooks of the step before. The optimizers then have the
  /// learning rates that this step uses. It makes no collective call if ranks may have joined.
  HookHandle before_step(std::function<void()> hook);
  /// When the gradients become final, before clipping. They may be non-finite.
  HookHandle on_gradients(std::function<void()> hook);
  /// After an applied update, and after an overflow. On a GPU these two run in the next forward,
  /// step or synchronize(), which waits for the step's result, so they make no collective call. No
  /// forward waits for a late hook, which therefore leaves the weights alone.
  HookHandle on_update(std::function<void(const StepResult&)> hook, Timing timing = Timing::prompt);
  HookHandle on_overflow(std::function<void(const StepResult&)> hook,
                         Timing timing = Timing::prompt);
  /// At the end of each step, applied or skipped.
  HookHandle on_step(std::function<void(const StepResult&)> hook);
  /// An on_update hook that sees the weights before anything else changes them, and yet makes
  /// nothing wait. On a GPU it may therefore run before the result is known. It then gets `skip`,
  /// an fp64 scalar on the device, and the work that it queues must do nothing unless that is 0.
  HookHandle on_new_weights(std::function<void(const StepResult&, const at::Tensor& skip)> hook);
  /// After resize(). `carry` does the same to a tensor of the parameter's old shape, and gives an
  /// undefined one for any other.
  using Carry = std::function<at::Tensor(const at::Tensor&)>;
  HookHandle on_resize(std::function<void(const at::Tensor& parameter, const Carry& carry)> hook);

  /// Does not communicate. Steps throw DivergenceError if another rank gives `name` another value.
  HookHandle require_same(const std::string& name, const std::string& value);
  /// Saves and loads more state under `name`. A checkpoint without it is refused. If one with it
  /// has been loaded already, this call loads that state.
  HookHandle add_state(const std::string& name, StateHooks hooks);

  /// Steps `scheduler` after each applied update, as a late hook, and checkpoints its count. It
  /// outlives the hook, and a step throws UsageError if the program steps it too. It sees and sets
  /// the rates without any LrSchedule's factor.
  HookHandle add_scheduler(torch::optim::LRScheduler& scheduler,
                           const std::string& name = "scheduler");
  /// What hooks::LrSchedule does, until the handle is removed.
  HookHandle add_schedule(std::function<double(std::int64_t)> factor,
                          const std::string& name = "lr_schedule");
  /// Calls `scheduler` with the rates that the optimizers would have without such schedules.
  void without_schedules(const std::function<void()>& scheduler);

  /// Checkpoints the position of `sampler`, and has it deal out any `shares`. Throws UsageError if
  /// it is made for another rank. Does not communicate: the next step throws DivergenceError if
  /// ranks' samplers differ in an option.
  HookHandle add_sampler(const samplers::DistributedSampler& sampler,
                         const std::string& name = "sampler");
  /// Saves and loads all of `other` with this plugin, so that a GAN's two halves are always of one
  /// moment. `other` outlives the hook. For a rescue, this plugin is the one that steps last.
  HookHandle add_plugin(Plugin& other, const std::string& name);

  // Checkpoints. Only rank 0 needs to see the files. These wait for the device, and throw
  // CheckpointError on all ranks.

  /// Collective, between steps. Publishes a checkpoint under `root` atomically; returns its path.
  /// Checkpoints there that are not in this run's past no longer count, and are not deleted. It is
  /// refused while another live run saves there, and once a trained weight is no longer finite.
  /// Throws UsageError while any rank has gradients that a step has yet to apply, and
  /// DivergenceError if the replicas differ. Inside swap_in() it stores the trained weights.
  std::filesystem::path save(const std::filesystem::path& root, const SaveOptions& options = {},
                             const CallSite& site = {});
  /// Collective. Returns when a background save is on the disk, or throws its failure.
  void wait_for_save(const CallSite& site = {});
  /// Collective. From now on, when a rank is lost, freezes or throws, a survivor saves the last
  /// completed step under `root` before its own call throws; or it logs why it cannot. Throws
  /// UsageError for added state that does not allow that.
  ///
  /// It holds what save() would have just before the next forward, but only the survivor's buffers
  /// and generators. So the noise goes on exactly only if all ranks have one seed. On a GPU a fault
  /// may take back the step that returned last.
  void rescue_to(const std::filesystem::path& root, const CallSite& site = {});
  /// Collective. Loads one checkpoint, or the newest under a root. It may come from any number of
  /// ranks and any opt level. Nothing changes unless all of it is sound and fits. If a load hook
  /// throws after that, steps and saves throw UsageError until a load succeeds.
  void load(const std::filesystem::path& path, const CallSite& site = {});
  /// Collective. Loads the checkpoint that was saved last under `root`, or returns nothing if there
  /// is none. It passes over those that are damaged, and logs that. It throws if all are, or if one
  /// does not fit, cannot be read, or has a newer format.
  ///
  /// Here and in load(), the saved learning rates replace the program's. Set new ones afterwards.
  std::optional<std::filesystem::path> resume(const std::filesystem::path& root,
                                              const CallSite& site = {});

  /// A CPU copy of the parameters, with the masters' precision, and of the buffers. Every rank may
  /// always call it. One rank may do so alone unless the masters are sharded; it is then
  /// collective. Inside swap_in() it gives the average.
  StateDict weights(const CallSite& site = {});
  /// Text that goes with the weights, such as what is needed to use them. From now on it is the
  /// `__metadata__` of each export, and of each checkpoint's model.safetensors.
  void set_metadata(std::map<std::string, std::string> text);
  /// Writes weights() as safetensors, atomically, under the same rule. Each rank that calls it
  /// writes, or only rank 0 when the masters are sharded. A tied weight has only its first name.
  void export_weights(const std::filesystem::path& file, const CallSite& site = {});
  void export_weights(const std::filesystem::path& file, const ExportOptions& options,
                      const CallSite& site = {});
  /// Collective. Sets weights, masters and buffers from a checkpoint or from whatever
  /// read_safetensors() takes, and leaves the optimizers alone. Names may carry a "module." prefix.
  void load_weights(const std::filesystem::path& path, const CallSite& site = {});
  /// Collective. The same for a part of them. Throws CheckpointError if that part is empty.
  LoadReport load_weights(const std::filesystem::path& path, const LoadOptions& options,
                          const CallSite& site = {});

  /// Puts these parameters and buffers into the models until the scope ends, or the plugin does.
  /// All buffers are then as before, whatever was computed inside. One rank may do this alone,
  /// between steps; a step inside throws UsageError. Saving, loading, joining and detaching work on
  /// the trained weights meanwhile. Throws UsageError for a name or a shape that does not fit.
  Scope swap_in(const StateDict& values);

  /// Until the scope ends, the models hold their weights in fp32, with the masters' precision, for
  /// code that reads their memory. What is written or loaded then becomes the masters.
  /// Meanwhile the plugin's other calls throw UsageError. One rank may call it alone, as with
  /// weights(). Give torch::load the rank's device, or each rank takes memory on the GPU that wrote
  /// the file.
  Scope fp32_weights(const CallSite& site = {});

  /// Collective. Leaves the models and optimizers as plain fp32 LibTorch objects with the trained
  /// values. Waits for the device, and throws DivergenceError if the replicas differ. Later calls
  /// throw UsageError, as does this one from a hook.
  void detach(const CallSite& site = {});

 private:
  friend detail::PluginAccess;
  struct Impl;
  Impl& impl() const;
  void finish_cleanups() const;
  StepResult step_with(const std::function<at::Tensor()>& closure, const CallSite& site);

  // The program may hold references to these three after detach().
  World world_;
  Optimizers optimizers_;
  std::unique_ptr<torch::optim::Optimizer> stand_in_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
