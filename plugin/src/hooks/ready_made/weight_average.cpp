#include <c10/util/ScopeExit.h>
#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/world_access.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/plugin/hooks.h>
#include <lockstep/training/detail/model/master.h>

#include <map>

namespace lockstep::hooks {
namespace {

/// Moves averages towards their tensors, many at a launch.
class Blender {
 public:
  Blender(double rate, const at::Tensor& skip, c10::Device device)
      : how_{.mix = kernels::Mix::average,
             .rate = rate,
             .skip = skip.defined() ? skip.const_data_ptr<double>() : nullptr},
        device_(device) {}

  /// An average that is undefined starts as the tensor's values.
  void add(at::Tensor& average, const at::Tensor& tensor) {
    const at::Tensor values = dense_values(tensor);
    const auto dtype = c10::promoteTypes(values.scalar_type(), c10::kFloat);
    if (!average.defined() || average.scalar_type() != dtype ||
        average.strides() != values.strides() || average.device() != device_) {
      average = detail::laid_out(average.defined() ? average : values, values, dtype);
    }
    const auto type = kernels::type_of(detail::real_type(average));
    flows_.push_back({.from = values.const_data_ptr(),
                      .onto = average.const_data_ptr(),
                      .to = average.data_ptr(),
                      .size = detail::real_count(values),
                      .from_type = kernels::type_of(detail::real_type(values)),
                      .onto_type = type,
                      .to_type = type});
    if (copied_ > kMostCopied) launch();
  }

  void launch() {
    kernels::blend(std::exchange(flows_, {}), how_, device_);
    copies_.clear();
    copied_ = 0;
  }

 private:
  static constexpr std::int64_t kMostCopied = std::int64_t{1} << 23;

  at::Tensor dense_values(const at::Tensor& tensor) {
    const detail::Master* master = detail::Master::of(tensor);
    if (master != nullptr && master->is_exact()) return tensor;
    if (master != nullptr && master->has_fp32_rest()) return detail::shaped(master->rest, tensor);
    if (master == nullptr && tensor.is_non_overlapping_and_dense() && !tensor.is_conj() &&
        !tensor.is_neg()) {
      return tensor;
    }
    copied_ += tensor.numel();
    return copies_.emplace_back(master != nullptr ? detail::precise(tensor)
                                                  : tensor.detach().clone());
  }

  kernels::Blend how_;
  c10::Device device_;
  std::vector<kernels::Flow> flows_;
  std::vector<at::Tensor> copies_;
  std::int64_t copied_ = 0;
};

void check_shapes(const StateDict& averages, const StateDict& weights) {
  for (const auto& [name, average] : averages.tensors) {
    const auto weight = weights.tensors.find(name);
    if (weight != weights.tensors.end() && average.sizes() != weight->second.sizes()) {
      throw CheckpointError("its average of '" + name + "' has another shape");
    }
  }
}

}  // namespace

struct WeightAverage::Averages {
  struct Average {
    at::Tensor values;
    /// The parameter that it is of. A script may put another tensor in a buffer's place.
    std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> parameter{};
  };

  /// Passes `visit` each tensor that can be averaged, with its average. That is undefined if there
  /// is none yet, or it is of a tensor or a shape that has been replaced.
  template <typename Visit>
  void for_each(const Visit& visit) {
    std::map<std::string, Average> before = std::exchange(by_name, {});
    const auto take = [&](const std::string& name, const at::Tensor& tensor, bool is_parameter) {
      if (!detail::is_numeric(tensor) || tensor.layout() != c10::kStrided ||
          tensor.device() != plugin.world().device() || (!is_parameter && tensor.numel() == 0)) {
        return;
      }
      auto known = before.extract(name);
      Average& average = known ? by_name.insert(std::move(known)).position->second : by_name[name];
      if (const auto stored = unclaimed.extract(name)) {
        const at::Tensor values = detail::from_stored(stored.mapped(), tensor);
        const at::Tensor copy = values.to(tensor.device(), values.dtype(), false, true);
        // A swap that is under way holds the old tensor.
        average.values.defined() ? average.values.set_data(copy) : void(average.values = copy);
        average.parameter.reset();
      }
      if (average.values.defined() &&
          (average.values.sizes() != tensor.sizes() ||
           (average.parameter &&
            average.parameter->_unsafe_get_target() != tensor.unsafeGetTensorImpl()))) {
        average.values.reset();
      }
      if (is_parameter) average.parameter = tensor.getIntrusivePtr();
      visit(name, tensor, average);
    };
    auto keep_all = c10::make_scope_exit([&] { by_name.merge(before); });
    for (const auto& [name, tensor] : plugin.named_parameters()) take(name, tensor, true);
    for (const auto& [name, tensor] : plugin.named_buffers()) take(name, tensor, false);
    keep_all.release();
  }

