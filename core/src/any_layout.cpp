#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/detail/tensors.h>

namespace lockstep::detail {
namespace {

/// `tensor` without the slices that `pattern` only repeats.
at::Tensor without_repeats(at::Tensor tensor, const at::Tensor& pattern) {
  for (std::int64_t d = 0; d < pattern.dim(); ++d) {
    if (pattern.stride(d) == 0 && pattern.size(d) > 1) tensor = tensor.narrow(d, 0, 1);
  }
  return tensor;
}

/// Whether it is sparse, with one real number for each index.
bool is_listable(const at::Tensor& tensor) {
  const auto layout = tensor.layout();
  return (layout == c10::kSparse || layout == c10::kSparseCsr || layout == c10::kSparseCsc) &&
         tensor.dense_dim() == 0 && !tensor.is_complex();
}

/// A column for each element, with its index and its value, after one with the shape.
at::Tensor to_list(const at::Tensor& sparse) {
  const at::Tensor coo = sparse.is_sparse() ? sparse : sparse.to_sparse();
  std::vector<std::int64_t> head = coo.sizes().vec();
  head.push_back(coo.is_coalesced() ? 1 : 0);
  const at::Tensor elements =
      at::cat({coo._indices().to(c10::kDouble), coo._values().to(c10::kDouble).unsqueeze(0)});
  return at::cat({at::tensor(head, c10::kDouble).unsqueeze(1), elements}, 1);
}

at::Tensor from_list(const at::Tensor& list, const at::Tensor& like) {
  const std::int64_t dims = like.dim();
  const at::Tensor shape = list.select(1, 0).slice(0, 0, dims).to(c10::kLong).contiguous();
  const at::Tensor indices = list.slice(0, 0, dims).slice(1, 1).to(c10::kLong);
  // LibTorch trusts them.
  if ((shape < 0).any().item<bool>() ||
      ((indices < 0) | (indices >= shape.unsqueeze(1))).any().item<bool>()) {
    return list;
  }
  at::Tensor coo =
      at::sparse_coo_tensor(indices, list[dims].slice(0, 1).to(like.scalar_type()),
                            {shape.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(dims)},
                            at::dtype(like.scalar_type()));
  if (list[dims][0].item<double>() != 0) coo = coo.coalesce();
  return like.is_sparse() ? coo : coo.to_sparse(like.layout());
}

}  // namespace

std::vector<at::Tensor> parts_of(const at::Tensor& tensor) {
  switch (tensor.layout()) {
    case c10::kSparse:
      return {tensor._indices(), tensor._values()};
    case c10::kSparseCsr:
    case c10::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case c10::kSparseCsc:
    case c10::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    default:
      return {tensor.is_non_overlapping_and_dense() ? tensor : without_repeats(tensor, tensor)};
  }
}

void assign(const at::Tensor& tensor, const at::Tensor& value) {
  // New memory must be of the tensor's own kind, whatever mode the host is in.
  const c10::InferenceMode mode(tensor.is_inference());
  const c10::AutoGradMode no_grad(false);
  const auto converted = [&](bool copy) {
    return value.detach().to(tensor.device(), tensor.scalar_type(), false, copy);
  };
  if (tensor.layout() == c10::kStrided && tensor.sizes() == value.sizes()) {
    const at::Tensor own = without_repeats(tensor.detach(), tensor);
    own.copy_(without_repeats(value, tensor));
    if (own.sizes() == tensor.sizes() || tensor.equal(converted(false))) return;
  }
  // set_data() leaves a compressed tensor's elements as they are.
  if (tensor.layout() != c10::kStrided && !tensor.is_sparse()) {
    const at::Tensor fresh = converted(false);
    tensor.resize_as_sparse_(fresh).copy_(fresh);
  } else {
    tensor.set_data(converted(true));
  }
}

at::Tensor to_stored(const at::Tensor& value) {
  if (is_listable(value)) return to_list(value.detach().cpu());
  if (value.scalar_type() == c10::kComplexDouble)
    return at::view_as_real(value.detach().resolve_conj());
  return is_half(value.scalar_type()) ? value.detach().to(c10::kFloat) : value.detach();
}

at::Tensor from_stored(const at::Tensor& stored, const at::Tensor& like) {
  if (stored.scalar_type() != c10::kDouble || stored.layout() != c10::kStrided ||
      stored.dim() == 0) {
    return stored;
  }
  if (is_listable(like) && stored.dim() == 2 && stored.size(0) == like.dim() + 1 &&
      stored.size(1) > 0) {
    return from_list(stored, like);
  }
  return like.is_complex() && stored.size(-1) == 2 ? at::view_as_complex(stored.contiguous())
                                                   : stored;
}

}  // namespace lockstep::detail
