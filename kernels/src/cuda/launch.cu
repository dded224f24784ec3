#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/transform.h>

#include <cub/device/device_segmented_reduce.cuh>

#include "cuda/grid.h"
#include "cuda/threads.h"

namespace lockstep::kernels {
namespace {

struct Combine {
  __device__ Partial operator()(Partial a, Partial b) const { return combine(a, b); }
};

__global__ void __launch_bounds__(kBlockThreads)
    measure_kernel(Table table, Grid grid, Norm norm, Partial* partials) {
  const Slice& slice = find_slice(table, grid);
  const Partial total = block_total(
      measure_thread<DeviceLanes>(slice.task, slice.range, threadIdx.x, norm), Combine{});
  if (threadIdx.x == 0)
    partials[slice.task.first_sum < 0 ? blockIdx.x : sum_at(slice.task, slice.range)] = total;
}

// A second launch of one block, where atomics in the first would add in no fixed order.
__global__ void __launch_bounds__(kBlockThreads)
    decide_kernel(const Partial* partials, std::int64_t count, Decision decision, Status* status) {
  const Partial total = block_total(gather_thread(partials, count, threadIdx.x), Combine{});
  if (threadIdx.x == 0) decide(total, decision, *status);
}

__global__ void __launch_bounds__(kBlockThreads)
    rescale_kernel(Table table, Grid grid, const Status* status, double clip_value) {
  const Slice& slice = find_slice(table, grid);
  const double multiplier = once_for_block([&] { return status->multiplier; });
  rescale_thread<DeviceLanes>(slice.task, slice.range, threadIdx.x, multiplier, clip_value);
}

__global__ void __launch_bounds__(kBlockThreads) blend_kernel(Table table, Grid grid, Blend how) {
  const Slice& slice = find_slice(table, grid);
  const BlendFlags flags = once_for_block([&] { return flags_of(how); });
  blend_thread<DeviceLanes>(slice.task, slice.range, threadIdx.x, how, flags);
}

__global__ void __launch_bounds__(kBlockThreads) copy_kernel(Table table, Grid grid) {
  const Slice& slice = find_slice(table, grid);
  copy_thread(slice.task, slice.range, threadIdx.x);
}

__global__ void __launch_bounds__(kBlockThreads)
    checksum_kernel(Table table, Grid grid, std::uint64_t* shares) {
  const Slice& slice = find_slice(table, grid);
  const std::uint64_t total = block_total(checksum_thread(slice.task, slice.range, threadIdx.x),
                                          [](auto a, auto b) { return a + b; });
  if (threadIdx.x == 0) shares[blockIdx.x] = total;
}

struct SumOfSquares {
  LOCKSTEP_INLINE double operator()(const Partial& partial) const { return partial.sum_of_squares; }
};

struct SquareRoot {
  LOCKSTEP_INLINE double operator()(double value) const { return ::sqrt(value); }
};

/// Where a task's values start, when each chunk has `per_chunk` of them.
struct FirstValue {
  Table table;
  std::int64_t per_chunk;

  LOCKSTEP_INLINE std::int64_t operator()(std::int64_t task) const {
    return per_chunk * (task < table.task_count ? table.tasks[task].first_chunk : table.chunks);
  }
};

const Partial* measure_slices(const Queue& queue, Table table, Grid grid, Norm norm) {
  auto* partials = allocate<Partial>(queue, grid.blocks());
  launch("the gradient norm", measure_kernel, grid.blocks(), queue, table, grid, norm, partials);
  return partials;
}

/// Adds up one value for each block.
template <class Values, class T>
void sum_by_task(const Queue& queue, Table table, Grid grid, Values values, T* out) {
  const auto starts = thrust::make_transform_iterator(thrust::counting_iterator<std::int64_t>(0),
                                                      FirstValue{table, grid.slices()});
  std::size_t bytes = 0;
  const auto sum = [&](void* storage) {
    check_cuda(cub::DeviceSegmentedReduce::Sum(storage, bytes, values, out, table.task_count,
                                               starts, starts + 1, queue.stream),
               "a segmented sum");
  };
  sum(nullptr);
  sum(allocate<std::byte>(queue, static_cast<std::int64_t>(bytes)));
}

}  // namespace

void launch_measure(const Queue& queue, Table table, const Decision& decision, Status* status) {
  const Grid grid = grid_for(table.chunks, table.elements * kMeasureBytes);
  const Partial* partials = measure_slices(queue, table, grid, decision.norm);
  launch_decision(queue, partials, grid.blocks(), decision, status);
}

/// Chunks stay whole, since their slices would depend on how many this rank has.
void launch_measure_parts(const Queue& queue, Table table, Norm norm, Partial* sums) {
  launch("the gradient norm", measure_kernel, table.chunks, queue, table, Grid{table.chunks, 0},
         norm, sums);
}

void launch_decision(const Queue& queue, const Partial* sums, std::int64_t count,
                     const Decision& decision, Status* status) {
  launch("the overflow check", decide_kernel, 1, queue, sums, count, decision, status);
}

void launch_rescale(const Queue& queue, Table table, const Status* status, double clip_value) {
  const Grid grid = grid_for(table.chunks, table.elements * kRescaleBytes);
  launch("unscaling", rescale_kernel, grid.blocks(), queue, table, grid, status, clip_value);
}

void launch_blend(const Queue& queue, Table table, const Blend& how) {
  const Grid grid = grid_for(table.chunks, table.elements * kBlendBytes);
  launch("a blend", blend_kernel, grid.blocks(), queue, table, grid, how);
}

void launch_copy(const Queue& queue, Table table) {
  const Grid grid = grid_for(table.chunks, table.elements * kCopyBytes);
  launch("a copy", copy_kernel, grid.blocks(), queue, table, grid);
}

void launch_norms(const Queue& queue, Table table, double* out) {
  if (table.task_count == 0) return;
  const Grid grid = grid_for(table.chunks, table.elements * kMeasureBytes);
  const Partial* partials = measure_slices(queue, table, grid, Norm::l2);
  sum_by_task(queue, table, grid, thrust::make_transform_iterator(partials, SumOfSquares{}), out);
  thrust::transform(thrust::cuda::par_nosync.on(queue.stream), out, out + table.task_count, out,
                    SquareRoot{});
}

void launch_checksums(const Queue& queue, Table table, std::uint64_t* out) {
  if (table.task_count == 0) return;
  const Grid grid = grid_for(table.chunks, table.elements * kChecksumBytes);
  auto* shares = allocate<std::uint64_t>(queue, grid.blocks());
  launch("the checksums", checksum_kernel, grid.blocks(), queue, table, grid, shares);
  sum_by_task(queue, table, grid, shares, out);
}

}  // namespace lockstep::kernels
