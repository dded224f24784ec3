#include <lockstep/amp/detail/config.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/optimizers.h>

#include <algorithm>
#include <cstdio>

#include "casts/device.h"

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::require;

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

Config configure(Config config, const Parameters& parameters) {
  PluginOptions& options = config.options;
  const bool sharded = options.shard_optimizer = options.shard_optimizer || options.shard_gradients;
  lockstep::detail::check_options(options);
  check_patterns(options, parameters);
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    const auto* rule = lockstep::detail::fused_rule(optimizer);
    const std::string type = lockstep::detail::type_name(optimizer);
    require(rule != nullptr || !(sharded || options.compact_masters), "the state of ", type,
            " cannot be ", sharded ? "sharded" : "compact",
            "; use exactly Adam, AdamW, SGD, RMSprop, Adagrad or Lamb on real parameters, or turn ",
            options.shard_gradients ? "shard_gradients"
            : sharded               ? "shard_optimizer"
                                    : "compact_masters",
            " off");
    require(!options.compact_moments || (rule != nullptr && rule->codes), "the moments of ", type,
            " cannot be compact; use exactly Adam, AdamW, SGD or Lamb on real parameters, or turn "
            "compact_moments off");
    require(options.shares == 0 || !lockstep::detail::needs_closure(optimizer), type,
            " evaluates the loss by itself, which shares cannot follow; leave shares at 0");
    config.needs_norms = config.needs_norms || (rule != nullptr && rule->needs_norms);
  }

  if (options.shares > 0) options.accumulation_steps = (options.shares - 1) / config.ranks + 1;

  const OptLevel level = options.opt_level;
  auto& half = options.half_dtype;
  if (level == OptLevel::O0) {
    half.reset();
  } else {
    const bool bf16 = has_bf16(parameters.device());
    half = half.value_or(bf16 ? c10::kBFloat16 : c10::kHalf);
    require(bf16 || half == c10::kHalf, "this GPU has no bf16; use half_dtype = kHalf");
  }
  if (level == OptLevel::O1 || level == OptLevel::O2) config.autocast = half;
  options.keep_norms_fp32 = options.keep_norms_fp32.value_or(level != OptLevel::O3);
  options.master_weights = config.masters = options.master_weights.value_or(level == OptLevel::O2);
  require(!options.compact_masters || config.masters,
          "compact_masters is set, and there are no masters; use O2, or turn it off");
  require(!options.compact_masters || half == c10::kBFloat16,
          "compact_masters needs bf16 weights, which are the upper half of their masters; use "
          "half_dtype = kBFloat16, or turn it off");
  if (!options.loss_scale && config.autocast == c10::kHalf) options.loss_scale.emplace();
  config.scaled = config.scale().dynamic || config.scale().initial != 1;
  config.fuses = true;
  config.deferred = parameters.device().is_cuda() || always_defer;

  for (const NamedTensor& entry : parameters.parameters()) {
    if (!entry.is_trained()) continue;
    const torch::optim::Optimizer& optimizer = parameters.optimizers()[entry.optimizer];
    const bool is_half =
        casts(config, entry, false) || lockstep::detail::is_half(entry.tensor.scalar_type());
    require(config.masters || !is_half || !lockstep::detail::needs_closure(optimizer), "'",
            entry.name,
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
  return config;
}

bool casts(const Config& config, const NamedTensor& entry, bool is_buffer) {
  const PluginOptions& options = config.options;
  if (options.opt_level < OptLevel::O2 || entry.tensor.scalar_type() != c10::kFloat) return false;
  // Under autocast a buffer can keep its precision, and it has no master to do so.
  if (entry.in_norm_layer ? options.keep_norms_fp32 == true : is_buffer && config.autocast)
    return false;
  return std::none_of(options.keep_fp32.begin(), options.keep_fp32.end(),
                      [&](const std::string& pattern) { return entry.matches(pattern); });
}

}  // namespace lockstep::amp::detail
