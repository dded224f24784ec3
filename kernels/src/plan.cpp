#include "plan.h"

#include <lockstep/core/error.h>

#include <cmath>
#include <string>

#include "cpu/float_mode.h"

namespace lockstep::kernels {
namespace {

bool is_half_type(Type type) {
  return type == Type::bf16 || type == Type::f16;
}

// std::pow may round differently from one C library or processor to the next.
double integer_power(double base, std::int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result *= base;
    base *= base;
  }
  return result;
}

Coefficients<double> coefficients_of(const Segment& segment) {
  const Hyper& hyper = segment.hyper;
  Coefficients<double> c{};
  c.form.adds_decay = hyper.rule != Rule::adamw && hyper.weight_decay != 0;
  c.added_decay = hyper.weight_decay;
  if (hyper.rule == Rule::sgd) {
    c.form.states = hyper.momentum != 0 ? 1 : 0;
    c.form.nesterov = hyper.nesterov;
    c.form.starts_buffer = segment.step == 1;
    c.keep_first = hyper.momentum;
    c.take_first = 1 - hyper.dampening;
    c.step_size = hyper.lr;
    return c;
  }
  c.form.states = segment.state[2] != nullptr ? 3 : 2;
  c.keep_weight = hyper.rule == Rule::adamw ? 1 - hyper.lr * hyper.weight_decay : 1;
  c.keep_first = hyper.beta1;
  c.take_first = 1 - hyper.beta1;
  c.keep_second = hyper.beta2;
  c.take_second = 1 - hyper.beta2;
  c.second_correction = 1 / std::sqrt(1 - integer_power(hyper.beta2, segment.step));
  c.eps = hyper.eps;
  c.step_size = hyper.lr / (1 - integer_power(hyper.beta1, segment.step));
  return c;
}

bool same_coefficients(const Segment& a, const Segment& b) {
  const Hyper& x = a.hyper;
  const Hyper& y = b.hyper;
  return a.step == b.step && (a.state[2] == nullptr) == (b.state[2] == nullptr) &&
         x.rule == y.rule && x.nesterov == y.nesterov && x.lr == y.lr &&
         x.weight_decay == y.weight_decay && x.beta1 == y.beta1 && x.beta2 == y.beta2 &&
         x.eps == y.eps && x.momentum == y.momentum && x.dampening == y.dampening;
}

}  // namespace

const Plan& Plan::for_reading(std::span<const Segment> segments) {
  clear();
  for (const Segment& segment : segments) append(segment);
  return *this;
}

const Plan& Plan::for_update(std::span<const Segment> segments) {
  const FloatMode mode;
  clear();
  for (std::size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    Task& task = append(segment);
    task.coefficients = i > 0 && same_coefficients(segment, segments[i - 1])
                            ? tasks_[i - 1].coefficients
                            : coefficients_of(segment);
    if (task.size == 0) continue;
    const bool half = is_half_type(task.weight_type);
    const int states = task.coefficients.form.states;
    require(task.weight != nullptr, "has no weight");
    require(task.grad_type == task.weight_type || (half && task.grad_type == Type::f32),
            "needs a gradient of its weight's type, or an fp32 one for a half weight");
    require(half || task.master == nullptr, "has a master, which only half weights take");
    require((states < 1 || task.first != nullptr) && (states < 2 || task.second != nullptr),
            "lacks a state that its optimizer needs");
    require(segment.step >= 1, "has a step below 1, where counting starts");
  }
  return *this;
}

const Plan& Plan::for_rescale(std::span<const Segment> segments) {
  clear();
  for (const Segment& segment : segments) {
    const Task& task = append(segment);
    if (task.size == 0) continue;
    require(task.weight != nullptr, "has no destination");
    require(task.weight_type == task.grad_type ||
                (is_half_type(task.grad_type) && task.weight_type == Type::f32),
            "needs a destination of its gradient's type, or an fp32 one for a half gradient");
  }
  return *this;
}

const Plan& Plan::for_blend(std::span<const Flow> flows) {
  clear();
  tasks_.reserve(flows.size());
  for (const Flow& flow : flows) {
    Task& task = append({.grad = const_cast<void*>(flow.from),
                         .weight = flow.to,
                         .state = {const_cast<void*>(flow.onto)},
                         .size = flow.size,
                         .grad_type = flow.from != nullptr ? flow.from_type : flow.onto_type,
                         .weight_type = flow.to_type},
                        /*needs_source=*/false);
    task.onto_type = flow.onto_type;
    if (task.size == 0) continue;
    require(flow.to != nullptr, "has no destination");
    require(task.grad_type == flow.onto_type ||
                (is_half_type(task.grad_type) && flow.onto_type == Type::f32),
            "needs to be mixed in its source's type, or in fp32 for a half source");
    require((flow.onto_type == Type::f64) == (flow.to_type == Type::f64),
            "mixes fp64 with another type");
  }
  return *this;
}

const Plan& Plan::for_copy(std::span<const Copy> copies) {
  clear();
  for (const Copy& row : copies) {
    append({.grad = const_cast<void*>(row.from), .weight = row.to, .size = row.bytes});
    require(row.bytes == 0 || row.to != nullptr, "has no destination");
  }
  return *this;
}

const Plan& Plan::for_checksums(std::span<const std::span<std::byte>> buffers) {
  clear();
  for (const auto buffer : buffers) append({.grad = buffer.data(), .size = std::ssize(buffer)});
  return *this;
}

void Plan::clear() {
  count_ = 0;
  chunks_ = 0;
  elements_ = 0;
}

Task& Plan::append(const Segment& segment, bool needs_source) {
  // The last plan's task is overwritten, since making a new one costs as much as a tiny update.
  if (count_ == tasks_.size()) tasks_.emplace_back();
  Task& task = tasks_[count_++];
  task.grad = segment.grad;
  task.weight = segment.weight;
  task.master = segment.master;
  task.first = segment.state[0];
  task.second = segment.state[1];
  task.second_peak = segment.state[2];
  task.size = segment.size;
  task.first_chunk = chunks_;
  task.first_element = elements_;
  task.grad_type = task.onto_type = segment.grad_type;
  task.weight_type = segment.weight_type;
  require(segment.size >= 0, "has a negative size");
  require(segment.size == 0 || segment.grad != nullptr || !needs_source, "has no gradient");
  chunks_ += chunks_in(segment.size);
  elements_ += segment.size;
  return task;
}

void Plan::require(bool condition, const char* fault) const {
  if (condition) return;
  throw UsageError("[kernels] Segment " + std::to_string(count_ - 1) + " " + fault + ".");
}

}  // namespace lockstep::kernels
