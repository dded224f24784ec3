#pragma once

// Only for nvcc: what all kernels share.

#include <lockstep/kernels/detail/lanes/cuda.h>
#include <thrust/binary_search.h>
#include <thrust/execution_policy.h>

#include <algorithm>

#include "cuda/launch.h"
#include "cuda/packs.h"

namespace lockstep::kernels {

struct StartsAfter {
  LOCKSTEP_INLINE bool operator()(std::int64_t chunk, const Task& task) const {
    return chunk < task.first_chunk;
  }
};

/// The last task that starts at or before `chunk`, which passes over empty ones. Searching here
/// keeps the upload to one row for each tensor rather than one for each chunk.
__device__ inline const Task& owner_of(Table table, std::int64_t chunk) {
  const Task* end = table.tasks + table.task_count;
  return *(thrust::upper_bound(thrust::seq, table.tasks, end, chunk, StartsAfter{}) - 1);
}

template <class T>
T* allocate(const Queue& queue, std::int64_t count) {
  // Never null, which CUB would take for a request to size its storage.
  return static_cast<T*>(queue.allocate(std::max<std::size_t>(count * sizeof(T), 1)));
}

template <class... Parameters, class... Arguments>
void launch(const char* what, void (*kernel)(Parameters...), std::int64_t blocks,
            const Queue& queue, Arguments... arguments) {
  if (blocks == 0) return;  // CUDA refuses an empty grid
  // The limit of 2^31 - 1 blocks is 3.5e13 elements.
  kernel<<<static_cast<unsigned>(blocks), kBlockThreads, 0, queue.stream>>>(arguments...);
  check_cuda(cudaGetLastError(), what);
}

}  // namespace lockstep::kernels
