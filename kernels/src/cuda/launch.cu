#include <thrust/execution_policy.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <thrust/transform.h>

#include <cub/block/block_reduce.cuh>
#include <cub/device/device_segmented_reduce.cuh>

#include "cuda/grid.h"
#include "cuda/threads.h"

namespace lockstep::kernels {
namespace {

struct Combine {
  __device__ Partial operator()(Partial a, Partial b) const { return combine(a, b); }
};

/// Valid in thread 0. CUB combines in a fixed order, so the result is the same on every run.
__device__ Partial block_total(Partial own) {
  using Reduce = cub::BlockReduce<Partial, kBlockThreads>;
  __shared__ Reduce::TempStorage storage;
  return Reduce(storage).Reduce(own, Combine{});
}

__global__ void __launch_bounds__(kBlockThreads)
    measure_kernel(Table table, Norm norm, Partial* partials) {
  const Task& task = owner_of(table, blockIdx.x);
  const Range range = range_of(task, blockIdx.x);
  const Partial total = block_total(measure_thread<DeviceLanes>(task, range, threadIdx.x, norm));
  if (threadIdx.x == 0) partials[blockIdx.x] = total;
}

// A second launch of one block, where atomics in the first would add in no fixed order.
__global__ void __launch_bounds__(kBlockThreads)
    decide_kernel(const Partial* partials, std::int64_t chunks, Decision decision, Status* status) {
  const Partial total = block_total(gather_thread(partials, chunks, threadIdx.x));
  if (threadIdx.x == 0) decide(total, decision, *status);
}

__global__ void __launch_bounds__(kBlockThreads)
    rescale_kernel(Table table, const Status* status, double clip_value) {
  const Task& task = owner_of(table, blockIdx.x);
  rescale_thread<DeviceLanes>(task, range_of(task, blockIdx.x), threadIdx.x, *status, clip_value);
}

__global__ void __launch_bounds__(kBlockThreads) blend_kernel(Table table, Blend how) {
  const Task& task = owner_of(table, blockIdx.x);
  blend_thread<DeviceLanes>(task, range_of(task, blockIdx.x), threadIdx.x, how);
}

__global__ void __launch_bounds__(kBlockThreads) copy_kernel(Table table) {
  const Task& task = owner_of(table, blockIdx.x);
  copy_thread(task, range_of(task, blockIdx.x), threadIdx.x);
}

struct SumOfSquares {
  LOCKSTEP_INLINE double operator()(const Partial& partial) const { return partial.sum_of_squares; }
};

struct SquareRoot {
  LOCKSTEP_INLINE double operator()(double value) const { return ::sqrt(value); }
};

struct ChecksumShare {
  Table table;

  __device__ std::uint64_t operator()(std::int64_t index) const {
    const std::int64_t chunk = index / kChecksumThreads;
    const Task& task = owner_of(table, chunk);
    return checksum_thread(task, range_of(task, chunk), static_cast<int>(index % kChecksumThreads));
  }
};

/// Where a task's values start, when each chunk has `per_chunk` of them.
struct FirstValue {
  Table table;
  std::int64_t per_chunk;

  LOCKSTEP_INLINE std::int64_t operator()(std::int64_t task) const {
    return per_chunk * (task < table.task_count ? table.tasks[task].first_chunk : table.chunks);
  }
};

const Partial* measure_chunks(const Queue& queue, Table table, Norm norm) {
  auto* partials = allocate<Partial>(queue, table.chunks);
  launch("the gradient norm", measure_kernel, table.chunks, queue, table, norm, partials);
  return partials;
}

template <class Values, class T>
void sum_by_task(const Queue& queue, Table table, Values values, std::int64_t per_chunk, T* out) {
  const auto starts = thrust::make_transform_iterator(thrust::counting_iterator<std::int64_t>(0),
                                                      FirstValue{table, per_chunk});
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
  const Partial* partials = measure_chunks(queue, table, decision.norm);
  launch("the overflow check", decide_kernel, 1, queue, partials, table.chunks, decision, status);
}

void launch_rescale(const Queue& queue, Table table, const Status* status, double clip_value) {
  launch("unscaling", rescale_kernel, table.chunks, queue, table, status, clip_value);
}

void launch_blend(const Queue& queue, Table table, const Blend& how) {
  launch("a blend", blend_kernel, table.chunks, queue, table, how);
}

void launch_copy(const Queue& queue, Table table) {
  launch("a copy", copy_kernel, table.chunks, queue, table);
}

void launch_norms(const Queue& queue, Table table, double* out) {
  if (table.task_count == 0) return;
  const Partial* partials = measure_chunks(queue, table, Norm::l2);
  sum_by_task(queue, table, thrust::make_transform_iterator(partials, SumOfSquares{}), 1, out);
  thrust::transform(thrust::cuda::par_nosync.on(queue.stream), out, out + table.task_count, out,
                    SquareRoot{});
}

void launch_checksums(const Queue& queue, Table table, std::uint64_t* out) {
  if (table.task_count == 0) return;
  // thrust::reduce_by_key would need no shares, but it waits for the device to count its keys.
  const std::int64_t count = table.chunks * kChecksumThreads;
  auto* shares = allocate<std::uint64_t>(queue, count);
  const thrust::counting_iterator<std::int64_t> first(0);
  thrust::transform(thrust::cuda::par_nosync.on(queue.stream), first, first + count, shares,
                    ChecksumShare{table});
  sum_by_task(queue, table, shares, kChecksumThreads, out);
}

}  // namespace lockstep::kernels
