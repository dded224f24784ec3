# Finds LibTorch and defines lockstep::torch, LOCKSTEP_TORCH_ROOT and LOCKSTEP_TORCH_HAS_CUDA.
#
# find_package(Torch) is avoided: it edits the global compiler flags, and on a CUDA build it fails
# without a full toolkit even for targets that only link.
include_guard(GLOBAL)

find_library(LOCKSTEP_TORCH_CPU_LIBRARY torch_cpu HINTS "${TORCH_INSTALL_PREFIX}/lib")
if(NOT LOCKSTEP_TORCH_CPU_LIBRARY)
  message(FATAL_ERROR "LibTorch was not found. Run `make`, which installs it, or name yours with "
                      "-DCMAKE_PREFIX_PATH=/path/to/libtorch.")
endif()
cmake_path(GET LOCKSTEP_TORCH_CPU_LIBRARY PARENT_PATH _torch_lib)
cmake_path(GET _torch_lib PARENT_PATH _torch_root)
set(LOCKSTEP_TORCH_ROOT "${_torch_root}" CACHE INTERNAL "")

find_package(Threads REQUIRED)
add_library(lockstep::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(lockstep::torch INTERFACE
  "${_torch_root}/include" "${_torch_root}/include/torch/csrc/api/include")
target_compile_features(lockstep::torch INTERFACE cxx_std_20)
target_link_libraries(lockstep::torch INTERFACE
  "${LOCKSTEP_TORCH_CPU_LIBRARY}" "${_torch_lib}/libc10.so" Threads::Threads)

if(EXISTS "${_torch_lib}/libtorch_cuda.so")
  set(LOCKSTEP_TORCH_HAS_CUDA ON CACHE INTERNAL "")
else()
  set(LOCKSTEP_TORCH_HAS_CUDA OFF CACHE INTERNAL "")
endif()

# at::parallel_for is serial without -fopenmp, and a second OpenMP runtime would ignore
# at::set_num_threads, so LibTorch's own is linked where it ships one.
add_library(lockstep::openmp INTERFACE IMPORTED GLOBAL)
file(GLOB _torch_gomp "${_torch_lib}/libgomp*.so*")
if(_torch_gomp)
  list(GET _torch_gomp 0 _torch_gomp)
  target_link_libraries(lockstep::openmp INTERFACE "${_torch_gomp}")
else()
  target_link_options(lockstep::openmp INTERFACE -fopenmp)
endif()
