#pragma once

// Only for nvcc.

#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <lockstep/core/error.h>
#include <lockstep/kernels/detail/lanes/formats.h>

#include <string>

namespace lockstep::kernels {

/// Scalar, with the device's own instructions for fp16.
struct DeviceLanes : Scalar {
  using Scalar::load;
  using Scalar::round;
  using Scalar::store;

  LOCKSTEP_INLINE static float load(const Float16* from) {
    return __half2float(__half_raw{from->bits});
  }
  LOCKSTEP_INLINE static void store(Float16* to, float value) {
    to->bits = static_cast<__half_raw>(__float2half_rn(value)).x;
  }
  LOCKSTEP_INLINE static float round(Float16 /*format*/, float value) {
    return __half2float(__float2half_rn(value));
  }
};

inline void check_cuda(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return;
  const bool lacks_image = error == cudaErrorNoKernelImageForDevice;
  throw Error(std::string("[kernels] CUDA failed at ") + what + ": " + cudaGetErrorString(error) +
              (lacks_image ? ". Add this GPU to CMAKE_CUDA_ARCHITECTURES and rebuild."
                           : ". Earlier work may be the cause; CUDA_LAUNCH_BLOCKING=1 finds it."));
}

}  // namespace lockstep::kernels
