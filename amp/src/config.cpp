#include <lockstep/amp/detail/config.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/optimizers.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "device.h"

namespace lockstep {

std::string to_string(OptLevel level) {
  return "O" + std::to_string(static_cast<int>(level));
}

OptLevel parse_opt_level(std::string_view text) {
  for (const OptLevel level : {OptLevel::O0, OptLevel::O1, OptLevel::O2, OptLevel::O3}) {
    if (text == to_string(level)) return level;
  }
  throw UsageError(c10::str("'", text,
                            "' is no opt level; the choices are O0, O1, O2 and O3, "
                            "with the letter O"));
}

namespace amp::detail {
namespace {

using lockstep::detail::exact;
using lockstep::detail::require;

bool positive(double value) {
  return std::isfinite(value) && value > 0;
}

void check_scale(const LossScale& scale) {
  require(positive(scale.initial), "the loss scale is ", scale.initial,
          "; it must be positive and finite");
  if (!scale.dynamic) return;
  require(positive(scale.min) && positive(scale.max) && scale.min <= scale.initial &&
              scale.initial <= scale.max,
          "the loss scale starts at ", scale.initial, " with bounds ", scale.min, " and ",
          scale.max, "; they must be finite, with 0 < min <= initial <= max");
  require(positive(scale.growth_factor) && scale.growth_factor > 1 && scale.backoff_factor > 0 &&
              scale.backoff_factor < 1 && scale.growth_interval >= 1,
          "a dynamic loss scale needs growth_factor > 1, 0 < backoff_factor < 1 and "
          "growth_interval >= 1");
}

void check_amp_options(const Options& options) {
  require(options.opt_level <= OptLevel::O3, "opt_level is out of range; the choices are O0 to O3");
  const auto half = options.half_dtype.value_or(c10::kBFloat16);
  require(lockstep::detail::is_half(half), "half_dtype is ", half,
          "; the choices are kBFloat16 and kHalf");
  if (options.opt_level < OptLevel::O2) {
    const auto level = to_string(options.opt_level);
    require(options.master_weights != true, "master_weights needs half weights, and ", level,
            " keeps them fp32; use O2 or O3, or leave it unset");
    require(options.keep_norms_fp32 != false, "keep_norms_fp32 = false needs half weights, and ",
            level, " keeps them fp32; use O2 or O3, or leave it unset");
  }
  require(!options.max_grad_norm || !options.max_grad_value,
          "max_grad_norm and max_grad_value are both set; choose one");
  require(options.max_grad_norm.value_or(1) > 0 && options.max_grad_value.value_or(1) > 0,
          "max_grad_norm and max_grad_value must be positive; leave them unset for no clipping");
  require(options.max_consecutive_skips >= 0, "max_consecutive_skips is ",
          options.max_consecutive_skips, "; it must be 0 (no limit) or more");
}

void check_patterns(const Options& options, const Parameters& parameters) {
  for (const auto& pattern : options.keep_fp32) {
    const auto named = [&](const NamedTensor& entry) { return entry.matches(pattern); };
    require(std::any_of(parameters.parameters().begin(), parameters.parameters().end(), named) ||
                std::any_of(parameters.buffers().begin(), parameters.buffers().end(), named),
            "keep_fp32 has '", pattern, "', which names no module or parameter; names look like '",
            parameters[0].name, "'");
  }
}

}  // namespace

Config::Config(const Options& given, const Parameters& parameters, bool sharded)
    : options(given),
      deferred(parameters.device().is_cuda() || std::getenv("LOCKSTEP_TEST_DEFER") != nullptr) {
  check_amp_options(options);
  check_patterns(options, parameters);
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    const auto* rule = lockstep::detail::fused_rule(optimizer);
    const std::string type = lockstep::detail::type_name(optimizer);
    require(rule != nullptr || !(sharded || options.compact_masters), "the state of ", type,
            " cannot be ", sharded ? "sharded" : "compact",
            "; use exactly Adam, AdamW, SGD, RMSprop, Adagrad or Lamb on real parameters, or turn ",
            sharded ? "shard_optimizer" : "compact_masters", " off");
    require(!options.compact_moments || (rule != nullptr && rule->codes), "the moments of ", type,
            " cannot be compact; use exactly Adam, AdamW, SGD or Lamb on real parameters, or turn "
            "compact_moments off");
    needs_norms = needs_norms || (rule != nullptr && rule->needs_norms);
  }

