#include "kernels/cuda_on_host.h"

#include <algorithm>
#include <vector>

#include <lockstep/kernels/detail/float_mode.h>
#include "cuda/recode_threads.h"
#include "cuda/slices.h"
#include "cuda/threads.h"
#include "cuda/update_threads.h"

namespace lockstep::kernels::testing {
namespace {

/// Calls `fn(task, range)` for each block of a pass that moves so many bytes an element.
template <class Fn>
void run_blocks(const Plan& plan, std::int64_t bytes, std::int64_t unit, const Fn& fn) {
  const FloatMode flush_as_the_device_does;
  const auto tasks = plan.tasks();
  const Grid grid = grid_for(plan.chunks(), plan.elements() * bytes, unit);
  for (std::int64_t block = 0; block < grid.blocks(); ++block) {
    const auto next = std::ranges::upper_bound(tasks, grid.chunk_of(block), {}, &Task::first_chunk);
    fn(*(next - 1), grid.slice_of(*(next - 1), block));
  }
}

/// Calls `fn(task, range, thread)` for each of their threads.
template <class Fn>
void run_grid(const Plan& plan, std::int64_t bytes, const Fn& fn) {
  run_blocks(plan, bytes, kBlockSize, [&](const Task& task, Range range) {
    for (int thread = 0; thread < kBlockThreads; ++thread) fn(task, range, thread);
  });
}

/// Calls `fn(rule, update)` if the task's kernel is one that the plan launches.
template <class Fn>
void with_update(const Plan& plan, const Task& task, Range range, const Context& context,
                 const Fn& fn) {
  for_each_variant(plan.variants(), [&]<class Rule>(Rule rule, auto form, int variant) {
    if (task.variant == variant) fn(rule, Update<Scalar, Rule, form()>(task, range, context));
  });
}

class CudaOnHost final : public Backend {
 public:
  void measure(const Plan& plan, const Decision& decision, Status* status) override {
    std::vector<Partial> partials;
    run_grid(plan, kMeasureBytes, [&](const Task& task, Range range, int thread) {
      if (thread == 0) partials.emplace_back();
      partials.back() =
          combine(partials.back(), measure_thread<Scalar>(task, range, thread, decision.norm));
    });
    conclude(partials, decision, status);
  }

  void measure_parts(const Plan& plan, Norm norm, Partial* sums) override {
    run_grid(plan, 0, [&](const Task& task, Range range, int thread) {
      Partial& sum = sums[sum_at(task, range)];
      sum = combine(sum, measure_thread<Scalar>(task, range, thread, norm));
    });
  }

  void conclude(std::span<const Partial> partials, const Decision& decision,
                Status* status) override {
    Partial total{};
    for (int thread = 0; thread < kBlockThreads; ++thread) {
      total = combine(total, gather_thread(partials.data(), std::ssize(partials), thread));
    }
    decide(total, decision, *status);
  }

  void probe(const Plan& plan, const Status* status, double clip_value, Squares* sums) override {
    if (status->overflow != 0) return;
    run_blocks(plan, kProbeBytes, kTileSize, [&](const Task& task, Range range) {
      const Context context{plan.recipes()[task.recipe], status->multiplier, clip_value, 0};
      with_update(plan, task, range, context, [&]<class Rule>(Rule, const auto& update) {
        if constexpr (Rule::kNeedsNorms) {
          for (int i = 0; i < update.size(); i += kTileSize) {
            for (int lane = 0; lane < kWarpThreads; ++lane) {
              const Squares own = update.probe(i, lane);
              sums[sum_at(task, range)].weight += own.weight;
              sums[sum_at(task, range)].direction += own.direction;
            }
          }
        }
      });
    });
  }

  void update(const Plan& plan, const Status* status, double clip_value,
              const Squares* sums) override {
    if (status->overflow != 0) return;
    run_blocks(plan, kUpdateBytes, kBlockSize, [&](const Task& task, Range range) {
      const Recipe& recipe = plan.recipes()[task.recipe];
      const Context context{
          recipe, status->multiplier, clip_value,
          task.first_sum < 0 ? 0 : rate_of(recipe, sums + task.first_sum, sums_of(task))};
      with_update(plan, task, range, context, [](auto /*rule*/, const auto& update) {
        for (int thread = 0; thread < kBlockThreads; ++thread) update.step(thread);
      });
    });
  }

  void recode(const Plan& plan, const Recoding& plain) override {
    run_grid(plan, kRecodeBytes, [&](const Task& task, Range range, int thread) {
      recode_thread<Scalar>(task, range, thread, plain);
    });
  }

  void rescale(const Plan& plan, const Status* status, double clip_value) override {
    run_grid(plan, kRescaleBytes, [&](const Task& task, Range range, int thread) {
      rescale_thread<Scalar>(task, range, thread, status->multiplier, clip_value);
    });
  }

  void blend(const Plan& plan, const Blend& how) override {
    run_grid(plan, kBlendBytes, [&](const Task& task, Range range, int thread) {
      blend_thread<Scalar>(task, range, thread, how, flags_of(how));
    });
  }

  void copy(const Plan& plan) override {
    run_grid(plan, kCopyBytes,
             [](const Task& task, Range range, int thread) { copy_thread(task, range, thread); });
  }

  void norms(const Plan& plan, double* out) override {
    const std::span norms(out, plan.tasks().size());
    std::ranges::fill(norms, 0);
    run_grid(plan, kMeasureBytes, [&](const Task& task, Range range, int thread) {
      norms[&task - plan.tasks().data()] +=
          measure_thread<Scalar>(task, range, thread, Norm::l2).sum_of_squares;
    });
    for (double& norm : norms) norm = std::sqrt(norm);
  }

  void checksums(const Plan& plan, std::uint64_t* out) override {
    std::fill_n(out, plan.tasks().size(), 0);
    run_grid(plan, kChecksumBytes, [&](const Task& task, Range range, int thread) {
      out[&task - plan.tasks().data()] += checksum_thread(task, range, thread);
    });
  }
};

}  // namespace

std::unique_ptr<Backend> make_cuda_on_host() {
  return std::make_unique<CudaOnHost>();
}

}  // namespace lockstep::kernels::testing
