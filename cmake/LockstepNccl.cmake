# Checks that nccl.h is the one LibTorch was built with. ProcessGroupNCCL::Options embeds a struct
# whose size changes between NCCL versions, so another header would corrupt the heap.
set(_pair "${LOCKSTEP_TORCH_ROOT};${LOCKSTEP_NCCL_INCLUDE_DIR}")
if(_pair STREQUAL LOCKSTEP_NCCL_CHECKED)
  return()
endif()

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/nccl_version.cpp" CONTENT [[
#include <cstdint>
#include <iostream>
namespace torch::cuda::nccl { std::uint64_t version(); }
int main() {
  const auto packed = torch::cuda::nccl::version();
  std::cout << (packed >> 32) << '.' << (packed >> 16 & 0xffff) << '.' << (packed & 0xffff);
}
]])
try_run(_status _built "${PROJECT_BINARY_DIR}/nccl_version" "${PROJECT_BINARY_DIR}/nccl_version.cpp"
        CXX_STANDARD 20 LINK_OPTIONS -Wl,--allow-shlib-undefined
        LINK_LIBRARIES "${LOCKSTEP_TORCH_ROOT}/lib/libtorch_cuda.so"
        COMPILE_OUTPUT_VARIABLE _log RUN_OUTPUT_VARIABLE _wanted)
if(NOT _built OR NOT _status EQUAL 0 OR _wanted STREQUAL "0.0.0")
  message(FATAL_ERROR "The LibTorch in ${LOCKSTEP_TORCH_ROOT} has no NCCL, or does not load. "
                      "-DLOCKSTEP_CUDA=OFF gives a CPU build.\n${_log}\n${_wanted}")
endif()

set(_found "none")
if(LOCKSTEP_NCCL_INCLUDE_DIR)
  file(STRINGS "${LOCKSTEP_NCCL_INCLUDE_DIR}/nccl.h" _lines
       REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" _found "${_lines}")
  list(JOIN _found . _found)
endif()
if(NOT _found STREQUAL _wanted)
  message(FATAL_ERROR
    "LibTorch was built with NCCL ${_wanted}, but the nccl.h found is: ${_found} "
    "(${LOCKSTEP_NCCL_INCLUDE_DIR}). The nvidia-nccl wheel of version ${_wanted} has the right one: "
    "name its folder with -DLOCKSTEP_NCCL_INCLUDE_DIR. -DLOCKSTEP_CUDA=OFF gives a CPU build.")
endif()
message(STATUS "Lockstep: nccl.h matches LibTorch's NCCL ${_wanted}")
set(LOCKSTEP_NCCL_CHECKED "${_pair}" CACHE INTERNAL "")
