#include <lockstep/kernels/detail/lanes/cuda.h>

#include <cub/block/block_reduce.cuh>

#include "fused/cuda_thread.h"
#include "fused/engine.h"

namespace lockstep::reference_models::fused {
namespace {

/// Gives every thread the total. CUB adds in a fixed order, so it is the same on every run.
template <int kThreads, class T>
__device__ T block_total(T own) {
  using Reduce = cub::BlockReduce<T, kThreads>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ T total;
  // The last call's total may still be being read.
  __syncthreads();
  const T sum = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) total = sum;
  __syncthreads();
  return total;
}

/// A block. See Note [Fused bodies].
template <int kThreads>
struct CudaTeam {
  CudaThread<kernels::DeviceLanes, kThreads> thread;

  template <class Stored, class Fn>
  LOCKSTEP_BODY void each(Stored /*stored*/, int64_t begin, int64_t end, const Fn& fn) const {
    thread.each(begin, end, fn);
  }

  template <class Stored, class Fn>
  LOCKSTEP_BODY double sum(Stored stored, int64_t begin, int64_t end, const Fn& fn) const {
    return block_total<kThreads>(thread.sum(stored, begin, end, fn));
  }

  template <class Fn>
  LOCKSTEP_BODY void once(const Fn& fn) const {
    if (thread.number == 0) fn();
  }

  LOCKSTEP_BODY void sync() const { __syncthreads(); }
};

// Without __grid_constant__, indexing a body's table would copy it for each thread.
template <class Body>
__global__ void __launch_bounds__(Body::kThreads) body_kernel(const __grid_constant__ Body body) {
  body(CudaTeam<Body::kThreads>{{static_cast<int>(threadIdx.x)}}, blockIdx.x);
}

struct CudaRunner {
  template <class Body>
  static void run(const Body& body, Share share) {
    const auto stream = static_cast<cudaStream_t>(share.stream);
    body_kernel<<<static_cast<unsigned>(share.end), Body::kThreads, 0, stream>>>(body);
    kernels::check_cuda(cudaGetLastError(), Body::kName);
  }
};

}  // namespace

const Engine kCudaEngine = Engine::of<CudaRunner>();

}  // namespace lockstep::reference_models::fused
