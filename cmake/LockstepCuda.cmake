# Enables CUDA when LibTorch has it. Defines LOCKSTEP_CUDA and, when that is on, lockstep::cuda.
option(LOCKSTEP_CUDA "Build the CUDA kernels and the NCCL back end" ${LOCKSTEP_TORCH_HAS_CUDA})
set(_libtorch "LibTorch ${LOCKSTEP_TORCH_VERSION} in ${LOCKSTEP_TORCH_ROOT}")
if(NOT LOCKSTEP_CUDA)
  message(STATUS "Lockstep: CPU build, on ${_libtorch}")
  return()
endif()
if(NOT LOCKSTEP_TORCH_HAS_CUDA)
  message(FATAL_ERROR "${_libtorch} has no CUDA. Name another, or give -DLOCKSTEP_CUDA=OFF.")
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin
               "${LOCKSTEP_TORCH_ROOT}/../nvidia/cu13/bin")
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    message(FATAL_ERROR "${_libtorch} has CUDA, but nvcc was not found. Name it with "
      "-DCMAKE_CUDA_COMPILER, or give -DLOCKSTEP_CUDA=OFF for a CPU build. In Lockstep's own "
      "folder, `make` installs one.")
  endif()
endif()
# A parent's find_package(Torch) sets this to OFF.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
enable_language(CUDA)
# lockstep::cuda links the runtime that LibTorch uses, rather than a second one.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# The wheel keeps the NCCL that LibTorch was built with beside it.
find_path(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h HINTS "${LOCKSTEP_TORCH_ROOT}/../nvidia/nccl/include"
                                                 ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
include(LockstepNccl)

lockstep_import_cuda(${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
target_include_directories(lockstep::cuda INTERFACE
  "${LOCKSTEP_NCCL_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
message(STATUS "Lockstep: CUDA build, on ${_libtorch}")
