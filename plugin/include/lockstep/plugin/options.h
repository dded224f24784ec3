#pragma once

#include <lockstep/amp/options.h>
#include <lockstep/ddp/options.h>

namespace lockstep {

/// All ranks pass the same values.
struct PluginOptions {
  // Precision, clipping and accumulation: amp::Options describes each.
  OptLevel opt_level = OptLevel::O0;
  std::optional<c10::ScalarType> half_dtype{};
  std::optional<bool> keep_norms_fp32{};
  std::vector<std::string> keep_fp32{};
  std::optional<bool> master_weights{};
  std::optional<LossScale> loss_scale{};
  bool fp32_gradients = false;
  std::optional<double> max_grad_norm{};
  GradNorm norm_type = GradNorm::l2;
  std::optional<double> max_grad_value{};
  std::int64_t accumulation_steps = 1;
  std::int64_t max_consecutive_skips = 50;

  /// Each rank keeps and updates 1/N of the masters and moments. Only for fused optimizers.
  bool shard_optimizer = false;
  ddp::Options distributed{};
  /// Each loss is a sum over its samples, so a step adds up ranks and micro-batches.
  bool summed_loss = false;
  // Less memory for the optimizer's state: amp::Options describes both.
  bool compact_masters = false;
  bool compact_moments = false;
};

struct LoadOptions {
  /// Loads whatever has the same name and shape on both sides, and reports the rest.
  bool partial = false;
  /// Modules or tensors to pass over on both sides, by name, with the shell's wildcards. A pattern
  /// that matches nothing is an error.
  std::vector<std::string> skip{};
};

/// The tensors that were not loaded, by name.
struct LoadReport {
  /// The model has them, and the file does not.
  std::vector<std::string> missing{};
  /// The other way round.
  std::vector<std::string> unexpected{};
  /// Both have them, with different shapes or kinds of type.
  std::vector<std::string> mismatched{};
  std::vector<std::string> skipped{};
};

struct SaveOptions {
  /// How many of the latest checkpoints stay. 0 keeps all.
  int keep_last = 3;
  /// Rank 0's score for this checkpoint. The one with the lowest stays as the best.
  std::optional<double> metric{};
  /// Returns once rank 0 has a copy of the state, which it keeps for the next such save, and writes
  /// meanwhile. A failure is thrown on all ranks by a later step, or by the next call that saves,
  /// loads, joins or detaches. Those, and the destructor, first wait for the write.
  bool background = false;
};

}  // namespace lockstep
