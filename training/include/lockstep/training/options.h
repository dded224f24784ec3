#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

enum class OptLevel : std::uint8_t {
  /// fp32 throughout.
  O0,
  /// fp32 weights, and autocast.
  O1,
  /// Half weights with fp32 masters, and autocast. Norm layers stay fp32.
  O2,
  /// Half throughout. The program casts the inputs.
  O3,
};

/// "O0" to "O3".
std::string to_string(OptLevel level);
/// The reverse. Throws UsageError with the valid choices.
OptLevel parse_opt_level(std::string_view text);

/// The factor on the loss that keeps small fp16 gradients from vanishing.
struct LossScale {
  double initial = 65536;
  /// Whether it moves; the members below apply only then.
  bool dynamic = true;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// Clean steps in a row before it grows.
  std::int64_t growth_interval = 2000;
  double min = 1;
  double max = 16777216;

  static LossScale fixed(double scale) { return {.initial = scale, .dynamic = false}; }
};

enum class GradNorm : std::uint8_t { l2, max };

namespace ddp {

/// How replicas are kept in step. All ranks pass the same values.
struct Options {
  /// Gradients leave in buckets of about this size. A parameter is never split.
  std::int64_t bucket_bytes = std::int64_t{25} << 20;
  /// Whether buckets leave during backward. Turn it off if your backward calls collectives.
  bool overlap = true;
  /// The type that gradients travel and are summed in: kFloat or kBFloat16. Default: their own.
  /// fp64 gradients always travel as they are.
  std::optional<c10::ScalarType> wire_dtype{};
  /// At each step, buffers take the values of the lowest rank that ran a backward. Turn it off for
  /// large constant buffers, or for ones whose shapes differ between ranks.
  bool broadcast_buffers = true;
  /// Steps between comparisons of all of the replicas' weights, which wait for the device. The
  /// others compare a sample. 0: only the first step compares.
  std::int64_t checksum_every = 100;
  /// After this many steps since attaching, parameters that have had no gradient, or only zeros,
  /// are logged. If that is all of them it throws TrainingError. 0: never.
  std::int64_t report_unused_at = 10;
};

}  // namespace ddp

/// For a Plugin, an Amp or a DistributedDataParallel, each of which refuses those that it has no
/// use for. What is left unset follows from `opt_level`. All ranks pass the same values.
struct PluginOptions {
  OptLevel opt_level = OptLevel::O0;
  /// kBFloat16 or kHalf; unused at O0. Default: bf16 where the device has it.
  std::optional<c10::ScalarType> half_dtype{};
  /// Whether modules whose type name ends in Norm or NormNd stay fp32. Default: at O2, not at O3.
  std::optional<bool> keep_norms_fp32{};
  /// Modules or parameters that stay fp32 at O2 and O3, by name, with the shell's wildcards.
  /// A pattern that matches nothing is an error. At O0 and O1 everything stays fp32 anyway.
  std::vector<std::string> keep_fp32{};
  /// Whether half weights have fp32 masters. Default: at O2.
  std::optional<bool> master_weights{};
  /// Default: dynamic for fp16 at O1 and O2, else none.
  std::optional<LossScale> loss_scale{};
  /// Keeps and sends the gradients of half weights in fp32, for 2 more bytes each. That happens by
  /// itself in a run that adds up several backward passes, or more than 8 GPUs.
  bool fp32_gradients = false;
  /// Clips the true gradients to this norm.
  std::optional<double> max_grad_norm{};
  /// The norm that is clipped and reported.
  GradNorm norm_type = GradNorm::l2;
  /// Clips each element instead.
  std::optional<double> max_grad_value{};
  /// One in this many calls of step() updates, with the mean of the micro-batches' gradients.
  std::int64_t accumulation_steps = 1;
  /// This many overflows in a row throw TrainingError. 0: never.
  std::int64_t max_consecutive_skips = 50;
  /// Receives each log line. Default: the World's log, or else standard error.
  std::function<void(const std::string&)> log{};
  /// Each rank keeps and updates 1/N of the masters and moments. Only for fused optimizers. No bit
  /// changes, unless the program reads its weights, which then give their half values.
  bool shard_optimizer = false;
  /// The same, and each keeps only 1/N of the gradients too, so `.grad` cannot be read or edited. A
  /// rank still holds whole gradients for a while after a plain loss.backward(), with `shares`,
  /// without `overlap`, and with collectives in its backward.
  bool shard_gradients = false;
  ddp::Options distributed{};
  /// Each loss is a sum over its samples, so a step adds up ranks and micro-batches.
  bool summed_loss = false;
  /// Keeps each master as its bf16 weight and 2 more bytes, with fp32's precision. Ties round away
  /// from zero, so the bits are not those of a run with full masters.
  bool compact_masters = false;
  /// Keeps the moments of Adam, AdamW, SGD and LAMB in a byte each, but for small tensors. In the
  /// optimizer's state() such a moment is a 1-D tensor of bytes. The program may zero it, or put an
  /// fp32 tensor of the parameter's shape in its place.
  bool compact_moments = false;
  /// Makes a step this many micro-batches over all ranks, and gives it the same bits on any number
  /// of them. It takes the place of `accumulation_steps`. 0: off.
  ///
  /// Each share starts from the step's buffers, and those of share 0 are kept. The program may set
  /// the number of threads after attaching, but not to one that depends on the number of ranks.
  std::int64_t shares = 0;
};

namespace amp {
using Options = PluginOptions;
}
}  // namespace lockstep
