#pragma once

// The boundary between LibTorch's headers and nvcc, which takes minutes over them.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

#include "math/reduction.h"
#include "task.h"

namespace lockstep::kernels {

/// A plan whose tasks are in device memory.
struct Table {
  const Task* tasks;
  std::int64_t task_count;
  std::int64_t chunks;
  std::int64_t elements;
  const Recipe* recipes;
  std::uint64_t variants;
};

/// Where launches go. The stream's device is the current one.
struct Queue {
  cudaStream_t stream;
  /// Device memory that lasts until the work that this call queues has run.
  std::function<void*(std::size_t bytes)> allocate;
};

// Backend's calls. None waits for the device, and each throws if a launch fails.
void launch_measure(const Queue& queue, Table table, const Decision& decision, Status* status);
void launch_measure_parts(const Queue& queue, Table table, Norm norm, Partial* sums);
void launch_decision(const Queue& queue, const Partial* sums, std::int64_t count,
                     const Decision& decision, Status* status);
void launch_probe(const Queue& queue, Table table, const Status* status, double clip_value,
                  Squares* sums);
void launch_update(const Queue& queue, Table table, const Status* status, double clip_value,
                   const Squares* sums);
void launch_recode(const Queue& queue, Table table, const Recoding& plain);
void launch_rescale(const Queue& queue, Table table, const Status* status, double clip_value);
void launch_blend(const Queue& queue, Table table, const Blend& how);
void launch_copy(const Queue& queue, Table table);
void launch_norms(const Queue& queue, Table table, double* out);
void launch_checksums(const Queue& queue, Table table, std::uint64_t* out);

}  // namespace lockstep::kernels
