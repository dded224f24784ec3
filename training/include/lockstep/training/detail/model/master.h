#pragma once

// Note [Masters]
//
// A half weight's memory leads to its Master, and its tensor has a dispatch key. Both pass to every
// view of it, data() included. So each operator on a weight comes to us first, and can be given the
// precise values in its place: Note [Operators on weights] says when. Nothing has to be found out
// afterwards, which would be impossible for a write that is too small for the half type.
//
// A write through a raw pointer is still unseen. Where a half value is not its rounded master, it
// therefore counts as the newer one.

#include <lockstep/training/detail/model/packed_rest.h>

#include <memory>
#include <string>

namespace lockstep::detail {

/// The precise values of one half weight. Positions count elements in memory order.
struct Master : std::enable_shared_from_this<Master> {
  /// Null unless `tensor` is a view that show() made, or one of those.
  static Master* of(const at::Tensor& tensor);
  /// A view of `memory`, which is `half` or an fp32 `rest`, laid out like `like`.
  at::Tensor show(const at::Tensor& memory, const at::Tensor& like);

  bool is_remainder() const { return rest.defined() && rest.scalar_type() == c10::kShort; }

  bool has_fp32_rest() const { return rest.defined() && !is_remainder(); }
  /// The half values are all there is to it.
  bool is_exact() const { return !rest.defined() && !packed; }

  /// A 1-D fp32 copy. A shard gives the half values, as all ranks can, or else its `own_part` too.
  at::Tensor read(std::int64_t first, std::int64_t count, bool own_part) const;
  /// Takes contiguous 1-D fp32 values.
  void write(std::int64_t first, const at::Tensor& values);
  /// The parameter, while it lives.
  at::Tensor parameter() const { return at::Tensor(weak_parameter.lock()); }

  std::string name;
  /// The weight's memory, 1-D and without the key.
  at::Tensor half;
  /// What that lacks, from element `begin` on: fp32 values, or remainders (Note [Remainders]).
  /// Undefined while the half values are exact, or `packed` serves.
  at::Tensor rest;
  /// For an fp16 weight that has been neither trained nor written to.
  std::optional<PackedRest> packed;
  std::int64_t begin = 0;
  /// Each rank has only its part of `rest`.
  bool sharded = false;
  /// The host has a tensor of its own on `rest`, so that is the newer one.
  bool shared = false;
  /// The parameter holds an fp32 copy for now, which is to come back into the same memory.
  bool lent = false;
  /// The plugin has gone, and the parameter has other memory. Only the host's old views lead here.
  bool abandoned = false;
  /// Otherwise it came in half, and the host's half values are as good as it expects.
  bool was_fp32 = false;
  /// Forwards need no precision scope, as at O3 or in a model that came in half.
  bool unscoped = false;
  /// Set before the plugin's first step, and inside initialize().
  std::shared_ptr<const bool> initializing;
  /// By the host's operators.
  std::uint64_t writes = 0;
  /// Since the last backward or step: the operators that have used it with a gradient, and the
  /// fp32 tensor in whose node autograd adds up the later ones' gradients.
  int uses = 0;
  at::Tensor gradient_sum;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weak_parameter{
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
};

/// A parameter's values as far as this rank knows them: an fp32 copy if it has a master, and else
/// itself, detached. Parameters::write() takes them back unchanged.
at::Tensor precise(const at::Tensor& parameter);

/// Gives these fp32 masters any half values that were written behind our back, in one launch.
void take_raw_writes(const std::vector<const Master*>& masters);

/// Why a write to this weight would lose precision.
std::string half_source_refusal(const Master& master);
std::string sharded_write_refusal(const Master& master);

}  // namespace lockstep::detail
