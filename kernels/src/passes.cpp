#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/StringUtil.h>
#include <lockstep/core/error.h>
#include <lockstep/kernels/detail/passes.h>

#include <algorithm>
#include <vector>

#include "backend.h"
#include "cpu/loops.h"

namespace lockstep::kernels {
namespace {

/// `device` is a tensor's, so that it has an index.
std::unique_ptr<Backend> backend_for(c10::Device device) {
  if (device.is_cpu()) return make_cpu_backend(preferred_loops());
  if (device.is_cuda()) return make_cuda_backend(device.index());
  throw UsageError(
      c10::str("[kernels] Tensors on ", device, " are not supported. Use cpu or cuda."));
}

at::Tensor initial_status(c10::Device device) {
  const c10::InferenceMode writable_later(false);
  at::Tensor status = at::empty({sizeof(Status) / sizeof(double)}, at::kDouble);
  new (status.data_ptr()) Status{};
  return status.to(device);
}

}  // namespace

Type type_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return Type::f32;
    case at::kDouble:
      return Type::f64;
    case at::kBFloat16:
      return Type::bf16;
    case at::kHalf:
      return Type::f16;
    default:
      throw UsageError(c10::str("[kernels] Cannot train a tensor of type ", dtype,
                                ". Use Float, Double, BFloat16 or Half."));
  }
}

struct Passes::Impl {
  explicit Impl(c10::Device device)
      : status(initial_status(device)), backend(backend_for(status.device())) {}

  Status* status_data() const { return static_cast<Status*>(status.data_ptr()); }

  at::Tensor status;
  std::unique_ptr<Backend> backend;
  Plan plan;
};

Passes::Passes(c10::Device device) : impl_(std::make_unique<Impl>(device)) {}

Passes::~Passes() = default;

const at::Tensor& Passes::status() const {
  return impl_->status;
}

void Passes::measure(std::span<const Segment> segments, const Decision& decision,
                     const AddUp& add_up) {
  RECORD_USER_SCOPE("lockstep::measure");
  if (!add_up)
    return impl_->backend->measure(impl_->plan.for_reading(segments), decision,
                                   impl_->status_data());
  const Plan& plan = impl_->plan.for_parts(segments);
  // Each chunk is one rank's, so the sum over ranks only adds zeros, and rounds nothing.
  const at::Tensor sums = at::zeros({2 * plan.sums()}, impl_->status.options());
  auto* partials = static_cast<Partial*>(sums.data_ptr());
  impl_->backend->measure_parts(plan, decision.norm, partials);
  add_up(sums);
  impl_->backend->conclude({partials, static_cast<std::size_t>(plan.sums())}, decision,
                           impl_->status_data());
}

void Passes::update(std::span<const Segment> segments, std::span<const Recipe> recipes,
                    double clip_value, const AddUp& add_up) {
  RECORD_USER_SCOPE("lockstep::update");
  const Plan& plan = impl_->plan.for_update(segments, recipes);
  at::Tensor sums;
  Squares* squares = nullptr;
  if (plan.sums() > 0) {
    sums = at::zeros({2 * plan.sums()}, impl_->status.options());
    squares = static_cast<Squares*>(sums.data_ptr());
    impl_->backend->probe(plan, impl_->status_data(), clip_value, squares);
    if (add_up) add_up(sums);
  }
  impl_->backend->update(plan, impl_->status_data(), clip_value, squares);
}

void Passes::rescale(std::span<const Segment> segments, double clip_value) {
  RECORD_USER_SCOPE("lockstep::rescale");
  impl_->backend->rescale(impl_->plan.for_rescale(segments), impl_->status_data(), clip_value);
}

at::Tensor Passes::norms(std::span<const Segment> segments) {
  RECORD_USER_SCOPE("lockstep::norms");
  at::Tensor result = at::empty({std::ssize(segments)}, impl_->status.options());
  impl_->backend->norms(impl_->plan.for_reading(segments), result.data_ptr<double>());
  return result;
}

void blend(std::span<const Flow> flows, const Blend& how, c10::Device device) {
  if (flows.empty()) return;
  RECORD_USER_SCOPE("lockstep::blend");
  backend_for(device)->blend(Plan().for_blend(flows), how);
}

void copy(std::span<const Copy> copies, c10::Device device) {
  if (copies.empty()) return;
  RECORD_USER_SCOPE("lockstep::copy");
  backend_for(device)->copy(Plan().for_copy(copies));
}

void recode(const Segment& segment, const Recoding& plain, c10::Device device) {
  RECORD_USER_SCOPE("lockstep::recode");
  backend_for(device)->recode(Plan().for_recode(segment, plain), plain);
}

std::size_t supported_targets() {
  return supported_loops().size();
}

std::size_t preferred_target() {
  return std::ranges::find(supported_loops(), &preferred_loops()) - supported_loops().begin();
}

at::Tensor checksums(std::span<const at::Tensor> tensors, c10::Device device) {
  // Without an index it means the current one.
  if (device.is_cpu() || !device.has_index()) device = at::empty({0}, device).device();
  std::vector<std::span<std::byte>> buffers;
  buffers.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.device() != device ||
        !tensor.is_non_overlapping_and_dense()) {
      throw UsageError(c10::str("[kernels] Tensor ", buffers.size(), " needs to be dense and on ",
                                device, " for a checksum. Pass a contiguous copy."));
    }
    buffers.emplace_back(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes());
  }
  return checksums_of(buffers, device);
}

at::Tensor checksums_of(const std::vector<std::span<std::byte>>& buffers, c10::Device device) {
  RECORD_USER_SCOPE("lockstep::checksums");
  at::Tensor result = at::empty({std::ssize(buffers)}, at::device(device).dtype(at::kLong));
  Plan plan;
  backend_for(result.device())
      ->checksums(plan.for_checksums(buffers), static_cast<std::uint64_t*>(result.data_ptr()));
  return result;
}

}  // namespace lockstep::kernels
