# Enables CUDA when LibTorch has it. Defines LOCKSTEP_CUDA and, when that is on, lockstep::cuda.
option(LOCKSTEP_CUDA "Build the CUDA kernels and the NCCL back end" ${LOCKSTEP_TORCH_HAS_CUDA})
if(NOT LOCKSTEP_CUDA)
  message(STATUS "Lockstep: CPU build, on the LibTorch in ${LOCKSTEP_TORCH_ROOT}")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
# One runtime in the process: the shared one that LibTorch uses, linked below.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)

# The wheel keeps the CUDA runtime and NCCL that LibTorch was built with beside it.
set(_nvidia "${LOCKSTEP_TORCH_ROOT}/../nvidia")
find_library(LOCKSTEP_CUDART_LIBRARY NAMES libcudart.so.13 cudart NAMES_PER_DIR
             HINTS "${_nvidia}/cu13/lib" ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
find_path(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h
          HINTS "${_nvidia}/nccl/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
include(LockstepNccl)

add_library(lockstep::cuda INTERFACE IMPORTED GLOBAL)
target_include_directories(lockstep::cuda INTERFACE
  "${LOCKSTEP_NCCL_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# libtorch_cuda registers its operators as it loads, so it stays even if no symbol of it is used.
target_link_libraries(lockstep::cuda INTERFACE
  "-Wl,--push-state,--no-as-needed,${LOCKSTEP_TORCH_ROOT}/lib/libtorch_cuda.so,--pop-state"
  "${LOCKSTEP_TORCH_ROOT}/lib/libtorch_cuda.so" "${LOCKSTEP_TORCH_ROOT}/lib/libc10_cuda.so"
  "${LOCKSTEP_CUDART_LIBRARY}")
message(STATUS "Lockstep: CUDA build, on the LibTorch in ${LOCKSTEP_TORCH_ROOT}")
