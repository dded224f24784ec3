#include <lockstep/core/error.h>

#include "backend.h"

namespace lockstep::kernels {

std::unique_ptr<Backend> make_cuda_backend(int /*device_index*/) {
  throw UsageError(
      "[kernels] This build of Lockstep has no CUDA kernels. Rebuild it against a CUDA LibTorch "
      "with -DLOCKSTEP_CUDA=ON, or train on the CPU.");
}

}  // namespace lockstep::kernels
