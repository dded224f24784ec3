# Finds LibTorch, for our own build and for an installed Lockstep.
#
# find_package(Torch) is avoided: it edits the global compiler flags, and on a CUDA build it fails
# without a full toolkit even for targets that only link.
include_guard(GLOBAL)

# Sets LOCKSTEP_TORCH_ROOT, LOCKSTEP_TORCH_VERSION, LOCKSTEP_TORCH_HAS_CUDA and
# LOCKSTEP_TORCH_ABI, or else LOCKSTEP_TORCH_PROBLEM.
# The arguments are folders to try when the user names none.
function(lockstep_find_torch)
  # A parent's find_package(Torch) comes first. Python's torch.utils.cmake_prefix_path is two
  # levels too deep.
  string(REPLACE ":" ";" from_environment "$ENV{CMAKE_PREFIX_PATH}")
  set(roots ${TORCH_INSTALL_PREFIX} ${Torch_DIR} ${CMAKE_PREFIX_PATH} ${from_environment} ${ARGN})
  list(TRANSFORM roots REPLACE "/share/cmake(/Torch)?/?$" "")
  set(library library-NOTFOUND)  # A variable of the caller's would end the search.
  find_library(library torch_cpu PATHS ${roots} PATH_SUFFIXES lib NO_DEFAULT_PATH NO_CACHE)
  find_library(library torch_cpu NO_CACHE)
  if(NOT library)
    set(LOCKSTEP_TORCH_PROBLEM "LibTorch was not found. Name yours with \
-DCMAKE_PREFIX_PATH=/path/to/libtorch. In Lockstep's own folder, `make` installs one." PARENT_SCOPE)
    return()
  endif()
  cmake_path(GET library PARENT_PATH root)
  cmake_path(GET root PARENT_PATH root)

  set(version "")
  foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT version AND EXISTS "${root}/include/${header}")
      file(STRINGS "${root}/include/${header}" lines
           REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
      string(REGEX MATCHALL "[0-9]+" version "${lines}")
      list(JOIN version . version)
    endif()
  endforeach()
  if(NOT version)
    set(LOCKSTEP_TORCH_PROBLEM "${library} has no headers in ${root}/include. Name a whole \
LibTorch with -DCMAKE_PREFIX_PATH=/path/to/libtorch." PARENT_SCOPE)
    return()
  elseif(version VERSION_LESS 2.3)
    set(LOCKSTEP_TORCH_PROBLEM "The LibTorch in ${root} is version ${version}, and Lockstep needs \
2.3 or newer. Name a newer one with -DCMAKE_PREFIX_PATH=/path/to/libtorch." PARENT_SCOPE)
    return()
  endif()

  set(has_cuda OFF)
  if(EXISTS "${root}/lib/libtorch_cuda.so")
    set(has_cuda ON)
  endif()
  # PyPI's wheels have the C++ library's old std::string up to 2.6. Otherwise this stays empty.
  set(abi "")
  if(EXISTS "${root}/share/cmake/Torch/TorchConfig.cmake")
    file(READ "${root}/share/cmake/Torch/TorchConfig.cmake" config)
    string(REGEX MATCH "_GLIBCXX_USE_CXX11_ABI=0" abi "${config}")
  endif()
  set(LOCKSTEP_TORCH_ABI "${abi}" CACHE INTERNAL "")
  set(LOCKSTEP_TORCH_PROBLEM "" PARENT_SCOPE)
  set(LOCKSTEP_TORCH_ROOT "${root}" CACHE INTERNAL "")
  set(LOCKSTEP_TORCH_VERSION "${version}" CACHE INTERNAL "")
  set(LOCKSTEP_TORCH_HAS_CUDA ${has_cuda} CACHE INTERNAL "")
endfunction()

# Defines lockstep::torch and lockstep::openmp.
function(lockstep_import_torch)
  set(root "${LOCKSTEP_TORCH_ROOT}")
  find_package(Threads REQUIRED)
  add_library(lockstep::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep::torch INTERFACE
    "${root}/include" "${root}/include/torch/csrc/api/include")
  target_compile_features(lockstep::torch INTERFACE cxx_std_20)
  target_compile_definitions(lockstep::torch INTERFACE ${LOCKSTEP_TORCH_ABI})
  target_link_libraries(lockstep::torch INTERFACE
    "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so" ${CMAKE_THREAD_LIBS_INIT})
  # conda-forge's builds need their own, newer C++ library, and their iconv.h hides the system's.
  foreach(library libstdc++.so.6 libiconv.so)
    if(EXISTS "${root}/lib/${library}")
      target_link_libraries(lockstep::torch INTERFACE "${root}/lib/${library}")
    endif()
  endforeach()

  # at::parallel_for is serial without -fopenmp, and a second OpenMP runtime would ignore
  # at::set_num_threads, so LibTorch's own is linked where it ships one.
  add_library(lockstep::openmp INTERFACE IMPORTED GLOBAL)
  file(GLOB runtimes "${root}/lib/libgomp*.so*")
  if(runtimes)
    list(GET runtimes 0 runtime)
    target_link_libraries(lockstep::openmp INTERFACE "${runtime}")
  else()
    target_link_options(lockstep::openmp INTERFACE -fopenmp)
  endif()
endfunction()

# Defines lockstep::cuda. The arguments are folders in which to look for the CUDA runtime, after
# the one that LibTorch's wheel brings.
function(lockstep_import_cuda)
  set(lib "${LOCKSTEP_TORCH_ROOT}/lib")
  find_library(LOCKSTEP_CUDART_LIBRARY NAMES libcudart.so.13 libcudart.so.12 cudart NAMES_PER_DIR
               HINTS "${lib}/../../nvidia/cu13/lib" "${lib}/../../nvidia/cuda_runtime/lib" "${lib}"
                     ${ARGN} REQUIRED)
  add_library(lockstep::cuda INTERFACE IMPORTED GLOBAL)
  # libtorch_cuda registers its operators as it loads, so it stays even if no symbol of it is used.
  target_link_libraries(lockstep::cuda INTERFACE
    "-Wl,--push-state,--no-as-needed,${lib}/libtorch_cuda.so,--pop-state"
    "${lib}/libtorch_cuda.so" "${lib}/libc10_cuda.so" "${LOCKSTEP_CUDART_LIBRARY}")
endfunction()
