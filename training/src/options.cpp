#include <lockstep/core/detail/tensors.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/config.h>

#include <algorithm>
#include <cmath>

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

namespace detail {
namespace {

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

void check_shares(const PluginOptions& options) {
  constexpr std::int64_t kMostShares = 1 << 16;
  require(options.shares >= 0 && options.shares <= kMostShares, "shares is ", options.shares,
          "; it must be from 0 (off) to ", kMostShares);
  if (options.shares == 0) return;
  require(options.accumulation_steps == 1,
          "shares takes the place of accumulation_steps; leave that at 1, and use more shares");
  require(
      !options.distributed.wire_dtype,
      "wire_dtype cannot be used with shares, whose gradients travel unrounded; leave it unset");
  require(options.distributed.broadcast_buffers,
          "shares needs broadcast_buffers, since each share starts from the same buffers");
}

template <typename Value>
std::string or_unset(const std::optional<Value>& value) {
  if constexpr (std::is_same_v<Value, double>) return value ? exact(*value) : "unset";
  return value ? c10::str(*value) : "unset";
}

}  // namespace

void check_options(const PluginOptions& options) {
  require(options.opt_level <= OptLevel::O3, "opt_level is out of range; the choices are O0 to O3");
  const auto half = options.half_dtype.value_or(c10::kBFloat16);
  require(is_half(half), "half_dtype is ", half, "; the choices are kBFloat16 and kHalf");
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
  require(options.accumulation_steps >= 1, "accumulation_steps is ", options.accumulation_steps,
          "; it must be 1 or more");
  check_shares(options);
  if (options.loss_scale) check_scale(*options.loss_scale);
  const ddp::Options& distributed = options.distributed;
  require(distributed.bucket_bytes >= 1, "bucket_bytes is ", distributed.bucket_bytes,
          "; it must be 1 or more");
  const auto wire = distributed.wire_dtype.value_or(c10::kFloat);
  require(wire == c10::kFloat || wire == c10::kBFloat16, "wire_dtype is ", wire,
          "; the choices are kFloat, kBFloat16, or unset for the gradients' own type");
  require(distributed.checksum_every >= 0 && distributed.report_unused_at >= 0,
          "checksum_every and report_unused_at must be 0 (off) or more");
}

std::vector<std::string> describe(const PluginOptions& options) {
  const LossScale scale = options.loss_scale.value_or(LossScale::fixed(1));
  const ddp::Options& distributed = options.distributed;
  return {"opt_level = " + to_string(options.opt_level),
          "half_dtype = " + or_unset(options.half_dtype),
          "keep_norms_fp32 = " + or_unset(options.keep_norms_fp32),
          "keep_fp32 = {" + c10::Join(", ", options.keep_fp32) + "}",
          "master_weights = " + or_unset(options.master_weights),
          c10::str("compact_masters = ", options.compact_masters),
          c10::str("compact_moments = ", options.compact_moments),
          c10::str("loss_scale = ", exact(scale.initial), scale.dynamic ? ", dynamic" : ", fixed"),
          c10::str("loss_scale factors = ", exact(scale.growth_factor), " every ",
                   scale.growth_interval, " and ", exact(scale.backoff_factor)),
          c10::str("loss_scale bounds = ", exact(scale.min), " and ", exact(scale.max)),
          c10::str("fp32_gradients = ", options.fp32_gradients),
          "max_grad_norm = " + or_unset(options.max_grad_norm),
          c10::str("norm_type = ", options.norm_type == GradNorm::l2 ? "l2" : "max"),
          "max_grad_value = " + or_unset(options.max_grad_value),
          c10::str("accumulation_steps = ", options.accumulation_steps),
          c10::str("shares = ", options.shares),
          c10::str("summed_loss = ", options.summed_loss),
          c10::str("max_consecutive_skips = ", options.max_consecutive_skips),
          c10::str("shard_gradients = ", options.shard_gradients),
          c10::str("shard_optimizer = ", options.shard_optimizer),
          c10::str("bucket_bytes = ", distributed.bucket_bytes),
          c10::str("overlap = ", distributed.overlap),
          "wire_dtype = " + or_unset(distributed.wire_dtype),
          c10::str("broadcast_buffers = ", distributed.broadcast_buffers),
          c10::str("checksum_every = ", distributed.checksum_every),
          c10::str("report_unused_at = ", distributed.report_unused_at)};
}

void refuse_unusable(const PluginOptions& given, const PluginOptions& usable, const char* user) {
  const auto lines = describe(given);
  const auto usable_lines = describe(usable);
  if (const auto extra = std::ranges::mismatch(lines, usable_lines).in1; extra != lines.end()) {
    throw UsageError(c10::str(user, " has no use for ", *extra, "; leave it out, or use a Plugin"));
  }
}

}  // namespace detail
}  // namespace lockstep
