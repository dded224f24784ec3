#include "plan.h"

#include <lockstep/core/error.h>

#include <string>

namespace lockstep::kernels {
namespace {

Form form_of(const Task& task) {
  if (task.coded) return Form::coded;
  if (is_half(task.weight_type)) return Form::half;
  return task.weight_type == Type::f64 ? Form::f64 : Form::f32;
}

}  // namespace

const Plan& Plan::for_reading(std::span<const Segment> segments) {
  clear();
  for (const Segment& segment : segments) append(segment);
  return *this;
}

const Plan& Plan::for_parts(std::span<const Segment> segments) {
  clear();
  for (const Segment& segment : segments) give_sums(append(segment));
  return *this;
}

void Plan::give_sums(Task& task) {
  task.first_sum = static_cast<std::int32_t>(sums_);
  sums_ += sums_of(task);
  require(task.size == 0 || task.before % kChunkSize == 0, "does not start at a chunk");
}

const Plan& Plan::for_update(std::span<const Segment> segments, std::span<const Recipe> recipes) {
  clear();
  recipes_ = recipes;
  for (const Segment& segment : segments) {
    Task& task = append(segment);
    require(task.recipe >= 0 && task.recipe < std::ssize(recipes), "has no recipe");
    const Recipe& recipe = recipes[task.recipe];
    Rules::with(recipe.rule, [&]<class Rule>(Rule) {
      require(Rule::kCodes || !task.coded, "is coded, which its optimizer does not allow");
      if (Rule::kNeedsNorms) give_sums(task);
    });
    if (task.size == 0) continue;
    require(task.weight != nullptr, "has no weight");
    require(task.grad_type == task.weight_type ||
                (is_half(task.weight_type) && task.grad_type == Type::f32),
            "needs a gradient of its weight's type, or an fp32 one for a half weight");
    for (int m = 0; m < kMostMoments; ++m) {
      require(!uses(recipe.moments, m) || task.state[m] != nullptr,
              "lacks a state that its optimizer needs");
    }
    task.coded = task.coded && recipe.moments != 0;
    task.variant = static_cast<std::uint8_t>(variant_of(recipe.rule, form_of(task)));
    variants_ |= std::uint64_t{1} << task.variant;
    check_forms(task);
  }
  return *this;
}

const Plan& Plan::for_recode(const Segment& segment, const Recoding& plain) {
  clear();
  const Task& task = append(segment, /*needs_source=*/false);
  if (task.size == 0) return *this;
  check_forms(task);
  require(plain.master == nullptr || (task.remainder && task.weight && task.master),
          "has no remainders");
  for (int m = 0; m < kMostMoments; ++m) {
    const bool coded = task.coded && task.state[m] != nullptr;
    require(plain.moments[m] != nullptr ? coded : !(coded && plain.packs),
            "has other coded moments than were given");
  }
  return *this;
}

void Plan::check_forms(const Task& task) const {
  require(task.master == nullptr || is_half(task.weight_type),
          "has a master, which only half weights take");
  require(!task.remainder || task.weight_type == Type::bf16, "has remainders, which need bf16");
  if (!task.coded) return;
  require(task.weight_type != Type::f64 && task.before % kBlockSize == 0 && task.state[0],
          "is coded, but is fp64, starts inside a block, or lacks its first moment");
  for (const void* state : task.state) {
    require(reinterpret_cast<std::uintptr_t>(state) % 16 == 0, "has unaligned codes");
  }
}

const Plan& Plan::for_rescale(std::span<const Segment> segments) {
  clear();
  for (const Segment& segment : segments) {
    const Task& task = append(segment);
    if (task.size == 0) continue;
    require(task.weight != nullptr, "has no destination");
    require(task.weight_type == task.grad_type ||
                (is_half(task.grad_type) && task.weight_type == Type::f32),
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
                (is_half(task.grad_type) && flow.onto_type == Type::f32),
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
  recipes_ = {};
  sums_ = 0;
  variants_ = 0;
}

Task& Plan::append(const Segment& segment, bool needs_source) {
  // The last plan's task is overwritten, since making a new one costs as much as a tiny update.
  if (count_ == tasks_.size()) tasks_.emplace_back();
  Task& task = tasks_[count_++];
  static_cast<Segment&>(task) = segment;
  task.first_chunk = chunks_;
  task.first_element = elements_;
  task.first_sum = -1;
  require(segment.size >= 0, "has a negative size");
  require(segment.size == 0 || segment.grad != nullptr || !needs_source, "has no gradient");
  chunks_ += chunks_in(segment.size);
  elements_ += segment.size;
  return task;
}

void Plan::refuse(const char* fault) const {
  throw UsageError("[kernels] Segment " + std::to_string(count_ - 1) + " " + fault + ".");
}

}  // namespace lockstep::kernels
