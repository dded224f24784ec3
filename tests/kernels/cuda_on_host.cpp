#include "kernels/cuda_on_host.h"

#include <algorithm>
#include <vector>

#include <lockstep/kernels/detail/float_mode.h>
#include "cuda/threads.h"
#include "cuda/update_threads.h"

namespace lockstep::kernels::testing {
namespace {

/// Calls `fn(task, range, block, thread)` over the grid.
template <class Fn>
void run_grid(const Plan& plan, int threads, const Fn& fn) {
  const FloatMode flush_as_the_device_does;
  const auto tasks = plan.tasks();
  for (std::int64_t block = 0; block < plan.chunks(); ++block) {
    const Task& task = *(std::ranges::upper_bound(tasks, block, {}, &Task::first_chunk) - 1);
    for (int thread = 0; thread < threads; ++thread) fn(task, range_of(task, block), block, thread);
  }
}

class CudaOnHost final : public Backend {
 public:
  void measure(const Plan& plan, const Decision& decision, Status* status) override {
    std::vector<Partial> partials(plan.chunks());
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto block, int thread) {
      partials[block] =
          combine(partials[block], measure_thread<Scalar>(task, range, thread, decision.norm));
    });
    Partial total{};
    for (int thread = 0; thread < kBlockThreads; ++thread) {
      total = combine(total, gather_thread(partials.data(), plan.chunks(), thread));
    }
    decide(total, decision, *status);
  }

  void probe(const Plan& plan, const Status* status, double clip_value, Squares* sums) override {
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      if (status->overflow != 0 || task.first_sum < 0) return;
      const Context context{plan.recipes()[task.recipe], status->multiplier, clip_value, 0};
      for (const Squares own : {probe_thread<Scalar, false>(task, range, thread, context),
                                probe_thread<Scalar, true>(task, range, thread, context)}) {
        sums[sum_at(task, range)].weight += own.weight;
        sums[sum_at(task, range)].direction += own.direction;
      }
    });
  }

  void update(const Plan& plan, const Status* status, double clip_value,
              const Squares* sums) override {
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      if (status->overflow != 0) return;
      const Recipe& recipe = plan.recipes()[task.recipe];
      const Context context{
          recipe, status->multiplier, clip_value,
          task.first_sum < 0 ? 0 : rate_of(recipe, sums + task.first_sum, sums_of(task))};
      update_thread<Scalar, false>(task, range, thread, context);
      if (plan.has_codes()) update_thread<Scalar, true>(task, range, thread, context);
    });
  }

  void recode(const Plan& plan, const Recoding& plain) override {
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      recode_thread<Scalar>(task, range, thread, plain);
    });
  }

  void rescale(const Plan& plan, const Status* status, double clip_value) override {
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      rescale_thread<Scalar>(task, range, thread, *status, clip_value);
    });
  }

  void blend(const Plan& plan, const Blend& how) override {
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      blend_thread<Scalar>(task, range, thread, how);
    });
  }

  void copy(const Plan& plan) override {
    run_grid(plan, kBlockThreads, [](const Task& task, Range range, auto /*block*/, int thread) {
      copy_thread(task, range, thread);
    });
  }

  void norms(const Plan& plan, double* out) override {
    const std::span norms(out, plan.tasks().size());
    std::ranges::fill(norms, 0);
    run_grid(plan, kBlockThreads, [&](const Task& task, Range range, auto /*block*/, int thread) {
      norms[&task - plan.tasks().data()] +=
          measure_thread<Scalar>(task, range, thread, Norm::l2).sum_of_squares;
    });
    for (double& norm : norms) norm = std::sqrt(norm);
  }

  void checksums(const Plan& plan, std::uint64_t* out) override {
    std::fill_n(out, plan.tasks().size(), 0);
    run_grid(plan, kChecksumThreads,
             [&](const Task& task, Range range, auto /*block*/, int thread) {
               out[&task - plan.tasks().data()] += checksum_thread(task, range, thread);
             });
  }
};

}  // namespace

std::unique_ptr<Backend> make_cuda_on_host() {
  return std::make_unique<CudaOnHost>();
}

}  // namespace lockstep::kernels::testing
