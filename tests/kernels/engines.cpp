#include "kernels/engines.h"

#include <torch/cuda.h>

#include <algorithm>

#include "cpu/loops.h"
#include "kernels/cuda_on_host.h"

namespace lockstep::kernels::testing {
namespace {

constexpr std::int64_t kGuardElements = 64;
// Large enough that reading it shows in a norm, and exact in every dtype.
constexpr int kGuardValue = 96;

at::Tensor as_tensor(Status& status) {
  return at::from_blob(&status, {sizeof(Status) / sizeof(double)}, at::kDouble);
}

}  // namespace

const std::vector<std::int64_t>& awkward_sizes() {
  static const std::vector<std::int64_t> sizes{
      0, 1, 3, 8, 15, 0, 0, 33, 1025, 2055, kChunkSize, kChunkSize + 19, 0};
  return sizes;
}

const std::vector<Layout>& all_layouts() {
  static const auto layouts = [] {
    std::vector<Layout> all{{at::kFloat, at::kFloat, false}, {at::kDouble, at::kDouble, false}};
    for (const auto half : {at::kBFloat16, at::kHalf}) {
      for (const auto grad : {half, at::kFloat}) {
        for (const bool master : {true, false}) all.push_back({grad, half, master});
      }
    }
    return all;
  }();
  return layouts;
}

void PrintTo(const EngineKind& kind, std::ostream* out) {
  *out << kind.name;
}

std::vector<EngineKind> cpu_engines() {
  std::vector<EngineKind> kinds;
  for (const Loops* loops : supported_loops()) {
    kinds.push_back({loops->name, at::kCPU, [loops] { return make_cpu_backend(*loops); }});
  }
  return kinds;
}

std::vector<EngineKind> all_engines() {
  auto kinds = cpu_engines();
  kinds.push_back({"cuda_on_host", at::kCPU, make_cuda_on_host});
  if (torch::cuda::is_available()) {
    kinds.push_back({"gpu", {at::kCUDA, 0}, [] { return make_cuda_backend(0); }});
  }
  return kinds;
}

INSTANTIATE_TEST_SUITE_P(Kernels, EveryEngine, ::testing::ValuesIn(all_engines()),
                         ::testing::PrintToStringParamName());

Engine::Engine(const EngineKind& kind) : backend_(kind.make()) {
  Status initial;
  status_ = as_tensor(initial).clone().to(kind.device);
}

at::Tensor Engine::place(const at::Tensor& values, std::int64_t offset) {
  const std::int64_t begin = kGuardElements + offset;
  const std::int64_t end = begin + values.numel();
  const auto all =
      at::full({end + kGuardElements}, kGuardValue, values.options().device(status_.device()));
  guards_.push_back(all.slice(0, 0, begin));
  guards_.push_back(all.slice(0, end));
  return all.slice(0, begin, end).copy_(values);
}

bool Engine::guards_intact() const {
  return std::ranges::all_of(
      guards_, [](const at::Tensor& guard) { return guard.eq(kGuardValue).all().item<bool>(); });
}

Status Engine::status() const {
  Status status;
  as_tensor(status).copy_(status_);
  return status;
}

void Engine::set_status(Status status) {
  status_.copy_(as_tensor(status));
}

Status Engine::measure(std::span<const Segment> segments, const Decision& decision) {
  backend_->measure(plan_.for_reading(segments), decision, status_data());
  return status();
}

void Engine::update(std::span<const Segment> segments, double clip_value,
                    const std::function<void(const at::Tensor&)>& add_up) {
  const Plan& plan = plan_.for_update(segments, recipes_);
  const at::Tensor sums = at::zeros({2 * plan.sums()}, status_.options());
  auto* squares = plan.sums() > 0 ? static_cast<Squares*>(sums.data_ptr()) : nullptr;
  if (squares != nullptr) backend_->probe(plan, status_data(), clip_value, squares);
  if (add_up) add_up(sums);
  backend_->update(plan, status_data(), clip_value, squares);
}

std::int32_t Engine::add(const Recipe& recipe) {
  recipes_.push_back(recipe);
  return static_cast<std::int32_t>(recipes_.size() - 1);
}

void Engine::recode(const Segment& segment, const Recoding& plain) {
  backend_->recode(plan_.for_recode(segment, plain), plain);
}

void Engine::rescale(std::span<const Segment> segments, double clip_value) {
  backend_->rescale(plan_.for_rescale(segments), status_data(), clip_value);
}

void Engine::blend(std::span<const Flow> flows, const Blend& how) {
  backend_->blend(plan_.for_blend(flows), how);
}

void Engine::copy(std::span<const Copy> copies) {
  backend_->copy(plan_.for_copy(copies));
}

at::Tensor Engine::norms(std::span<const Segment> segments) {
  const auto result = at::full({std::ssize(segments)}, -1, status_.options());
  backend_->norms(plan_.for_reading(segments), result.data_ptr<double>());
  return result.cpu();
}

at::Tensor Engine::checksums(const std::vector<at::Tensor>& tensors) {
  std::vector<std::span<std::byte>> buffers;
  buffers.reserve(tensors.size());
  for (const auto& tensor : tensors)
    buffers.emplace_back(static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes());
  const auto result = at::full({std::ssize(tensors)}, -1, status_.options().dtype(at::kLong));
  backend_->checksums(plan_.for_checksums(buffers), static_cast<std::uint64_t*>(result.data_ptr()));
  return result.cpu();
}

Segment segment_of(const at::Tensor& grad, const at::Tensor& destination) {
  Segment segment{
      .grad = grad.data_ptr(), .size = grad.numel(), .grad_type = type_of(grad.scalar_type())};
  if (destination.defined()) {
    segment.weight = destination.data_ptr();
    segment.weight_type = type_of(destination.scalar_type());
  }
  return segment;
}

std::vector<Segment> segments_of(const std::vector<at::Tensor>& grads) {
  std::vector<Segment> segments;
  segments.reserve(grads.size());
  for (const auto& grad : grads) segments.push_back(segment_of(grad));
  return segments;
}

Parameter::Parameter(Engine& engine, const at::Tensor& values, Layout layout, std::int64_t offset)
    : owner(&engine),
      grad(engine.place(at::zeros_like(values, layout.grad), offset)),
      weight(engine.place(values.to(layout.weight), offset)) {
  if (layout.master) master = engine.place(values.to(at::kFloat), offset);
  const auto zeros = at::zeros_like(values, at::promote_types(layout.weight, at::kFloat));
  for (int i = 0; i < 3; ++i) states.push_back(engine.place(zeros, offset));
}

Segment Parameter::segment(const Recipe& recipe) const {
  Segment result = segment_of(grad, weight);
  result.master = master.defined() ? master.data_ptr() : nullptr;
  for (int m = 0; m < kMostMoments; ++m) {
    if (uses(recipe.moments, m)) result.state[m] = states[m].data_ptr();
  }
  result.recipe = owner->add(recipe);
  return result;
}

at::Tensor Parameter::bytes() const {
  std::vector<at::Tensor> parts{weight.view(at::kByte)};
  if (master.defined()) parts.push_back(master.view(at::kByte));
  for (const auto& state : states) parts.push_back(state.view(at::kByte));
  return at::cat(parts).cpu();
}

}  // namespace lockstep::kernels::testing
