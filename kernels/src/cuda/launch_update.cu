#include <cub/block/block_reduce.cuh>

#include "cuda/grid.h"
#include "cuda/update_threads.h"

namespace lockstep::kernels {
namespace {

struct AddSquares {
  __device__ Squares operator()(Squares a, Squares b) const {
    return {a.weight + b.weight, a.direction + b.direction};
  }
};

template <bool kCoded>
__global__ void __launch_bounds__(kBlockThreads)
    probe_kernel(Table table, const Status* status, double clip_value, Squares* sums) {
  const Task& task = owner_of(table, blockIdx.x);
  if (status->overflow != 0 || task.first_sum < 0 || task.coded != kCoded) return;
  const Range range = range_of(task, blockIdx.x);
  const Squares own = probe_thread<DeviceLanes, kCoded>(
      task, range, threadIdx.x, {table.recipes[task.recipe], status->multiplier, clip_value, 0});
  using Reduce = cub::BlockReduce<Squares, kBlockThreads>;
  __shared__ typename Reduce::TempStorage storage;
  const Squares total = Reduce(storage).Reduce(own, AddSquares{});
  if (threadIdx.x == 0) sums[sum_at(task, range)] = total;
}

/// A thread for each task.
__global__ void __launch_bounds__(kBlockThreads)
    rates_kernel(Table table, const Squares* sums, double* rates) {
  const std::int64_t t = std::int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (t >= table.task_count) return;
  const Task& task = table.tasks[t];
  rates[t] = task.first_sum < 0
                 ? 0
                 : rate_of(table.recipes[task.recipe], sums + task.first_sum, sums_of(task));
}

template <bool kCoded>
__global__ void __launch_bounds__(kBlockThreads)
    update_kernel(Table table, const Status* status, double clip_value, const double* rates) {
  if (status->overflow != 0) return;
  const Task& found = owner_of(table, blockIdx.x);
  // A copy, which is not reloaded after each store.
  const Task task = found;
  const double rate = rates != nullptr ? rates[&found - table.tasks] : 0;
  update_thread<DeviceLanes, kCoded>(
      task, range_of(task, blockIdx.x), threadIdx.x,
      {table.recipes[task.recipe], status->multiplier, clip_value, rate});
}

__global__ void __launch_bounds__(kBlockThreads) recode_kernel(Table table, Recoding plain) {
  const Task& task = table.tasks[0];
  recode_thread<DeviceLanes>(task, range_of(task, blockIdx.x), threadIdx.x, plain);
}

}  // namespace

void launch_probe(const Queue& queue, Table table, const Status* status, double clip_value,
                  Squares* sums) {
  launch("the update's norms", probe_kernel<false>, table.chunks, queue, table, status, clip_value,
         sums);
  if (!table.has_codes) return;
  launch("the update's norms", probe_kernel<true>, table.chunks, queue, table, status, clip_value,
         sums);
}

void launch_update(const Queue& queue, Table table, const Status* status, double clip_value,
                   const Squares* sums) {
  double* rates = nullptr;
  if (sums != nullptr) {
    rates = allocate<double>(queue, table.task_count);
    const std::int64_t blocks = (table.task_count + kBlockThreads - 1) / kBlockThreads;
    launch("the update's rates", rates_kernel, blocks, queue, table, sums, rates);
  }
  launch("the update", update_kernel<false>, table.chunks, queue, table, status, clip_value, rates);
  if (!table.has_codes) return;
  launch("the update", update_kernel<true>, table.chunks, queue, table, status, clip_value, rates);
}

void launch_recode(const Queue& queue, Table table, const Recoding& plain) {
  launch("recoding", recode_kernel, table.chunks, queue, table, plain);
}

}  // namespace lockstep::kernels