  const OptLevel level = options.opt_level;
  if (level != OptLevel::O0) {
    const bool bf16 = has_bf16(parameters.device());
    half = options.half_dtype.value_or(bf16 ? c10::kBFloat16 : c10::kHalf);
    require(bf16 || half == c10::kHalf, "this GPU has no bf16; use half_dtype = kHalf");
  }
  if (level == OptLevel::O1 || level == OptLevel::O2) autocast = half;
  keep_norms = options.keep_norms_fp32.value_or(level != OptLevel::O3);
  masters = options.master_weights.value_or(level == OptLevel::O2);
  require(!options.compact_masters || masters,
          "compact_masters is set, and there are no masters; use O2, or turn it off");
  require(!options.compact_masters || half == c10::kBFloat16,
          "compact_masters needs bf16 weights, which are the upper half of their masters; use "
          "half_dtype = kBFloat16, or turn it off");
  scale = options.loss_scale.value_or(autocast == c10::kHalf ? LossScale{} : LossScale::fixed(1));
  check_scale(scale);
  scaled = scale.dynamic || scale.initial != 1;
  for (const NamedTensor& entry : parameters.parameters()) {
    if (!entry.is_trained()) continue;
    const torch::optim::Optimizer& optimizer = parameters.optimizers()[entry.optimizer];
    const bool is_half =
        casts(entry, false) || lockstep::detail::is_half(entry.tensor.scalar_type());
    require(masters || !is_half || !lockstep::detail::needs_closure(optimizer), "'", entry.name,
            "' would be half with no master, which loses the small moves by which LBFGS measures "
            "curvature; use O0, O1 or O2, or set master_weights");
    require(!entry.tensor.is_complex() || options.norm_type == GradNorm::l2, "'", entry.name,
            "' is complex, and only the L2 norm is taken of such gradients; set norm_type = l2");
  }
  if (!options.log) {
    options.log = [](const std::string& line) {
      std::fputs(("lockstep: " + line + "\n").c_str(), stderr);
    };
  }
}

bool Config::casts(const NamedTensor& entry, bool is_buffer) const {
  if (options.opt_level < OptLevel::O2 || entry.tensor.scalar_type() != c10::kFloat) return false;
  // Under autocast a buffer can keep its precision, and it has no master to do so.
  if (entry.in_norm_layer ? keep_norms : is_buffer && autocast) return false;
  return std::none_of(options.keep_fp32.begin(), options.keep_fp32.end(),
                      [&](const std::string& pattern) { return entry.matches(pattern); });
}

lockstep::detail::StepOptions Config::step_options() const {
  return {
      .accumulation_steps = options.accumulation_steps,
      .summed = options.summed_loss,
      .max_consecutive_skips = options.max_consecutive_skips,
      .scaled = scaled,
      .masters = masters,
      .fuses = true,
      .deferred = deferred,
      .layout = {.widen = options.fp32_gradients, .grain = needs_norms ? kernels::kChunkSize : 1},
      .log = options.log};
}

std::vector<std::string> Config::describe() const {
  const auto optional = [](std::optional<double> value) { return value ? exact(*value) : "unset"; };
  return {"opt_level = " + to_string(options.opt_level),
          c10::str("half_dtype = ", half ? c10::toString(*half) : "none"),
          c10::str("keep_norms_fp32 = ", keep_norms),
          "keep_fp32 = {" + c10::Join(", ", options.keep_fp32) + "}",
          c10::str("master_weights = ", masters),
          c10::str("compact_masters = ", options.compact_masters),
          c10::str("compact_moments = ", options.compact_moments),
          c10::str("loss_scale = ", exact(scale.initial), scale.dynamic ? ", dynamic" : ", fixed"),
          c10::str("loss_scale factors = ", exact(scale.growth_factor), " every ",
                   scale.growth_interval, " and ", exact(scale.backoff_factor)),
          c10::str("loss_scale bounds = ", exact(scale.min), " and ", exact(scale.max)),
          c10::str("fp32_gradients = ", options.fp32_gradients),
          "max_grad_norm = " + optional(options.max_grad_norm),
          c10::str("norm_type = ", options.norm_type == GradNorm::l2 ? "l2" : "max"),
          "max_grad_value = " + optional(options.max_grad_value),
          c10::str("accumulation_steps = ", options.accumulation_steps),
          c10::str("summed_loss = ", options.summed_loss),
          c10::str("max_consecutive_skips = ", options.max_consecutive_skips)};
}

}  // namespace amp::detail
}  // namespace lockstep
