// The operators on weights that cannot have their fp32 result.

#include <lockstep/core/error.h>

#include <algorithm>
#include <cmath>

#include "casts/operators.h"

namespace lockstep::amp::detail {
namespace {

/// What the storage of a false view owns.
struct Origin {
  std::weak_ptr<const Master> master;
  c10::DataPtr memory;
};

void delete_origin(void* origin) {
  delete static_cast<Origin*>(origin);
}

template <typename Test>
bool has_half_operand(Arguments arguments, const Test& test) {
  bool found = false;
  for_each_tensor(arguments, [&](const at::Tensor& one) {
    found = found || (is_half(one.scalar_type()) && Master::of(one) == nullptr && test(one));
  });
  return found;
}

bool is_number(const at::Tensor& half) {
  return half.numel() > 0 && half.has_storage() && half.storage().nbytes() == 2;
}

/// index_put_() gives its number the weight's type before we see it. Only a whole one, or one of
/// very few bits, is likely to be what the host wrote. So are zeros.
bool is_exact(const at::Tensor& half) {
  if (!is_number(half)) return !half.any().item<bool>();
  const auto value = half.as_strided({}, {}).item<double>();
  int exponent = 0;
  const double bits = std::frexp(value, &exponent) * 16;
  return std::isnan(value) || bits == std::round(bits) ||
         (value == std::round(value) && std::abs(value) <= 100);
}

/// Ones alone may be a factor that was rounded.
bool is_mask(const at::Tensor& half) {
  const at::Tensor zeros = half == 0;
  return (zeros.any() & (zeros | (half == 1)).all()).item<bool>();
}

}  // namespace

void mark_false_view(c10::IValue& result, const Master& of) {
  if (!of.was_fp32 || !result.isTensor() || result.toTensor().scalar_type() != c10::kFloat) return;
  const at::Tensor& copy = result.toTensor();
  const c10::Storage& storage = copy.storage();
  auto* origin = new Origin{of.weak_from_this(), storage.set_data_ptr({})};
  storage.set_data_ptr_noswap({origin->memory.get(), origin, &delete_origin, copy.device()});
  copy.requires_grad() ? copy.set_data(with_master_key(copy))
                       : void(result = with_master_key(copy));
}

void refuse_if_false_view(const at::Tensor& written) {
  if (!written.has_storage()) return;
  const auto* origin = written.storage().data_ptr().cast_context<Origin>(&delete_origin);
  const auto master = origin != nullptr ? origin->master.lock() : nullptr;
  const at::Tensor weight = master ? master->parameter() : at::Tensor();
  // After set_data() it is the weight.
  if (!weight.defined() || Master::of(weight) != master.get() || master->shared) return;
  throw UsageError("to(torch::kFloat) of '" + master->name +
                   "', or the like, was to be written. That is the weight itself in fp32, but a "
                   "copy here, so the write would be lost. Write to the weight, or clone() it");
}

void check_factor(const c10::FunctionSchema& schema, Arguments arguments,
                  const Operands& operands) {
  static const Names scaling{"mul", "multiply", "div", "divide", "true_divide"};
  std::string_view name = schema.name();
  name.remove_prefix(name.starts_with("aten::_foreach_") ? 15 : name.find(':') + 2);
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto is_factor = [&](const at::Tensor& half) {
    return (!operands.written.empty() || is_number(half)) && !is_mask(half);
  };
  const Master& weight = *operands.weight();
  if (!weight.was_fp32 || !scaling.contains(name) || !has_half_operand(arguments, is_factor))
    return;
  throw UsageError("'" + weight.name +
                   "' was to be scaled by a half tensor, in which a factor such as 0.999 is 1. Use "
                   "a number, or an fp32 tensor that is not made from the weight's options() or "
                   "dtype(). If it is meant to be that coarse, pass to(torch::kFloat) of it");
}

void check_write(const c10::FunctionSchema& schema, Arguments arguments, const Operands& operands,
                 bool in_forward) {
  static const Names copying{"aten::copy_", "aten::_foreach_copy_", "aten::fill_",
                             "aten::masked_fill_", "aten::index_fill_"};
  // For each element these keep the old value, or choose one that does not depend on its last bits.
  static const Names choosing{"aten::fill_",        "aten::zero_",       "aten::_foreach_zero_",
                              "aten::masked_fill_", "aten::index_fill_", "aten::clamp_",
                              "aten::clip_",        "aten::clamp_min_",  "aten::clamp_max_",
                              "aten::normal_",      "aten::uniform_"};
  // A forward may fill some rows from its activations, as a codebook's does.
  static const Names placing{"aten::index_put_", "aten::index_copy_", "aten::masked_scatter_",
                             "aten::scatter_", "aten::put_"};
  const bool overwrites = copying.contains(schema.name()) || schema.arguments().back().is_out() ||
                          (!in_forward && placing.contains(schema.name()));
  for (const Master* master : operands.written) {
    if (master->abandoned) {
      throw UsageError("a view of '" + master->name +
                       "' was to be written, but it is from before the plugin was detached, so the "
                       "write would not reach the parameter. Take a new view, or clone() this one");
    }
    if (in_forward && *master->initializing) continue;
    if (master->sharded && !choosing.contains(schema.name())) {
      throw UsageError(sharded_write_refusal(*master));
    }
    if (master->was_fp32 && overwrites && operands.read.empty() &&
        has_half_operand(arguments, std::not_fn(is_exact))) {
      throw UsageError(half_source_refusal(*master));
    }
  }
  if (operands.has_other_halves && !(in_forward && *operands.weight()->initializing))
    check_factor(schema, arguments, operands);
}

void check_target(const c10::FunctionSchema& schema, Arguments arguments,
                  const Operands& operands) {
  if (!is_written(schema.arguments()[0])) return;
  for_each_tensor(arguments[0], [&](const at::Tensor& target) {
    const auto is_its_gradient = [&](const Master* master) {
      const at::Tensor parameter = master->parameter();
      return parameter.defined() && parameter.grad().defined() &&
             parameter.grad().is_alias_of(target);
    };
    const Master& source = *operands.read[0];
    const bool rounds =
        is_half(target.scalar_type()) && source.was_fp32 && Master::of(target) == nullptr;
    if ((!rounds && !source.sharded) || std::ranges::any_of(operands.read, is_its_gradient)) return;
    throw UsageError(
        schema.name() + " was to take '" + source.name +
        (rounds ? "' into a half tensor, in which small changes are rounded away. Make that tensor "
                  "fp32, as clone() and zeros_like() do, and not from options(). If it is meant to "
                  "be half, pass to(torch::kFloat) of the weight"
                : "' into another tensor, but its master is sharded over ranks, so this rank has "
                  "only rounded values. Call unshard_masters() once after attaching"));
  });
}

}  // namespace lockstep::amp::detail
