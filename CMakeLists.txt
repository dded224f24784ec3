cmake_minimum_required(VERSION 3.22)
project(Lockstep VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Mixed precision and data parallelism for LibTorch training loops")

option(LOCKSTEP_BUILD_VOCODER "Build the reference models and lockstep-vocoder"
       ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_TESTS "Build the tests and the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Install the libraries and programs" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
option(LOCKSTEP_PCH "Precompile LibTorch's headers once for all targets" ON)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(LockstepTorch)
# Where the user names no LibTorch: the last one used, or the one that `make` installs.
file(GLOB _cached "$ENV{XDG_CACHE_HOME}/lockstep/torch-*/lib/python*/site-packages/torch"
                  "$ENV{HOME}/.cache/lockstep/torch-*/lib/python*/site-packages/torch")
lockstep_find_torch(${LOCKSTEP_TORCH_ROOT} ${_cached})
if(LOCKSTEP_TORCH_PROBLEM)
  message(FATAL_ERROR "${LOCKSTEP_TORCH_PROBLEM}")
endif()
lockstep_import_torch()
include(LockstepCuda)
include(LockstepTargets)

# Both are only headers, so an installed Lockstep does not need them.
find_package(nlohmann_json 3.9 REQUIRED)
find_path(LOCKSTEP_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
set(LOCKSTEP_HEADER_LIBRARIES "${LOCKSTEP_XXHASH_INCLUDE_DIR}"
    $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)

set(LOCKSTEP_MODULES core kernels training amp ddp checkpoint samplers plugin c_api)
foreach(module IN LISTS LOCKSTEP_MODULES)
  add_subdirectory(${module})
endforeach()

if(LOCKSTEP_BUILD_VOCODER)
  add_subdirectory(reference_models)
endif()
if(LOCKSTEP_BUILD_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
if(LOCKSTEP_INSTALL)
  include(LockstepInstall)
endif()

# What `make` builds: no tests, examples or benchmarks.
add_custom_target(lockstep_programs)
foreach(target lockstep_plugin lockstep_c lockstep-run lockstep-vocoder lockstep-simulate)
  if(TARGET ${target})
    add_dependencies(lockstep_programs ${target})
  endif()
endforeach()
