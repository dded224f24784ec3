#pragma once

// The wording of a Step's refusals. Those that take some working out are in step_errors.cpp.

#include <lockstep/core/detail/text.h>

namespace lockstep::detail {

constexpr const char* kMixedSampleCounts =
    "some backward calls of this step gave a sample count and some did not, so they cannot be "
    "weighted; pass {.samples = n} to all of them, on all ranks, or to none";
constexpr const char* kEditedBeforeDivisor =
    "gradients were edited before their divisor was applied (accumulation, sample counts, a summed "
    "loss or a rank without a backward); call finalize_gradients() before editing them, or clip "
    "with the max_grad_norm option";
constexpr const char* kFlushSkipsEdits =
    "flush() would pass over what this loop does to its final gradients, such as clipping; call "
    "end_accumulation(), then finalize_gradients() and step() as in any other step";
constexpr const char* kBackwardAfterFinal =
    "backward was called after finalize_gradients(); call step() first";
constexpr const char* kBackwardInOptimizer =
    "an optimizer ran backward inside its own step; use autograd::grad there";
constexpr const char* kPlainBackwardWhileScaled =
    "a plain loss.backward() ran while loss scaling is on, so its gradients would be unscaled "
    "twice; call backward(loss) or scale_loss(loss, ...) on the plugin instead";
constexpr const char* kScaleLeaks =
    " that carries the loss scale, which changes the result. Divide that by gradient_scale() "
    "first, and multiply what the backward returns by it; or use register_hook(), which gets true "
    "gradients";
constexpr const char* kNeedsWholeGradients =
    " needs whole gradients, and shard_gradients leaves each rank only its part. Clip with "
    "max_grad_norm or max_grad_value, read the norm from step()'s result, or turn it off";
constexpr const char* kSharesWrite =
    "a forward wrote to a weight, or the replicas differ, so the shares do not all start from the "
    "same weights. Write to them between steps on all ranks, or inside initialize()";
constexpr const char* kNoShare =
    "a backward ran in a micro-batch in which this rank has no share; run it only if the batch has "
    "data, or if share() gives a number, and call step() either way";
constexpr const char* kCutShort =
    "a step cannot end before all of its shares have had their turn, since their number so far "
    "depends on the number of ranks; call step() with no backward for an empty one";
constexpr const char* kSamplerWithoutShares =
    "a sampler feeds this backward, and does not deal out shares. Pass it to add_sampler(), and "
    "then write `for (auto& batch : sampler.batches(*loader))`";
constexpr const char* kClosureWithoutLoss =
    "the closure did not return a loss of one element; return the one that it ran backward on";
constexpr const char* kShareUnknown =
    "a sampler has dealt the ranks unequal shares, and its batches are fetched ahead of their "
    "backward, so the weight of this rank's loss is unknown. Run each backward inside `for (auto& "
    "batch : sampler.batches(*loader))`, or pass it {.samples = n}. If that sampler only "
    "validates, put a NoGradGuard around its loop";
constexpr const char* kShareEmpty =
    "this rank has no item in the sampler's batch, and yet it runs a backward; pass that "
    "{.samples = 0}, or if the loss is of other data, pass each backward {.samples = n}";
constexpr const char* kSharesDiffer =
    "two samplers feed this backward, and this rank has another part of each one's batch. Make "
    "all batches divide evenly among the ranks, or pass backward() {.samples = n}";

}  // namespace lockstep::detail