  void update(const StepResult& result, const at::Tensor& skip) {
    Blender blender(1 - decay, skip, plugin.world().device());
    for_each([&](const std::string&, const at::Tensor& tensor, Average& average) {
      // Only the host can decide that a parameter's average starts.
      const bool may_start = started && !average.parameter;
      if (average.values.defined() || may_start || result.applied())
        blender.add(average.values, tensor);
    });
    blender.launch();
    unclaimed.clear();
    started = started || result.applied();
  }

  void load(const StateDict& stored) {
    started = !stored.tensors.empty();
    unclaimed = stored.tensors;
    for_each([&](const std::string& name, const at::Tensor&, Average& average) {
      if (!stored.tensors.contains(name)) average.values.reset();
    });
  }

  /// As of the last step.
  StateDict current(bool with_buffers) {
    plugin.updates();
    StateDict state;
    for_each([&](const std::string& name, const at::Tensor&, const Average& average) {
      if (average.values.defined() && (with_buffers || average.parameter))
        state.tensors[name] = average.values;
    });
    return state;
  }

  Plugin& plugin;
  double decay;
  std::map<std::string, Average> by_name{};
  /// Loaded for tensors that the host makes only after it has resumed, and before its next step.
  std::map<std::string, at::Tensor> unclaimed{};
  bool started = false;
};

WeightAverage::WeightAverage(Plugin& plugin, double decay, const std::string& name)
    : plugin_(plugin), averages_(std::make_shared<Averages>(Averages{plugin, decay})) {
  detail::require(decay >= 0 && decay < 1, "the weight average's decay is ", decay,
                  "; it must be at least 0 and below 1");
  plugin.unshard_masters();
  const auto save = [this] {
    StateDict state = averages_->current(true);
    for (auto& [key, tensor] : state.tensors) tensor = detail::to_stored(tensor);
    state.tensors.insert(averages_->unclaimed.begin(), averages_->unclaimed.end());
    return state;
  };
  hooks_.add(plugin.add_state(name, {.save = save,
                                     .load = std::bind_front(&Averages::load, averages_.get()),
                                     .rescue = Rescue::settled,
                                     .check_weights = check_shapes}));
  hooks_.add(plugin.require_same("decay of '" + name + "'", detail::exact(decay)));
  hooks_.add(plugin.on_new_weights(std::bind_front(&Averages::update, averages_.get())));
  hooks_.add(plugin.on_resize([this](const at::Tensor& parameter, const Plugin::Carry& carry) {
    for (auto& [key, average] : averages_->by_name) {
      if (!average.values.defined() || !average.parameter ||
          average.parameter->_unsafe_get_target() != parameter.unsafeGetTensorImpl()) {
        continue;
      }
      const at::Tensor values = carry(average.values);
      values.defined() ? average.values.set_data(values) : average.values.reset();
    }
  }));
}

Scope WeightAverage::swap_in() {
  return plugin_.swap_in(averages_->current(true));
}

StateDict WeightAverage::weights() {
  StateDict state = averages_->current(false);
  for (auto& [name, tensor] : state.tensors) tensor = detail::snapshot(detail::to_stored(tensor));
  // An aborted transfer may have left garbage in them.
  detail::await_abort_check(plugin_.world());
  return state;
}

}  // namespace lockstep::hooks
